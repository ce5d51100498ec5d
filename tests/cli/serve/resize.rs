//! Tests that a cluster changes its size by moving sealed state, and that it can be a writer or a standby.

use clicktally_dataflow::Rules;

use super::machines::Machines;
use super::oracle::{FRAUD, Traffic};
use super::{Server, TINY, call, eventually};
use crate::tools::signal;

fn give_to_leader(machines: &Machines, process: usize) {
    let path = |name: String| machines.scratch.path(&name);
    std::fs::create_dir_all(path("data0/parts".into())).unwrap();
    std::fs::rename(path(format!("data{process}")), path(format!("data0/parts/from {process}"))).unwrap();
}

#[test]
fn counts_ids_verdicts_and_corrections_survive_every_change_of_size_without_a_replay() {
    let machines = Machines::new(&format!("{TINY} --fraud --workers 1"));
    let flags = format!("--clicks 9000 --start 2026-01-01T23:00:00Z --span 2h {FRAUD}");
    let traffic = Traffic::generate(&machines.scratch, &flags);
    let sizes = [1, 2, 3, 2, 3, 1, 3];
    for (turn, size) in sizes.into_iter().enumerate() {
        (size..sizes[turn.saturating_sub(1)]).for_each(|process| give_to_leader(&machines, process));
        let servers = machines.start_all(size, "");
        let log = servers[0].log();
        assert!(log.contains("moving sealed state") == (turn > 0) && !log.contains("is replayed"), "{log}");
        assert!(!machines.scratch.path("data0/parts").exists());
        // Each turn has batches from all over the traffic, so they meet the ids and the cells of earlier turns.
        for bodies in traffic.batches.chunks(3).skip(turn).step_by(sizes.len()) {
            servers[size - 1].post("/v1/clicks", bodies.join("\n")).is(200);
        }
        for (id, body) in traffic.corrections.iter().enumerate().skip(turn * 3).take(3) {
            servers[0].post(&format!("/v1/corrections?id={id}"), body).is(200);
        }
        eventually(|| servers[0].get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() > Some(0));
    }
    let servers = machines.start_all(3, "");
    servers[1].post("/v1/clicks", traffic.batches.join("\n")).is(200);
    traffic.check(&servers[2], Rules::ALL);
    servers[0].call("DELETE", "/v1/corrections/0", &[], b"").is(200);
    assert_eq!(
        servers[0].post("/v1/reconcile?from=2026-01-01&to=2026-01-03", "").is(200).json["rows"],
        serde_json::json!([])
    );
}

#[test]
fn under_raw_retention_a_cluster_grows_shrinks_and_is_backed_up_and_a_missing_part_is_refused() {
    let machines =
        Machines::new("--memory 1KiB --archive-interval 50ms --clock event --horizon 1d --retention raw=1d");
    let servers = machines.start_all(1, "");
    for (index, day) in (0..5).map(|day| (day.to_string(), day * 86_400)) {
        servers[0].clicks(
            &["a", "b", "c", "d"]
                .map(|ad| format!("{index}{ad}"))
                .each_ref()
                .map(|id| (&**id, &id[1..], day)),
        );
    }
    eventually(|| machines.scratch.path("archive/_retention").exists());
    eventually(|| !machines.scratch.path("data0/log/00000000000000000001.log").exists());
    drop(servers);
    let servers = machines.start_all(3, "");
    assert_eq!(servers[2].total(), 20);
    let run = machines.scratch.run(&format!("backup --url http://{} --out copy", servers[1].address));
    assert_eq!(run.code, 0, "{}", run.stderr);
    drop(servers);
    assert_eq!(machines.scratch.run("check copy").code, 0);

    let follower = machines.start(1, 2, "");
    let refused = machines.command(0, 2, "").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("into `parts/`"));
    drop(follower);
    give_to_leader(&machines, 2);
    assert_eq!(machines.start_all(2, "")[1].total(), 20);

    std::fs::remove_dir_all(machines.scratch.path("data0")).unwrap();
    std::fs::rename(machines.scratch.path("copy"), machines.scratch.path("data0")).unwrap();
    assert_eq!(machines.start_all(1, "")[0].total(), 20);
}

#[test]
fn processes_that_are_killed_while_the_size_changes_lose_nothing() {
    let machines = Machines::new(&format!("{TINY} --fraud --workers 1"));
    let traffic = Traffic::generate(&machines.scratch, &format!("--clicks 4000 --span 2h {FRAUD}"));
    traffic.post(&machines.start_all(2, "")[0]);
    for pause_ms in [0, 2, 5, 10, 20, 50] {
        let servers = Vec::from_iter((0..3).rev().map(|process| machines.start(process, 3, "")));
        eventually(|| ["moving sealed state", "is whole"].iter().any(|it| servers[2].log().contains(it)));
        std::thread::sleep(std::time::Duration::from_millis(pause_ms));
        servers.iter().for_each(|server| signal(&server.child, "KILL"));
        assert!(!servers[2].log().contains("is replayed"));
    }
    let servers = machines.start_all(3, "");
    assert!(!servers[0].log().contains("is replayed"));
    traffic.check(&servers[1], Rules::ALL);
}

#[test]
fn clusters_of_different_sizes_are_the_writer_and_the_standby() {
    let machines = Machines::new(&format!("{TINY} --fraud --workers 1"));
    let traffic = Traffic::generate(&machines.scratch, &format!("--clicks 4000 --span 2h {FRAUD}"));
    let path = |name| machines.scratch.path(name).display().to_string();
    let shared = format!("--log {} --failover-after 1s", path("store"));
    let status = |server: &Server| {
        call(&server.address, "GET", "/v1/status", &[], b"").map(|it| it.json).unwrap_or_default()
    };
    let writer = machines.start_all(3, &shared);
    eventually(|| status(&writer[0])["role"] == "writer");
    let (first, rest) = traffic.batches.split_at(50);
    let epoch = first
        .chunks(5)
        .map(|it| writer[2].post("/v1/clicks", it.join("\n")).is(200).json["epoch"].as_u64())
        .max();
    eventually(|| status(&writer[1])["shared_log"]["checkpoint_epoch"].as_u64() >= epoch.flatten());

    let others = Machines {
        archive: path("archive"),
        ..Machines::new(&format!("{TINY} --fraud --workers 1 {shared}"))
    };
    let standby = others.start_all(2, "");
    assert!(standby[0].log().contains("moving sealed state"), "{}", standby[0].log());
    assert_eq!((&status(&standby[1])["role"], standby[1].total()), (&"standby".into(), writer[0].total()));
    standby[1].post("/v1/clicks", rest[0].clone()).is(200);

    // The loss of any one process ends a cluster's term.
    signal(&writer[1].child, "KILL");
    eventually(|| status(&standby[1])["role"] == "writer");
    traffic.post(&standby[1]);
    traffic.check(&standby[0], Rules::ALL);

    // A follower whose disk is lost gets its part from the store.
    std::fs::remove_dir_all(machines.scratch.path("data1")).unwrap();
    let follower = machines.start(1, 3, &shared);
    eventually(|| {
        status(&follower)["role"] == "standby"
            && status(&follower)["counted"] == status(&standby[0])["counted"]
    });
    follower.post("/v1/clicks", first[0].clone()).is(200);
    traffic.check(&follower, Rules::ALL);
    assert!(writer[0].log().contains("downloading") && !writer[0].log().contains("is replayed"));
}
