//! Tests crash recovery: clients post and retry while the server is killed at random and restarted with a different
//! number of workers. Nothing acknowledged may be lost, and nothing may count twice.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use clicktally_dataflow::Rules;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::oracle::{FRAUD, Traffic};
use super::{Server, TINY, call};
use crate::harness::Scratch;

/// What the server logs as it starts each piece of work in the background.
const PHASES: [&str; 5] =
    ["sealing", "writing a checkpoint", "merging layers", "uploading epochs", "compacting files"];

#[test]
fn nothing_acknowledged_is_lost_and_nothing_counts_twice() {
    crash(1, "--clicks 12000 --span 15m", "");
    crash(2, &format!("--clicks 12000 --span 15m {FRAUD}"), "--fraud");
}

#[test]
fn nor_when_it_is_killed_while_it_seals_merges_uploads_or_compacts() {
    let workload = format!("--clicks 24000 --start 2026-01-01T23:00:00Z --span 2h {FRAUD}");
    crash(3, &workload, &format!("--fraud {TINY} --log-level debug"));
}

/// Posts generated traffic while killing the server repeatedly. Then checks the server, and a rebuild from its archive,
/// against the batch oracle.
fn crash(seed: u64, workload: &str, flags: &str) {
    println!("seed {seed}");
    let (scratch, is_tiny, mut hits) = (Scratch::new(), flags.contains(TINY), [0; PHASES.len()]);
    let traffic = Traffic::generate(&scratch, &format!("--seed {seed} {workload}"));
    let Traffic { batches, corrections } = &traffic;

    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut server = Server::start(&scratch, flags);
    let address = RwLock::new(server.address.clone());
    let (acknowledged, latest_epoch, next, allowed) =
        (Mutex::new(Vec::new()), AtomicU64::new(0), AtomicUsize::new(0), AtomicUsize::new(0));
    // A batch is retried until it is acknowledged and never after, so one that is then lost stays lost.
    let post = |path: &str, body: &str| {
        super::eventually(|| {
            let answer = call(&address.read().unwrap().clone(), "POST", path, &[], body.as_bytes());
            let epoch = answer
                .ok()
                .filter(|answer| answer.status == 200)
                .and_then(|answer| answer.json["epoch"].as_u64());
            epoch.inspect(|&epoch| _ = latest_epoch.fetch_max(epoch, Ordering::SeqCst)).is_some()
        });
    };
    let wait_for = |batch| super::eventually(|| batch < allowed.load(Ordering::SeqCst));
    let mut kills = 0;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while let Some((index, body)) =
                    batches.iter().enumerate().nth(next.fetch_add(1, Ordering::SeqCst))
                {
                    wait_for(index);
                    post("/v1/clicks", body);
                    acknowledged.lock().unwrap().push(index);
                }
            });
        }
        scope.spawn(|| {
            for (index, body) in corrections.iter().enumerate() {
                wait_for(index * batches.len() / corrections.len());
                post(&format!("/v1/corrections?id={index}"), body);
            }
        });
        // Each run of the server gets some more batches, and is killed while they are in flight.
        while allowed.load(Ordering::SeqCst) < batches.len() {
            let before = allowed.fetch_add(40, Ordering::SeqCst);
            let due = (before + random.random_range(0..25)).min(batches.len());
            while acknowledged.lock().unwrap().len() < due {
                std::thread::sleep(Duration::from_micros(200));
            }
            let (seen, start, phase) = (server.log().len(), Instant::now(), kills % PHASES.len());
            let has_begun = || server.log.lock().unwrap()[seen..].contains(PHASES[phase]);
            while is_tiny && !has_begun() && start.elapsed() < Duration::from_secs(3) {
                std::thread::sleep(Duration::from_micros(100));
            }
            hits[phase] += usize::from(has_begun());
            std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
            server.child.kill().and_then(|()| server.child.wait()).unwrap();
            // Clear the address, because another test's server could be given the freed port.
            address.write().unwrap().clear();
            kills += 1;
            server = Server::start(&scratch, &format!("--workers {} {flags}", 1 + kills % 4));
            // No client knows the new address yet, so everything that the server has was recovered.
            let (epoch, rows) =
                (latest_epoch.load(Ordering::SeqCst), acknowledged.lock().unwrap().len() as u64 * 40);
            assert!(server.get("/v1/status")["epoch"].as_u64() >= Some(epoch) && server.totals()[0] >= rows);
            *address.write().unwrap() = server.address.clone();
        }
    });
    assert!(kills >= 7);
    assert!(!is_tiny || hits.iter().all(|&hits| hits > 0), "kills in each of {PHASES:?}: {hits:?}");
    let rules = if flags.contains("--fraud") { Rules::ALL } else { Rules::default() };
    traffic.check(&server, rules);

    // A rebuild shows that the archive holds each record exactly once, despite the kills.
    let totals = server.totals();
    if is_tiny {
        server.wait_for_archive();
    }
    server.stop();
    std::fs::rename(scratch.path("data"), scratch.path("old")).unwrap();
    scratch.run("rebuild --archive old/archive --data-dir data").prints(0, &[]);
    let server = Server::start(&scratch, flags);
    traffic.check(&server, rules);
    assert_eq!(server.totals(), totals);
}
