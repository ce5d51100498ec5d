//! Tests a cluster of real processes on loopback: that it acts as one server, survives failures and can be resized.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use clicktally_dataflow::Rules;
use serde_json::json;

use super::machines::Machines;
use super::oracle::{FRAUD, Traffic};
use super::{ALL, Server, TINY, call, eventually};
use crate::tools::signal;

#[test]
fn any_process_takes_clicks_and_answers_for_all() {
    let machines = Machines::new("--workers 2");
    let [first, second, third] = &machines.start_all(3, "")[..] else { unreachable!() };
    let mut stream = BufReader::new(
        third.raw(format!("GET /v1/changes?{ALL} HTTP/1.1\r\nhost: localhost\r\n\r\n").as_bytes()),
    )
    .lines();
    let mut next_event =
        || stream.find_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned())).unwrap();
    assert!(next_event().contains(r#""rows":[]"#));

    let ads: Vec<_> = (0..12).map(|ad| format!("ad{ad:02}")).collect();
    let clicks: Vec<_> = ads.iter().map(|ad| (ad.as_str(), ad.as_str(), 0)).collect();
    let epochs = [second, third, first].map(|server| server.clicks(&clicks));
    assert!(next_event().contains(r#""clicks":12"#));
    let refused = second.post("/v1/clicks", "{}").fails(400, "all_rejected", "no ad_id");
    assert_eq!(refused.json["errors"][0]["line"], 1);
    assert_eq!(third.totals()[..3], [37, 12, 24]);

    let voids = format!("click_id,diff\nunknown,-1\n{},-1", ads[..5].join(",-1\n"));
    let tried = second.post("/v1/corrections?dry_run=true", &voids).is(200).json;
    assert_eq!(
        (&tried["moved"]["clicks"], &tried["unknown"], third.total()),
        (&json!(-5), &json!(1), json!(12))
    );
    assert_eq!(third.post("/v1/corrections?id=a%20fix", &voids).is(200).json["rows_moved"], 5);
    assert!(next_event().contains(r#""clicks":7"#));
    for server in [first, second, third] {
        assert_eq!(server.total(), 7);
        assert_eq!(server.get(&format!("/v1/counts?{ALL}&as_of={}", epochs[0]))["total"]["clicks"], 12);
        assert_eq!(server.get("/v1/values?field=ad_id&from=2000-01-01")["values"], json!(ads[5..]));
        assert_eq!(
            server.get("/v1/top?n=1&from=2000-01-01")["rows"],
            json!([{"ad_id": "ad05", "clicks": 1}])
        );
        server.post("/batch", "").fails(404, "not_found", "no such route");
    }
    second.call("DELETE", "/v1/corrections/a%20fix", &[], b"").is(200);
    let now = super::now_seconds();
    let rows: String = (0..30).map(|id| format!("{id},{},{now},u{}\n", ads[id * id % 12], id % 7)).collect();
    second.post("/v1/clicks", format!("click_id,ad_id,ts,user_id\n{rows}")).is(200);
    let top = json!([{"ad_id": "ad01", "clicks": 10}, {"ad_id": "ad04", "clicks": 10}, {"ad_id": "ad00", "clicks": 5}]);
    assert_eq!(third.get("/v1/top?n=3&last=1h")["rows"], top);
    let users = third.get("/v1/counts?last=1h&tz=%2B05:30&metrics=clicks,unique_users");
    assert_eq!(users["total"], json!({"clicks": 30, "unique_users": 7}));
}

#[test]
fn each_process_in_turn_is_killed_and_frozen_under_load_and_the_size_changes() {
    let machines = Machines::new(&format!("{TINY} --fraud"));
    let traffic = Traffic::generate(
        &machines.scratch,
        &format!("--clicks 16000 --start 2026-01-01T23:00:00Z --span 2h {FRAUD}"),
    );
    let (allowed, acknowledged, next) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0));
    let is_done = AtomicBool::new(false);
    let ask = |turn: usize, method, path: &str, body: &str| {
        call(&machines.http[turn % 3].to_string(), method, path, &[], body.as_bytes())
            .ok()
            .filter(|it| it.status == 200)
    };
    // A batch is retried until it is acknowledged and never after, so one that is then lost stays lost.
    let post = |mut turn, path: &str, body: &str| {
        eventually(|| ask((turn, turn += 1).0, "POST", path, body).is_some())
    };
    // Lets more batches go, and returns while they are under way.
    let load = || {
        let before = allowed.fetch_add(35, Ordering::SeqCst);
        eventually(|| acknowledged.load(Ordering::SeqCst) >= before + 10);
    };

    let servers = std::thread::scope(|scope| {
        let _stop = Flag(&is_done);
        let clients = [(); 3].map(|()| {
            scope.spawn(|| {
                while let Some((index, body)) =
                    traffic.batches.iter().enumerate().nth(next.fetch_add(1, Ordering::SeqCst))
                {
                    eventually(|| index < allowed.load(Ordering::SeqCst));
                    post(index, "/v1/clicks", body);
                    acknowledged.fetch_add(1, Ordering::SeqCst);
                }
            })
        });
        // A partial total, or an epoch that changed, would give one epoch two answers.
        let reader = scope.spawn(|| {
            let (mut answers, mut latest) = (HashMap::new(), 0);
            for turn in (0..).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                let as_of =
                    if turn % 2 == 0 && latest > 0 { format!("&as_of={latest}") } else { String::new() };
                if let Some(answer) = ask(turn, "GET", &format!("/v1/counts?{ALL}&by=ad_id{as_of}"), "") {
                    let epoch = answer.json["epoch"].as_u64().unwrap();
                    assert!(epoch >= std::mem::replace(&mut latest, epoch));
                    assert_eq!(*answers.entry(epoch).or_insert(answer.text.clone()), answer.text);
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            answers.len()
        });

        let alone = machines.start_all(1, "");
        load();
        alone.into_iter().for_each(Server::stop);
        let mut servers = machines.start_all(3, "--workers 1");
        for (turn, process) in (0..3).chain(0..3).enumerate() {
            load();
            post(turn, &format!("/v1/corrections?id={turn}"), &traffic.corrections[turn]);
            signal(&servers[process].child, if turn < 3 { "KILL" } else { "STOP" });
            for other in (0..3).filter(|&other| other != process) {
                let says = |path: &str| {
                    let answer = call(&servers[other].address, "GET", path, &[], b"");
                    answer.is_ok_and(|it| {
                        it.status == 503 && it.text.contains(&format!("waiting for process {process}"))
                    })
                };
                eventually(|| says("/readyz") && says("/v1/top"));
            }
            if turn < 3 {
                servers[process].child.wait().unwrap();
                servers[process] = machines.start(process, 3, "--workers 1");
            } else {
                signal(&servers[process].child, "CONT");
            }
            servers.iter().for_each(Server::wait_until_ready);
        }
        assert_eq!(
            servers[0].log().matches("no checkpoint in common").count(),
            0,
            "a restart replayed everything"
        );

        // A disk is lost.
        load();
        servers.pop();
        std::fs::remove_dir_all(machines.scratch.path("data2")).unwrap();
        servers.push(machines.start(2, 3, "--workers 1"));
        load();
        assert!(servers[0].log().contains("no checkpoint in common"));

        servers.into_iter().for_each(Server::stop);
        let servers = machines.start_all(2, "--workers 2");
        allowed.store(usize::MAX, Ordering::SeqCst);
        for (id, body) in traffic.corrections.iter().enumerate() {
            post(id, &format!("/v1/corrections?id={id}"), body);
        }
        clients.into_iter().for_each(|client| client.join().unwrap());
        is_done.store(true, Ordering::SeqCst);
        assert!(reader.join().unwrap() > 10);
        servers
    });
    servers.iter().for_each(|server| traffic.check(server, Rules::ALL));
    servers.into_iter().rev().for_each(Server::stop);
    traffic.check(&machines.start_all(2, "--workers 1 --plan reference")[1], Rules::ALL);
}

/// A guard that sets its flag on drop, so that a failing test also ends the threads that wait for the flag.
struct Flag<'a>(&'a AtomicBool);

impl Drop for Flag<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn the_handshake_names_what_is_wrong_and_strays_do_no_harm() {
    let machines = Machines::new("");
    let fails = |mut command: std::process::Command, message: &str| {
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && stderr.lines().last().unwrap().contains(message),
            "{stderr}"
        );
    };
    fails(
        machines.command(1, 2, "--peer-timeout 1s"),
        &format!("waiting for process 0 ({})", machines.internal[0]),
    );
    fails(machines.command(0, 3, "--peer-timeout 1s"), &format!("and process 2 ({})", machines.internal[2]));
    machines
        .scratch
        .run("serve --data-dir x --peers 127.0.0.1:1,192.0.2.1:1 --process 0")
        .fails(2, "CLUSTER_SECRET");
    machines
        .scratch
        .run("serve --data-dir x --peers 127.0.0.1:1,127.0.0.1:2")
        .fails(2, "--process from 0 to 1");

    let leader = machines.start(0, 2, "--workers 1");
    let stray = |process: usize, bytes: &[u8]| {
        let mut stream = TcpStream::connect(machines.internal[process].to_string()).unwrap();
        stream.write_all(bytes).map(|()| stream).unwrap()
    };
    let _silent = [stray(0, b""), stray(0, b"GET / HTTP/1.1\r\n\r\n")];
    fails(machines.command(1, 2, "--workers 2"), "differ in --workers");
    fails(machines.command(1, 2, "--workers 1 --fraud"), "differ in the validity rules");
    fails(machines.command(1, 3, "--workers 1"), "differ in --peers");
    machines
        .scratch
        .write("old.toml", "[[tokens]]\ntoken = \"a-token-that-was-revoked\"\nscopes = [\"read\"]\n");
    fails(machines.command(1, 2, "--workers 1 --config old.toml"), "differ in [[tokens]]");
    let mut command = machines.command(1, 2, "--workers 1");
    command.env("CLICKTALLY_CLUSTER_SECRET", "another-secret-altogether");
    fails(command, "cluster secret");

    let mut command = machines.command(1, 2, "--workers 1");
    machines.scratch.write("data1/log/00000000000000000001.log", "");
    command.env_clear();
    fails(command, "has a log");
    std::fs::remove_dir_all(machines.scratch.path("data1")).unwrap();

    let follower = machines.start(1, 2, "--workers 1");
    follower.wait_until_ready();
    let _more = [0, 1].map(|process| stray(process, &[b"clicktally-peer1", &[0xff; 200][..]].concat()));
    eventually(|| follower.call("GET", "/metrics", &[], b"").text.contains("cluster_strays_total 1"));
    follower.clicks(&[("1", "a", 0)]);
    assert_eq!(leader.total(), 1);
    assert!(!leader.log().contains("broken"));
}

#[test]
fn a_mistaken_folder_is_refused_and_a_members_state_is_kept() {
    let machines = Machines::new("--memory 1KiB --archive-interval 50ms");
    let servers = machines.start_all(2, "");
    (0..5).for_each(|id| _ = servers[1].clicks(&[(&id.to_string(), "a", 0)]));
    eventually(|| servers[0].get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() > Some(0));
    drop(servers);
    let state = || machines.scratch.path("data1/state").read_dir().unwrap().count();
    let before = state();
    machines.scratch.run("serve --data-dir data1 --listen 127.0.0.1:0").fails(1, "is process 1's");

    std::fs::rename(machines.scratch.path("data0"), machines.scratch.path("unmounted")).unwrap();
    let follower = machines.start(1, 2, "");
    let refused = machines.command(0, 2, "").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("process 0's data folder is new"));
    drop(follower);
    assert!(before > 0 && state() == before);
    std::fs::remove_dir_all(machines.scratch.path("data0")).unwrap();
    std::fs::rename(machines.scratch.path("unmounted"), machines.scratch.path("data0")).unwrap();
    assert_eq!(machines.start_all(2, "")[0].total(), 5);
}

#[test]
fn a_signal_to_stop_is_not_lost_while_the_cluster_breaks() {
    for pause_ms in [0, 1, 3, 6] {
        let machines = Machines::new("");
        let mut servers = machines.start_all(3, "");
        for server in &servers {
            signal(&server.child, "TERM");
            std::thread::sleep(std::time::Duration::from_millis(pause_ms));
        }
        for server in &mut servers {
            eventually(|| server.child.try_wait().unwrap().is_some());
            assert_eq!(server.child.wait().unwrap().code(), Some(0));
        }
    }
}

#[test]
fn the_catalog_dimensions_invoices_and_erasures_span_the_cluster() {
    let machines = Machines::new(&format!("--fraud --dimension placement --keep user_agent {TINY}"));
    let servers = machines.start_all(2, "");
    let rows = (0..40).map(|id| format!("p{id},own{},{},{}\n", id % 10, super::T0, ["top", "side"][id / 30]));
    servers[1]
        .post("/v1/clicks", format!("click_id,ad_id,ts,placement\n{}", String::from_iter(rows)))
        .is(200);
    servers[1].post("/v1/clicks", super::personal::traffic(0)).is(200);
    servers[1]
        .catalog("PUT", &String::from_iter((0..10).map(|ad| format!("own{ad},,c,acme,0.5,cpc,\n"))))
        .is(200);
    let invoice =
        servers[1].post("/v1/invoices?advertiser_id=acme&from=2026-05-01&to=2026-06-01", "").is(200).json;
    assert_eq!(invoice["total"], json!({"billable_clicks": 40, "cost": "20"}));
    let (before, erasure) = (servers[0].verdicts(), servers[1].erase_the_person());
    eventually(|| servers[1].get(&erasure)["state"] == "done");
    assert_eq!(super::personal::holders(&machines.scratch.path("")), [""; 0]);
    drop(servers);
    let servers = machines.start_all(3, "");
    assert_eq!(servers[2].verdicts(), before);
    servers[2].catalog("PATCH", "own0,,c,acme,1,cpc,\n").is(200);
    assert_eq!(servers[1].lines("by=placement&advertiser_id=acme&metrics=cost"), ["side,5.5", "top,16.5"]);
}
