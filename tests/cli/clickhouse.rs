//! A real ClickHouse server on loopback. Unless one is on the PATH, Debian's package is unpacked once.

use std::process::{Command, Stdio};

use crate::databases::PASSWORD;
use crate::harness::Scratch;
use crate::tools::{Daemon, Port, find, install_once, wait_for_port};

/// Unpacks the package and its libraries into the folder `$0`, without installing anything.
const UNPACK: &str = r#"set -e; mkdir -p "$0/lists/partial" "$0/archives/partial"
    apt() { apt-get -qq -y -o Dir::State::lists="$0/lists" -o Dir::Cache="$0" -o Debug::NoLocking=1 "$@"; }
    apt update; apt --download-only --no-install-recommends install clickhouse-server
    for package in "$0"/archives/*.deb; do dpkg -x "$package" "$0"; done"#;

pub(crate) struct ClickHouse {
    daemon: Option<Daemon>,
    port: Port,
    folder: Scratch,
}

impl ClickHouse {
    pub(crate) fn new() -> Self {
        let mut server = Self { daemon: None, port: Port::free(), folder: Scratch::new() };
        let config = format!(
            "<yandex><listen_host>127.0.0.1</listen_host><http_port>{}</http_port><path>./data/</path>
            <timezone>Asia/Tokyo</timezone><mark_cache_size>5368709120</mark_cache_size>
            <logger><log>./log</log><level>warning</level></logger>
            <profiles><default/></profiles><quotas><default/></quotas>
            <users><default><password>{PASSWORD}</password><profile>default</profile><quota>default</quota>
            <networks><ip>127.0.0.1</ip></networks></default></users></yandex>",
            server.port.0
        );
        server.folder.write("config.xml", config);
        server.start();
        server
    }

    pub(crate) fn start(&mut self) {
        let mut command = find("clickhouse-server").map(Command::new).unwrap_or_else(|| {
            let prefix = install_once("clickhouse", |prefix| {
                let mut command = Command::new("sh");
                command.args(["-c", UNPACK]).arg(prefix);
                command
            });
            let libraries = ["lib", "usr/lib"]
                .map(|it| prefix.join(format!("{it}/{}-linux-gnu", std::env::consts::ARCH)));
            let mut command = Command::new(prefix.join("usr/sbin/clickhouse-server"));
            let all = libraries.iter().cloned().chain([
                libraries[1].join("clickhouse"),
                prefix.join("usr/lib"),
                prefix.join("usr/lib/clickhouse"),
            ]);
            command.env("LD_LIBRARY_PATH", std::env::join_paths(all).unwrap());
            command
        });
        command
            .arg("--config-file=config.xml")
            .env("CLICKHOUSE_WATCHDOG_ENABLE", "0")
            .current_dir(self.folder.path(""));
        let errors = std::fs::File::create(self.folder.path("errors")).unwrap();
        self.daemon = Some(Daemon(command.stdout(Stdio::null()).stderr(errors).spawn().unwrap()));
        wait_for_port(&self.port, || self.folder.read("errors"));
    }

    pub(crate) fn crash(&mut self) {
        self.daemon = None;
    }

    pub(crate) fn url(&self, password: &str) -> String {
        format!("clickhouse://default:{password}@{}/default", self.port)
    }

    /// Runs a statement, and returns its rows as text.
    pub(crate) fn query(&self, sql: &str) -> Vec<Vec<String>> {
        let agent =
            ureq::Agent::from(ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build());
        let url = format!("http://default:{PASSWORD}@{}/?default_format=JSONCompact", self.port);
        let mut response = agent.post(url).send(sql).unwrap();
        let body = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status(), 200, "{body}");
        let answer: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        let text = |cell: &serde_json::Value| cell.as_str().map_or(cell.to_string(), str::to_owned);
        let rows = answer["data"].as_array().into_iter().flatten();
        rows.map(|row| row.as_array().unwrap().iter().map(text).collect()).collect()
    }
}
