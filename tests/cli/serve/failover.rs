//! Tests servers that share a log: standbys, takeovers, checkpoints in the store, and moving a folder in and out.

use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::kafka::click;
use super::s3::{SECRET, minio, with_store};
use super::sinks::{in_redis, in_table};
use super::{ALL, Server, T0, call, eventually, now_seconds};
use crate::databases::{Database, DatabaseKind, PASSWORD};
use crate::harness::Scratch;
use crate::tools::{Port, signal};
use crate::topics::{Mock, UNCHECKED};

const QUICK: &str = "--listen 127.0.0.1:0 --archive-interval 200ms";

fn member(scratch: &Scratch, folder: &str, flags: &str) -> Server {
    Server::spawn(scratch.command(&format!("serve --data-dir {folder} {QUICK} {flags}")))
}

/// Returns the server's status, or null while it is restarting.
fn status(server: &Server) -> Value {
    call(&server.address, "GET", "/v1/status", &[], b"").map_or(Value::Null, |it| it.json)
}

fn wait_until_writer(server: &Server) {
    eventually(|| status(server)["role"] == "writer");
}

#[test]
fn a_folder_moves_to_a_shared_log_hands_over_and_moves_back() {
    let scratch = Scratch::new();
    let first = member(&scratch, "a", "");
    first.clicks(&[("1", "shoes", 0), ("2", "shoes", 1)]);
    first.post("/v1/days/2026-05-28/close?force=true", "").is(200);
    first.wait_for_archive();
    first.stop();

    // Only a handover can change the writer within this test's deadline.
    let first = member(&scratch, "a", "--log store --failover-after 1h");
    eventually(|| status(&first)["shared_log"]["checkpoint_epoch"].as_u64() > Some(0));
    let strict = member(&scratch, "strict", "--log store --fraud");
    eventually(|| strict.log().contains("other validity rules than the writer"));
    drop(strict);
    let second = member(&scratch, "b", "--log store");
    assert_eq!(status(&second)["role"], "standby");
    let epoch = second.clicks(&[("2", "shoes", 1), ("3", "shoes", 2)]);
    assert_eq!((second.total(), first.total()), (json!(3), json!(3)));
    for path in
        [format!("/v1/counts?{ALL}&as_of={epoch}&min_epoch={epoch}"), "/v1/billing?day=2026-05-28".into()]
    {
        assert_eq!(second.get(&path)["total"], first.get(&path)["total"]);
    }
    second.call("GET", "/v1/status?min_epoch=99999", &[], b"").fails(503, "behind", "has only reached");
    let resume = first.get("/v1/context")["revision"].as_str().unwrap().to_owned();

    first.stop();
    wait_until_writer(&second);
    second.clicks(&[("4", "shoes", 3)]);
    let request =
        format!("GET /v1/changes?{ALL} HTTP/1.1\r\nhost: localhost\r\nlast-event-id: {resume}\r\n\r\n");
    let (mut stream, mut text, mut buffer) = (second.raw(request.as_bytes()), String::new(), [0; 4096]);
    while !text.contains("event: ") {
        let length = stream.read(&mut buffer).unwrap();
        assert!(length > 0, "{text}");
        text += str::from_utf8(&buffer[..length]).unwrap();
    }
    assert!(text.contains(": resumed"), "{text}");
    drop(stream);

    let refused = |folder: &str, flags: &str, text: &str| {
        let run = scratch.run(&format!("serve --data-dir {folder} {QUICK} {flags}"));
        assert!(run.code != 0 && run.stderr.contains(text), "{}", run.stderr);
    };
    refused("a", "--log other", "belongs to the log at");
    refused("a", "--log local", "is writing it");
    refused("new", "--log debug", "give --log-level debug");
    refused("new", "--log s3:/bucket/x", "s3://bucket/prefix");
    member(&scratch, "stranger", "").stop();
    refused("stranger", "--log store", "another history");
    second.stop();
    let alone = member(&scratch, "a", "--log local");
    alone.clicks(&[("5", "shoes", 4)]);
    assert_eq!((alone.totals(), &status(&alone)["shared_log"]), ([6, 5, 1, 5], &Value::Null));
    refused("b", "", "it has ended");
    refused("b", "--log local", "it has ended");
    alone.stop();
    let run = scratch.run("check a");
    assert_eq!(run.code, 0, "{}{}", run.stdout, run.stderr);
}

