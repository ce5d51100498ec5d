//! Tests the raw archive in a folder: reading it with other tools, and rebuilding from it.

use std::process::Command;

use clicktally_dataflow::Rules;

use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, eventually};
use crate::harness::Scratch;
use crate::tools::program;

fn duckdb(scratch: &Scratch, sql: &str) -> String {
    let mut command = Command::new(program("duckdb-cli", "duckdb"));
    let output =
        command.args(["-csv", "-noheader", "-c", sql]).current_dir(scratch.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().replace('\r', "")
}

fn files(scratch: &Scratch, folder: &str) -> usize {
    scratch.path(folder).read_dir().unwrap().count()
}

#[test]
fn duckdb_reads_the_archive_as_it_lies_and_agrees_with_the_api() {
    let scratch = Scratch::new();
    let traffic = Traffic {
        corrections: Vec::new(),
        ..Traffic::generate(&scratch, &format!("--clicks 4000 --span 3h {FRAUD}"))
    };
    let server = Server::start(&scratch, TINY);
    traffic.post(&server);
    let auction = r#"{"exchange":"x","auction_id":"1","imp_id":"2","ad_id":"a","ts":"2026-01-01T01:00:00Z","price":0.25}"#;
    server.post("/v1/clicks", [auction, auction].join("\n")).is(200);
    server.wait_for_archive();
    eventually(|| files(&scratch, "data/archive/events/date=2026-01-01/hour=01") == 1);
    let words = "from=2000-01-01&step=1h&by=ad_id&format=csv";
    let served = server.call("GET", &format!("/v1/counts?{words}"), &[], b"").text;
    let received = server.totals()[0];
    server.post("/v1/corrections?id=fix", "click_id,diff\nc1,-1").is(200);
    server.stop();

    // The query that the manual gives.
    let manual = include_str!("../../../docs/archive.md");
    let sql = manual.split_once("```sql\n").unwrap().1.split_once("```").unwrap().0;
    assert_eq!(duckdb(&scratch, sql), served.split_once('\n').unwrap().1.trim());
    let events = "read_parquet('data/archive/events/*/*/*.parquet', hive_partitioning = true)";
    let in_place = "date = (ts AT TIME ZONE 'UTC')::DATE AND hour::INT = epoch_ms(ts) // 3600000 % 24";
    let sql = format!(
        "SELECT count(*), bool_and({in_place}), max(source), sum(price) FILTER (ad_id = 'a') FROM {events}"
    );
    assert_eq!(duckdb(&scratch, &sql), format!("{received},true,http,0.500000000"));
    let sql = "SELECT correction, action, click_id, diff FROM 'data/archive/corrections/*.parquet'";
    assert_eq!(duckdb(&scratch, sql), "fix,void,c1,-1");
    assert_eq!(scratch.run("aggregate data/archive/events --by ad_id --step 1h").stdout, served);
}

#[test]
fn a_folder_is_rebuilt_and_a_backup_restored_from_the_archive() {
    let scratch = Scratch::new();
    let mut traffic = Traffic::generate(&scratch, &format!("--clicks 4000 --span 2d {FRAUD}"));
    let flags = format!("{TINY} --fraud --clock event --archive archive");
    let server = Server::start(&scratch, &flags);
    server.post("/v1/clicks", traffic.batches[..20].join("\n") + "\nnot a row").is(200);
    server.stop();
    scratch.copy("data", "backup");
    let server = Server::start(&scratch, &flags);
    traffic.post(&server);
    server.call("DELETE", "/v1/corrections/0", &[], b"").is(200);
    traffic.corrections.remove(0);
    let state = |server: &Server| {
        let mut status = server.get("/v1/status");
        ["storage", "oldest_epoch"].into_iter().for_each(|name| status[name] = ().into());
        [status, server.get("/v1/corrections"), server.get("/v1/rejects")]
    };
    let before = state(&server);
    server.stop();
    let check = |flags: &str| {
        let server = Server::start(&scratch, &format!("--fraud --clock event {flags}"));
        traffic.check(&server, Rules::ALL);
        assert_eq!(state(&server), before);
    };

    // The log no longer starts at the first epoch, so these two read the archive.
    assert!(!scratch.path("data/log/00000000000000000001.log").exists());
    check("--plan reference");
    std::fs::remove_dir_all(scratch.path("data/state")).unwrap();
    check(TINY);

    std::fs::remove_dir_all(scratch.path("data")).unwrap();
    scratch
        .run("serve --data-dir data --listen 127.0.0.1:0 --archive archive")
        .fails(1, "clicktally rebuild");
    scratch
        .run("rebuild --archive archive --data-dir data --memory 200KiB --workers 3")
        .prints(0, &[])
        .says("rebuilt the folder data");
    check("");

    std::fs::remove_dir_all(scratch.path("data")).unwrap();
    scratch.copy("backup", "data");
    check("");
    scratch.run("serve --data-dir data --listen 127.0.0.1:0 --archive empty").fails(1, "it lacks epoch");

    let hour = scratch.path("archive/events/date=2026-01-01/hour=07");
    std::fs::remove_dir_all(hour).unwrap();
    scratch.run("rebuild --archive archive --data-dir other").fails(1, "lacks the right events of epoch");
}

#[test]
fn aggregate_on_the_archive_gives_the_numbers_of_the_server() {
    let scratch = Scratch::new();
    let traffic = Traffic::generate(&scratch, &format!("--clicks 4000 --span 3h {FRAUD}"));
    let server = Server::start(&scratch, &format!("{TINY} --fraud"));
    traffic.post(&server);
    server.call("DELETE", "/v1/corrections/0", &[], b"").is(200);
    server.post("/v1/corrections", format!("ad_id,time,cost,diff\na,{T0},1.5,3")).is(200);
    let metrics = "clicks,invalid_clicks,cost";
    let words = format!("from=2000-01-01&step=1h&by=ad_id,reason&metrics={metrics}&format=csv");
    let served = server.call("GET", &format!("/v1/counts?{words}"), &[], b"").text;
    assert!(served.contains(",bot,"), "{served}");
    server.stop();
    for input in ["data/archive", "data/archive/events --diff data/archive/corrections"] {
        let run = scratch
            .run(&format!("aggregate {input} --fraud --by ad_id,reason --step 1h --metrics {metrics}"));
        assert_eq!(run.stdout, served, "{}", run.stderr);
    }
}

#[test]
fn one_folder_is_refused_the_archive_of_another() {
    let scratch = Scratch::new();
    for (folder, clicks) in [("short", 1), ("long", 3)] {
        let server =
            Server::spawn(scratch.command(&format!("serve --data-dir {folder} --listen 127.0.0.1:0")));
        (0..clicks).for_each(|id| _ = server.clicks(&[(&id.to_string(), "a", 0)]));
        server.stop();
    }
    for (folder, other) in [("short", "long"), ("long", "short")] {
        let serve = format!("serve --data-dir {folder} --listen 127.0.0.1:0 --archive {other}/archive");
        scratch.run(&serve).fails(1, "did not write");
    }
    let run =
        scratch.run("serve --data-dir x --archive s3://key:secret@bucket").fails(2, "s3://bucket/prefix");
    assert!(!run.stderr.contains("secret"));
}
