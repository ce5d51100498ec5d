//! Tests of the server as a real process on loopback. This file holds the helpers that start it and call its API.

mod access;
mod archive;
mod audit;
mod billing;
mod bridge;
mod broker_access;
mod broker_faults;
mod campaigns;
mod catalog;
mod changes;
mod check;
mod clock;
mod cluster;
mod corrections;
mod crash;
mod days;
mod durability;
mod failover;
mod files;
mod filters;
mod full_disk;
mod history;
mod ingest;
mod invoices;
mod kafka;
mod kills;
mod limits;
mod links;
mod machines;
mod manual;
mod openapi;
mod operating;
mod oracle;
mod personal;
mod process;
mod reads;
mod registry;
mod resize;
mod restore;
mod s3;
mod scoring;
mod sink_faults;
mod sinks;
mod slips;
mod table;
mod warnings;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::Scratch;

/// 2026-05-28T20:26:00Z.
const T0: i64 = 1_779_999_960;
const ALL: &str = "from=2000-01-01&step=all";

/// Flags with so little memory and so short an archive interval that sealing, SSTable compaction, uploads and archive
/// compaction run all the time.
const TINY: &str = "--memory 400KiB --archive-interval 50ms";

/// A running server process and its log so far. Dropping it kills the process with SIGKILL.
struct Server {
    child: Child,
    address: String,
    log: Arc<Mutex<String>>,
}

#[derive(Debug)]
struct Answer {
    status: u16,
    headers: ureq::http::HeaderMap,
    text: String,
    json: Value,
}

impl Server {
    fn start(scratch: &Scratch, flags: &str) -> Self {
        Self::spawn(scratch.command(&format!("serve --data-dir data --listen 127.0.0.1:0 {flags}")))
    }

    fn spawn(command: Command) -> Self {
        let server = Self::launch(command);
        server.wait_until_ready();
        server
    }

    /// Starts the server and returns once it listens, which may be before it is ready.
    fn launch(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut log = String::new();
        let address = lines.find_map(|line| {
            log += &format!("{line}\n");
            Some(line.split_once("http://")?.1.trim_end_matches(['"', '}']).to_owned())
        });
        let address = address.unwrap_or_else(|| panic!("the server did not start: {log}"));
        let server = Self { child, address, log: Arc::new(Mutex::new(log)) };
        let log = Arc::clone(&server.log);
        std::thread::spawn(move || lines.for_each(|line| *log.lock().unwrap() += &format!("{line}\n")));
        server
    }

    fn wait_until_ready(&self) {
        eventually(|| call(&self.address, "GET", "/readyz", &[], b"").is_ok_and(|it| it.status == 200));
    }

    fn call(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        call(&self.address, method, path, headers, body)
            .unwrap_or_else(|error| panic!("{path}: {error}: {}", self.log()))
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.call("GET", path, &[], b"").is(200).json
    }

    fn post(&self, path: &str, body: impl AsRef<[u8]>) -> Answer {
        self.call("POST", path, &[], body.as_ref())
    }

    /// Posts clicks, each given as (id, ad, seconds after `T0`), and returns their epoch.
    fn clicks(&self, clicks: &[(&str, &str, i64)]) -> u64 {
        let clicks: Value = clicks
            .iter()
            .map(|(id, ad, seconds)| json!({"click_id": id, "ad_id": ad, "ts": T0 + seconds}))
            .collect();
        self.post("/v1/clicks", clicks.to_string()).is(200).json["epoch"].as_u64().unwrap()
    }

    fn total(&self) -> Value {
        self.get(&format!("/v1/counts?{ALL}"))["total"]["clicks"].take()
    }

    /// Returns the totals `received`, `counted`, `duplicates` and `late`, after checking that every received row is
    /// counted, a duplicate or rejected.
    fn totals(&self) -> [u64; 4] {
        let status = self.get("/v1/status");
        let totals = ["received", "counted", "duplicates", "late"].map(|name| status[name].as_u64().unwrap());
        let rejected: u64 =
            status["rejected"].as_object().unwrap().values().map(|rows| rows.as_u64().unwrap()).sum();
        assert_eq!(totals[0], totals[1] + totals[2] + rejected, "{status}");
        totals
    }

    fn wait_for_archive(&self) {
        let epoch = self.get("/v1/status")["epoch"].as_u64();
        eventually(|| self.get("/v1/status")["storage"]["archived_epoch"].as_u64() >= epoch);
    }

    /// Opens a connection, sends these bytes unchanged, and returns the connection.
    fn raw(&self, request: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(request).unwrap();
        stream
    }

    fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Stops the server with SIGTERM, and checks that it exits cleanly.
    fn stop(mut self) {
        crate::tools::signal(&self.child, "TERM");
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{}", self.log());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            println!("the log of {}:\n{}", self.address, self.log());
        }
        assert!(std::thread::panicking() || !self.log().contains("panicked"), "{}", self.log());
    }
}

fn call(
    address: &str,
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<Answer, ureq::Error> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
    let agent = ureq::Agent::from(config.timeout_global(Some(Duration::from_secs(60))).build());
    let request = ureq::http::Request::builder().method(method).uri(format!("http://{address}{path}"));
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let mut response = if ["POST", "PUT", "PATCH"].contains(&method) {
        agent.run(request.body(body)?)
    } else {
        agent.run(request.body(())?)
    }?;
    let text = response.body_mut().read_to_string()?;
    let json = serde_json::from_str(&text).unwrap_or_default();
    Ok(Answer { status: response.status().as_u16(), headers: response.headers().clone(), text, json })
}

impl Answer {
    #[track_caller]
    fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        self
    }

    #[track_caller]
    fn fails(self, status: u16, code: &str, message: &str) -> Self {
        let error = &self.json["error"];
        assert!(
            error["code"] == code && error["message"].as_str().unwrap().contains(message),
            "{}",
            self.text
        );
        self.is(status)
    }
}

/// Replaces the data folder with one that is rebuilt from its archive.
#[track_caller]
fn rebuild(scratch: &Scratch) {
    std::fs::rename(scratch.path("data"), scratch.path("old")).unwrap();
    let run = scratch.run("rebuild --archive old/archive --data-dir data");
    assert_eq!(run.code, 0, "{}", run.stderr);
}

fn read_all(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// Polls until `holds` returns true. The 60-second deadline is there only to end a test that would hang.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came true");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn now_seconds() -> i64 {
    jiff::Timestamp::now().as_second()
}
