//! Tests sinks whose real targets lose rows, are clusters, or have a certificate from a private CA.

use std::process::{Command, Stdio};

use super::kafka::click;
use super::{Server, T0, eventually};
use crate::certificates::write_certificates;
use crate::clickhouse::ClickHouse;
use crate::databases::{Database, DatabaseKind, PASSWORD};
use crate::harness::Scratch;
use crate::nginx::nginx;
use crate::tools::{Daemon, Port, program, wait_for_port};

const CLICKS: &str = "clicktally:clicks:2026-05-28T20:26:00Z";

#[test]
fn redis_gets_back_what_it_has_evicted() {
    let (scratch, redis) = (Scratch::new(), Database::new(DatabaseKind::Redis));
    let start = || Server::start(&scratch, &format!("--clock event --sink {}", redis.url(PASSWORD)));
    let sum = |key| redis.redis::<Vec<u64>>(&["HVALS", key]).iter().sum::<u64>();
    let evict = || {
        redis.redis::<()>(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru", "maxmemory", "1"]);
        eventually(|| !redis.redis::<bool>(&["EXISTS", CLICKS]));
        redis.redis::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    };
    let (server, ids) = (start(), Vec::from_iter((0..100).map(|id| id.to_string())));
    server.clicks(&Vec::from_iter(ids.iter().map(|id| (&**id, &**id, 0))));
    server.wait_for_sinks();
    evict();
    server.clicks(&[("new", "7", 0)]);
    server.wait_for_sinks();
    assert_eq!(sum(CLICKS), 101);
    evict();
    eventually(|| sum(CLICKS) == 101);
    assert!(server.get("/v1/status")["sinks"][0]["losses"].as_u64() >= Some(1));
    drop(server);

    let billable = "clicktally:billable_clicks:2026-05-28T20:26:00Z";
    redis.redis::<()>(&["DEL", billable]);
    start().wait_for_sinks();
    assert_eq!(sum(billable), 101);
}

#[test]
fn redis_cluster_has_each_key_on_its_node() {
    let (scratch, ports) = (Scratch::new(), [(); 3].map(|()| [Port::free(), Port::free()]));
    let _nodes = ports.each_ref().map(|[port, bus]| {
        let flags = format!("--bind 127.0.0.1 --port {0} --cluster-port {1} --cluster-enabled yes --cluster-config-file {0}.conf", port.0, bus.0);
        let mut command = Command::new(program("redis-server", "redis-server"));
        let daemon = Daemon(command.args(flags.split(' ')).current_dir(scratch.path("")).stdout(Stdio::null()).spawn().unwrap());
        wait_for_port(port, String::new);
        daemon
    });
    let cli = |words: String| {
        let output =
            Command::new(program("redis-server", "redis-cli")).args(words.split(' ')).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let [a, b, c] = ports.each_ref().map(|[port, _]| port);
    assert!(cli(format!("--cluster create {a} {b} {c} --cluster-yes")).contains("All 16384 slots covered"));
    let server = Server::start(&scratch, &format!("--clock event --sink redis://{a}"));
    let clicks =
        |ad: &str| {
            server
                .post(
                    "/v1/clicks",
                    Vec::from_iter((0..20).map(|minute| click(format!("{ad}{minute}"), T0 + minute * 60)))
                        .join("\n"),
                )
                .is(200);
            server.wait_for_sinks();
            Vec::from_iter((26..46).map(|minute| {
                cli(format!("-c -p {} HGET clicktally:clicks:2026-05-28T20:{minute}:00Z a", a.0))
            }))
        };
    assert_eq!(clicks("first"), ["1\n"; 20]);
    assert!([a, b, c].iter().all(|port| cli(format!("-p {} DBSIZE", port.0)) != "0\n"));
    // One node takes over the slots of another.
    let id = |port: &Port| cli(format!("-p {} CLUSTER MYID", port.0)).trim().to_owned();
    cli(format!(
        "--cluster reshard {a} --cluster-from {} --cluster-to {} --cluster-slots 1500 --cluster-yes",
        id(a),
        id(b)
    ));
    assert_eq!(clicks("second"), ["2\n"; 20]);
}

#[test]
fn clickhouse_is_read_with_the_manuals_query_and_is_filled_again() {
    let (scratch, clickhouse) = (Scratch::new(), ClickHouse::new());
    let manual =
        include_str!("../../../docs/sinks.md").split_once("```sql\n").unwrap().1.split_once("```").unwrap().0;
    let report =
        || Vec::from_iter(clickhouse.query(manual).iter().map(|row| format!("{} {}", row[0], row[1])));
    let server = Server::start(&scratch, &format!("--sink {}", clickhouse.url(PASSWORD)));
    server.clicks(&[("1", "a", 0), ("2", "a", 0), ("3", "b", 60), ("4", "c", 0)]);
    server.wait_for_sinks();
    server.post("/v1/corrections", "click_id,diff\n1,-1\n3,-1").is(200);
    server.wait_for_sinks();
    assert_eq!(report(), ["a 1", "c 1"]);
    clickhouse.query("TRUNCATE TABLE ad_click_agg");
    eventually(|| report() == ["a 1", "c 1"]);

    let elsewhere = Scratch::new();
    for (password, problem) in [(PASSWORD, "has the counts of another data folder"), ("hush", "assword")] {
        let other = Server::start(&elsewhere, &format!("--sink {}", clickhouse.url(password)));
        eventually(|| other.log().contains(problem));
        assert!(!other.log().contains(password));
    }
    assert_eq!(report(), ["a 1", "c 1"]);
}

#[test]
fn mysql_and_send_trust_a_private_ca_once_they_are_told_of_it() {
    let (scratch, mysql) = (Scratch::new(), Database::new(DatabaseKind::MySql));
    mysql.scratch.copy("ca.pem", "the ca.pem");
    let sink = |query: &str| {
        format!("serve --data-dir data --listen 127.0.0.1:0 --sink {}?{query}", mysql.url(PASSWORD))
    };
    let server = Server::spawn(scratch.command(&sink("ssl-mode=required")));
    eventually(|| server.log().contains("UnknownIssuer"));
    drop(server);
    let mut command = scratch.command(&sink("ssl-mode=required"));
    command.env("SSL_CERT_FILE", mysql.scratch.path("ca.pem"));
    Server::spawn(command).wait_for_sinks();
    let server = Server::spawn(
        scratch.command(&sink(&format!("ssl-ca={}", mysql.scratch.path("the%20ca.pem").display()))),
    );

    let port = Port::free();
    write_certificates(&scratch);
    let tls = "ssl_certificate server.pem; ssl_certificate_key server.key;";
    let proxy = format!("location / {{ proxy_pass http://{}; }}", server.address);
    let _nginx =
        nginx(&scratch, &port, &format!("access_log off; server {{ listen {port} ssl; {tls} {proxy} }}"));
    scratch.write("in", click(1, T0)).run(&format!("send in --url https://{port}")).fails(1, "--ca-file");
    scratch.run(&format!("send in --url https://{port} --ca-file in")).fails(2, "holds no certificate");
    scratch.run(&format!("send in --url https://{port} --ca-file ca.pem")).prints(0, &[]);
    server.wait_for_sinks();
    assert_eq!(mysql.query("SELECT clicks FROM ad_click_agg"), [["1"]]);
}
