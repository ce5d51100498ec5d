//! Tests that the engine judges clicks alike whether the clicks before them are in memory, frozen or sealed.

use clicktally_dataflow::{By, Dimension, Event, Id, Ip, Options, Query, Records, Row, Rules};
use clicktally_engine::{Command, Disk, Engine, MemoryBudget};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const START_MS: i64 = 29_000_000 * 60_000;

fn with_disk(folder: &tempfile::TempDir, budget: usize, workers: usize) -> Engine {
    let disk = Disk::scratch(folder.path(), MemoryBudget(budget)).unwrap();
    Engine::resume(Options { workers, ..Options::default() }, disk).unwrap().0
}

fn rows(engine: &Engine) -> Vec<Row> {
    let query = Query { by: vec![By::Dimension(Dimension::AdId), By::Reason], ..Query::default() };
    let table = engine.latest().counts.table(&query, usize::MAX).unwrap();
    table.rows().filter(|row| row.metrics != Default::default()).collect()
}

#[test]
fn clicks_that_seldom_meet_get_the_verdicts_that_they_get_in_memory() {
    let rules = Rules { ip_rate: Some(12), subnet_rate: Some(20), ..Rules::ALL };
    // The least budget makes cells large, and the next one makes patches.
    for (seed, budget) in (0..).zip([100 << 10, 600 << 10, 4 << 20, 1 << 30].repeat(3)) {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), Xoshiro256PlusPlus::seed_from_u64(seed));
        let mut engines =
            [Engine::start(Options::default()).unwrap(), with_disk(&folder, budget, 1 + seed as usize % 3)];
        for epoch in 1..=60 {
            let mut records = Records::default();
            for number in 0..random.random_range(1..120) {
                // A copy of an id may have an earlier time, and so remove a click.
                let id = format!("{}-{number}", if random.random_bool(0.02) { epoch / 2 } else { epoch });
                let ad = format!("ad{}", random.random_range(1..40u32).ilog2() * random.random_range(0..2));
                let most_ms = if random.random_bool(0.2) { 150_000 } else { 4000 };
                let late_ms = random.random_range(0..most_ms);
                let user_id = &format!("u{}", random.random_range(0..3000));
                let ip = match random.random_bool(0.07) {
                    true => [1, 1, 1, random.random_range(0..2)],
                    false => random.random(),
                };
                let click = Event::click(Id::Text(&id), &ad, START_MS + epoch as i64 * 4000 - late_ms);
                records.push(&Event { user_id, ip: Some(Ip::V4(ip)), ..click }).unwrap();
            }
            for engine in &mut engines {
                // New rules send every click again.
                let rules = Rules { repeat_ms: Some(10_000 + epoch as u16), ..rules };
                let rules = (epoch % 13 == 1).then_some(Command::Rules(0, rules));
                engine
                    .advance(epoch, rules.into_iter().chain([Command::Events(records.clone())]).collect())
                    .unwrap();
            }
            assert!(rows(&engines[0]) == rows(&engines[1]), "seed {seed}, epoch {epoch}");
            if random.random_bool(0.5) {
                engines[1].finish_sealing().unwrap();
            }
            if random.random_bool(0.4) {
                engines[1].seal([0; 3], Default::default).unwrap();
            }
        }
        let reasons =
            Vec::from_iter(rows(&engines[0]).iter().map(|row| row.labels.texts().nth(1).unwrap().to_owned()));
        assert!(
            ["ip_rate", "repeat"].iter().all(|reason| reasons.iter().any(|it| it == reason)),
            "{reasons:?}"
        );
    }
}

#[test]
fn a_late_click_loads_its_sealed_cell_only_if_it_could_change_a_verdict() {
    let folder = tempfile::tempdir().unwrap();
    let mut engine = with_disk(&folder, 1 << 30, 1);
    let clicks = |name: &str, users: std::ops::Range<u32>| {
        let mut records = Records::default();
        for user in users {
            let (id, user_id) = (format!("{name}{user}"), &format!("u{user}"));
            let ip = Some(Ip::V4((user << 8).to_be_bytes()));
            records
                .push(&Event { user_id, ip, ..Event::click(Id::Text(&id), "busy", START_MS + 30_000) })
                .unwrap();
        }
        Command::Events(records)
    };
    engine.advance(1, vec![Command::Rules(0, Rules::ALL), clicks("a", 0..5000)]).unwrap();
    // The last click's user is known only from a click that was appended.
    for (epoch, name, user, is_loaded, invalid) in [(2, "a", 5000, false, 0), (3, "b", 5000, true, 1)] {
        assert!(engine.seal([0; 3], Default::default).unwrap());
        engine.finish_sealing().unwrap();
        engine.advance(epoch, vec![clicks(name, user..user + 1)]).unwrap();
        assert_eq!(engine.health().unwrap().unsealed_bytes > 100_000, is_loaded);
        assert_eq!(rows(&engine).iter().map(|row| row.metrics.invalid_clicks).sum::<i64>(), invalid);
    }
}

#[test]
fn a_click_is_replaced_in_the_step_in_which_its_cell_becomes_large() {
    let clicks = |count: u32, price_micros| {
        let mut records = Records::default();
        for id in (0..count).map(|number| number.to_string()) {
            let click = Event::click(Id::Text(&id), "busy", START_MS + 30_000);
            records.push(&Event { user_id: &id, price_micros: Some(price_micros), ..click }).unwrap();
        }
        Command::Events(records)
    };
    for count in (10..60).step_by(5) {
        let folder = tempfile::tempdir().unwrap();
        let mut engine = with_disk(&folder, 100 << 10, 1);
        engine.advance(1, vec![Command::Rules(0, Rules::ALL), clicks(count, 3)]).unwrap();
        // Of two copies with one time, the one with the lower price wins.
        for (epoch, price_micros) in [(2, 2), (3, 1)] {
            engine.advance(epoch, vec![clicks(count, price_micros)]).unwrap();
        }
        assert_eq!(Vec::from_iter(rows(&engine).iter().map(|row| row.metrics.clicks)), [i64::from(count)]);
    }
}