#[test]
fn a_store_that_is_unmounted_takes_no_writes_and_changes_no_role() {
    let scratch = Scratch::new();
    let writer = member(&scratch, "a", "--log store --failover-after 500ms");
    wait_until_writer(&writer);
    let standby = member(&scratch, "b", "--log store");
    standby.clicks(&[("1", "shoes", 0)]);
    let storage_alerts =
        |server: &Server| server.get("/v1/alerts").to_string().matches("\"storage\"").count();
    assert_eq!(storage_alerts(&standby), 0);

    std::fs::rename(scratch.path("store"), scratch.path("away")).unwrap();
    let click = json!({"click_id": "2", "ad_id": "shoes", "ts": T0}).to_string();
    writer.post("/v1/clicks", &click).fails(503, "log_unwritable", "no longer has this log");
    eventually(|| storage_alerts(&standby) == 1);
    assert_eq!(status(&standby)["role"], "standby");
    let _ = std::fs::remove_dir_all(scratch.path("store"));
    std::fs::rename(scratch.path("away"), scratch.path("store")).unwrap();
    eventually(|| {
        call(&standby.address, "POST", "/v1/clicks", &[], click.as_bytes()).is_ok_and(|it| it.status == 200)
    });
    eventually(|| [&writer, &standby].iter().all(|server| status(server)["counted"] == 2));
}

#[test]
fn an_erasure_reaches_the_store_and_the_standby() {
    let scratch = Scratch::new();
    let (writer, user) = (member(&scratch, "a", "--log store"), "a-person-to-forget");
    wait_until_writer(&writer);
    let standby = member(&scratch, "b", "--log store");
    let holders = || {
        let files = walkdir::WalkDir::new(scratch.path(""))
            .into_iter()
            .filter_map(Result::ok)
            .map(|it| it.into_path());
        let holds = |bytes: Vec<u8>| bytes.windows(user.len()).any(|it| it == user.as_bytes());
        Vec::from_iter(files.filter(|path| std::fs::read(path).is_ok_and(holds)))
    };
    standby
        .post("/v1/clicks", json!({"click_id": "1", "ad_id": "a", "ts": T0, "user_id": user}).to_string())
        .is(200);
    assert!(holders().iter().any(|path| path.starts_with(scratch.path("store"))));
    standby.post("/v1/erasures", json!({"user_id": user}).to_string());
    eventually(|| standby.get("/v1/erasures").to_string().contains("\"done\""));
    eventually(|| {
        writer.clicks(&[("2", "a", 0)]);
        holders().is_empty()
    });
    let fresh = member(&scratch, "c", "--log store");
    assert_eq!(fresh.total(), 2);
    assert!(fresh.log().contains("downloading"), "{}", fresh.log());
    assert!(!fresh.call("GET", "/v1/export?of=events&from=2026-05-28", &[], b"").is(200).text.contains(user));
}

