//! Kills a real server at random moments while it ingests, corrects, seals, compacts, archives and writes a sink.
//!
//! It is killed 20 times, or as often as the environment variable `CLICKTALLY_KILLS` says.

use std::time::Duration;

use clicktally_dataflow::{Dimension, Rules};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::oracle::{FRAUD, Traffic};
use super::sinks::{expected, in_table};
use super::{Server, TINY, call};
use crate::databases::{Database, DatabaseKind, PASSWORD};
use crate::harness::Scratch;

/// The kills that one data folder gets, which keeps the oracle's work small.
const KILLS_IN_A_FOLDER: u64 = 100;

#[test]
fn nothing_is_lost_or_doubled_however_often_the_server_is_killed() {
    let kills: u64 = std::env::var("CLICKTALLY_KILLS").map_or(20, |text| text.parse().unwrap());
    for first in (0..kills).step_by(KILLS_IN_A_FOLDER as usize) {
        kill_repeatedly(first, KILLS_IN_A_FOLDER.min(kills - first));
    }
}

fn kill_repeatedly(seed: u64, kills: u64) {
    let (scratch, database) = (Scratch::new(), Database::new(DatabaseKind::Postgres));
    let traffic =
        Traffic::generate(&scratch, &format!("--seed {seed} --clicks {} --span 3h {FRAUD}", kills * 320));
    // A request is sent until it is acknowledged and never after, so one that is then lost stays lost.
    let mut requests = Vec::from_iter(traffic.batches.iter().map(|body| ("/v1/clicks".to_owned(), body)));
    for (index, body) in traffic.corrections.iter().enumerate() {
        let place = index * traffic.batches.len() / traffic.corrections.len() + index;
        requests.insert(place, (format!("/v1/corrections?id={index}"), body));
    }
    let (mut random, mut done) = (Xoshiro256PlusPlus::seed_from_u64(seed), 0);
    let flags = format!("--fraud {TINY} --sink {}", database.url(PASSWORD));
    for kill in 1..=kills {
        let mut server = Server::start(&scratch, &format!("{flags} --workers {}", 1 + kill % 3));
        let (address, due) = (server.address.clone(), requests.len() * kill as usize / kills as usize);
        // The kill comes a random time after a random acknowledgement, while the client goes on.
        let (acknowledged, life) =
            (random.random_range(0..=due.saturating_sub(done)), random.random_range(0..120_000));
        let (pause, (signal, signals)) = (random.random_range(0..20), std::sync::mpsc::channel());
        done += std::thread::scope(|scope| {
            let is_taken = move |(path, body): &&(String, &String)| {
                std::thread::sleep(Duration::from_millis(pause));
                let answer = call(&address, "POST", path, &[], body.as_bytes());
                answer.is_ok_and(|answer| answer.status == 200) && signal.send(()).is_ok()
            };
            let pending = &requests[done..requests.len().min(due + 10)];
            let client = scope.spawn(move || pending.iter().take_while(is_taken).count());
            assert_eq!(signals.iter().take(acknowledged).count(), acknowledged, "a request was refused");
            std::thread::sleep(Duration::from_micros(life));
            server.child.kill().and_then(|()| server.child.wait()).unwrap();
            client.join().unwrap()
        });
    }
    let server = Server::start(&scratch, &flags);
    requests[done..].iter().for_each(|(path, body)| _ = server.post(path, body).is(200));

    traffic.check(&server, Rules::ALL);
    server.wait_for_sinks();
    assert_eq!(in_table(&database), expected(&traffic, Dimension::ALL));
    server.wait_for_archive();
    server.stop();
    scratch.run("check data").prints(0, &[]);
    std::fs::rename(scratch.path("data"), scratch.path("old")).unwrap();
    scratch.run("rebuild --archive old/archive --data-dir data").prints(0, &[]);
    traffic.check(&Server::start(&scratch, "--fraud"), Rules::ALL);
}
