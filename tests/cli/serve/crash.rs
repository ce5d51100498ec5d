//! Clients post and retry while the server is killed at random, and restarted on other workers.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use clicktally_batch::Truth;
use clicktally_connectors::{
    Epochs, Format, QuestionWords, ReadError, ReadingFlags, Sheet, Source, question_cells, question_columns,
    read_diff, read_events,
};
use clicktally_dataflow::{Rules, Schedule};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::{Server, call};
use crate::harness::Scratch;

const BY: &str = "ad_id,country,reason";
const METRICS: &str = "clicks,invalid_clicks,impressions,conversions,cost";

#[test]
fn nothing_acknowledged_is_lost_and_nothing_counts_twice() {
    crash(1, "", "");
    crash(2, "--prices --agents --others 0.2 --farms 0.2 --bots 0.02 --doubles 0.05", "--fraud");
}

fn crash(seed: u64, workload: &str, flags: &str) {
    println!("seed {seed}");
    let scratch = Scratch::new();
    let knobs = "--clicks 12000 --ads 30 --span 15m --copies 0.1 --conflicts 0.1 --late 0.2 --corrections 200 --diff-out fix";
    let (clicks, fixes) =
        (scratch.run(&format!("generate --seed {seed} {knobs} {workload}")).stdout, scratch.read("fix"));
    let bodies = |text: &str, rows| {
        text.lines().collect::<Vec<_>>().chunks(rows).map(|lines| lines.join("\n")).collect::<Vec<_>>()
    };
    let (batches, corrections) = (bodies(&clicks, 40), bodies(&fixes, 10));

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
        // Each life gets some more batches, and is ended while they are under way.
        while allowed.load(Ordering::SeqCst) < batches.len() {
            let before = allowed.fetch_add(40, Ordering::SeqCst);
            let due = (before + random.random_range(0..25)).min(batches.len());
            while acknowledged.lock().unwrap().len() < due {
                std::thread::sleep(Duration::from_micros(200));
            }
            std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
            server.child.kill().and_then(|()| server.child.wait()).unwrap();
            // Another test's server could be given the port.
            address.write().unwrap().clear();
            kills += 1;
            server = Server::start(&scratch, &format!("--workers {} {flags}", 1 + kills % 4));
            // No client knows the new address yet, so what is here was recovered.
            let (epoch, rows) =
                (latest_epoch.load(Ordering::SeqCst), acknowledged.lock().unwrap().len() as u64 * 40);
            assert!(server.get("/v1/status")["epoch"].as_u64() >= Some(epoch) && server.totals()[0] >= rows);
            *address.write().unwrap() = server.address.clone();
        }
    });
    assert!(kills >= 7);
    let (expected, distinct) = from_scratch(
        &clicks,
        &corrections,
        if flags.contains("--fraud") { Rules::ALL } else { Rules::default() },
    );
    let served = server.call(
        "GET",
        &format!("/v1/counts?from=2000-01-01&step=1m&by={BY}&metrics={METRICS}&format=csv"),
        &[],
        b"",
    );
    assert_eq!(served.is(200).text, expected);
    assert_eq!(server.totals()[1], distinct);
}

/// The CSV that `batch` gives, and its count of distinct events.
fn from_scratch(clicks: &str, corrections: &[String], rules: Rules) -> (String, u64) {
    let mut schedule = Schedule::default();
    schedule.set(0, rules);
    let reading = ReadingFlags::default().parse().unwrap();
    let source = |text: &str| Source::memory("test", text.to_owned().into(), u64::MAX);
    let mut batches = Vec::new();
    let read = read_events::<ReadError>(&source(clicks), &reading, Epochs::ONE, 0, |parsed| {
        batches.extend(parsed.events);
        Ok(())
    });
    read.unwrap();
    let corrections: Vec<_> = corrections
        .iter()
        .flat_map(|text| read_diff(&source(text), &reading).unwrap().corrections.into_values())
        .collect();
    let truth = Truth::new(
        batches.iter().flat_map(|(_, records)| records.iter()).map(|record| record.event()),
        &corrections,
        &schedule,
    );
    let [by, step, metrics] = [BY, "1m", METRICS].map(|word| Some(word.to_owned()));
    let question = QuestionWords { by, step, metrics, ..QuestionWords::default() }.parse().unwrap();
    let mut csv = Vec::new();
    let mut sheet = Sheet::new(&mut csv, Format::Csv, question_columns(&question).collect()).unwrap();
    for row in truth.rows(&question.at(0)).iter().filter(|row| !row.metrics.is_zero(&question.metrics)) {
        sheet.row(question_cells(&question, row)).unwrap();
    }
    sheet.finish().unwrap();
    (String::from_utf8(csv).unwrap(), truth.distinct() as u64)
}