#[test]
fn sources_and_sinks_move_with_a_writer_that_freezes_and_wakes() {
    let (scratch, Mock(_cluster, topics)) = (Scratch::new(), Mock::new(&[("clicks", 2)]));
    let mut databases = [DatabaseKind::MySql, DatabaseKind::Redis].map(Database::new);
    databases.iter_mut().for_each(Database::start);
    let sinks = String::from_iter(databases.iter().map(|it| format!(" --sink {}", it.url(PASSWORD))));
    let flags = format!(
        "--log store --failover-after 1s --watch inbox --kafka {} --topic clicks {UNCHECKED}{sinks}",
        topics.0
    );
    let (first, now) = (member(&scratch, "a", &flags), now_seconds());
    wait_until_writer(&first);
    let servers = [first, member(&scratch, "b", &flags)];
    for round in 0..3 {
        let clicks = Vec::from_iter((0..200).map(|n| click(format!("{round}-{n}"), now)));
        scratch.write("next", clicks[100..].join("\n") + "\n");
        std::fs::rename(scratch.path("next"), scratch.path(&format!("inbox/{round}.jsonl"))).unwrap();
        topics.produce("clicks", (0..).zip(&clicks[..100]).map(|(n, it)| (n % 2, &**it)));
        let mut writer = None;
        eventually(|| {
            writer = (0..2).find(|&it| {
                status(&servers[it])["role"] == "writer" && status(&servers[1 - it])["role"] == "standby"
            });
            writer.is_some()
        });
        let [old, new] = [writer.unwrap(), 1 - writer.unwrap()].map(|index| &servers[index]);
        signal(&old.child, "STOP");
        eventually(|| new.total() == 200 * (round + 1) && status(new)["role"] == "writer");
        signal(&old.child, "CONT");
    }
    let sum = |rows: Vec<Vec<String>>| rows.iter().map(|row| row[7].parse::<u64>().unwrap()).sum::<u64>();
    eventually(|| servers.iter().all(|it| status(it)["counted"] == 600));
    servers.iter().for_each(|it| assert_eq!(status(it)["received"], 600));
    eventually(|| sum(in_redis(&databases[1])) == 600 && sum(in_table(&databases[0])) == 600);
}

/// The folder was written by the first version of the format, and has a checkpoint and some epochs after it.
#[test]
fn a_golden_store_starts_a_server_with_an_empty_folder() {
    let scratch = Scratch::new();
    scratch.copy(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden-stores/v1"), "store");
    let server = member(&scratch, "a", "--log store");
    assert_eq!((server.total(), server.totals()), (json!(2), [4, 3, 1, 3]));
    assert_eq!(server.get("/v1/billing?day=2026-05-28")["total"]["clicks"], 2);
    assert_eq!(server.post("/v1/reconcile?from=2026-05-28&to=2026-05-29", "").is(200).json["clicks"], 2);
}

/// Forwards connections to `target`. While the returned flag is set, it holds back everything, as a cut network does.
fn cable(target: String) -> (String, Arc<AtomicBool>) {
    let (listener, is_cut) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicBool::new(false)));
    let (address, flag) = (listener.local_addr().unwrap().to_string(), Arc::clone(&is_cut));
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (is_cut, mut buffer) = (Arc::clone(&is_cut), vec![0; 65_536]);
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        while is_cut.load(Ordering::Relaxed) {
                            std::thread::sleep(Duration::from_millis(20));
                        }
                        let _ = std::io::Write::write_all(&mut to, &buffer[..length]);
                    }
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    (address, flag)
}

/// Sets a flag when it is dropped, so that a failed assertion ends the threads of a scope too.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// `CLICKTALLY_FAILOVERS` sets the number of failovers, and the test prints the longest pause of the writes.
#[test]
fn writers_are_killed_frozen_and_cut_off_under_load_and_a_sink_equals_the_recount() {
    let rounds: usize = std::env::var("CLICKTALLY_FAILOVERS").map_or(3, |it| it.parse().unwrap());
    let (scratch, port, mut database) = (Scratch::new(), Port::free(), Database::new(DatabaseKind::Postgres));
    let s3 = minio(&scratch, &port);
    database.start();
    let (cables, ports) = ([0, 1, 2].map(|_| cable(port.to_string())), [0, 1, 2].map(|_| Port::free()));
    let start = |index: usize| {
        let _ = std::fs::remove_dir_all(scratch.path(&format!("data-{index}")));
        let (listen, sink) = (&ports[index], database.url(PASSWORD));
        let flags = "--log s3://clicks/log --archive-interval 1s --failover-after 2s --workers 1";
        let args = format!("serve --data-dir data-{index} --listen {listen} --sink {sink} {flags}");
        Server::spawn(with_store(&scratch, &cables[index].0, &args, SECRET))
    };
    let mut servers = Vec::from_iter((0..3).map(start));
    let (batches, is_done, since) = (AtomicU64::new(0), AtomicBool::new(false), now_seconds() - 600);
    let addresses = ports.each_ref().map(ToString::to_string);
    let (entry, mut longest) = (AtomicU64::new(0), Duration::ZERO);
    let send = || {
        while !is_done.load(Ordering::Relaxed) {
            let batch = batches.load(Ordering::Relaxed);
            let rows = (0..50).map(|n| format!("{batch}-{n},ad-{},{}\n", n % 7, since + n * 9));
            let body = format!("click_id,ad_id,ts\n{}", String::from_iter(rows));
            let address = || &addresses[entry.load(Ordering::Relaxed) as usize];
            eventually(|| {
                call(address(), "POST", "/v1/clicks", &[], body.as_bytes()).is_ok_and(|it| it.status == 200)
            });
            batches.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    let find_writer = |servers: &[Server]| {
        let mut writer = None;
        eventually(|| {
            let roles = Vec::from_iter(servers.iter().map(|it| status(it)["role"].take()));
            writer = roles.iter().position(|it| it == "writer");
            writer.is_some() && roles.iter().filter(|it| *it == "standby").count() == 2
        });
        writer.unwrap()
    };
    std::thread::scope(|scope| {
        let (_finish, _sender) = (Finish(&is_done), scope.spawn(send));
        for round in 0..rounds {
            let victim = find_writer(&servers);
            let others = [1, 2].map(|step| (victim + step) % 3);
            entry.store(others[0] as u64, Ordering::Relaxed);
            let (before, term) =
                (batches.load(Ordering::Relaxed), status(&servers[victim])["shared_log"]["term"].as_u64());
            eventually(|| batches.load(Ordering::Relaxed) > before + 5);
            match round % 3 {
                0 => servers[victim].child.kill().unwrap(),
                1 => signal(&servers[victim].child, "STOP"),
                _ => cables[victim].1.store(true, Ordering::Relaxed),
            }
            let (struck, mut resumed_after) = (Instant::now(), None);
            eventually(|| {
                let acknowledged = batches.load(Ordering::Relaxed);
                others.iter().for_each(|other| _ = servers[*other].total());
                if servers[others[0]].get("/v1/status")["shared_log"]["term"].as_u64() > term {
                    resumed_after.get_or_insert(acknowledged + 1);
                }
                resumed_after.is_some_and(|it| acknowledged > it)
            });
            longest = longest.max(struck.elapsed());
            match round % 3 {
                0 => {
                    servers[victim].child.wait().unwrap();
                    servers[victim] = start(victim);
                }
                1 => signal(&servers[victim].child, "CONT"),
                _ => cables[victim].1.store(false, Ordering::Relaxed),
            }
        }
    });
    let (writer, clicks) = (&servers[find_writer(&servers)], batches.load(Ordering::Relaxed) * 50);
    println!("{rounds} failovers, {clicks} clicks, writes resumed within {longest:?}");
    for server in &servers {
        eventually(|| server.total() == clicks);
        let recount = server.post("/v1/reconcile?last=1d", "").is(200).json;
        assert_eq!(recount["rows"], json!([]), "{recount}");
    }
    eventually(|| database.query("SELECT sum(clicks)::text FROM ad_click_agg") == [[clicks.to_string()]]);

    signal(&s3.0, "STOP");
    let click = json!({"click_id": "last", "ad_id": "a", "ts": since}).to_string();
    writer.post("/v1/clicks", &click).fails(503, "log_unwritable", "safe to repeat");
    servers.iter().for_each(|server| assert_eq!(server.total(), clicks));
    signal(&s3.0, "CONT");
    eventually(|| {
        call(&writer.address, "POST", "/v1/clicks", &[], click.as_bytes()).is_ok_and(|it| it.status == 200)
    });
    assert_eq!(writer.total(), clicks + 1);
}
