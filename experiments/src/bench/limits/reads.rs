//! Measures how long a live click waits for its acknowledgement beside the heaviest reads of a day of six million clicks.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::clicks::{Row, START_MS, expect_total, post, skewed_ad};
use crate::bench::http::{Connection, bare_server};
use crate::bench::options::Bench;
use crate::bench::server::{Server, joined};

const CLICKS: u64 = 6_000_000;
const USERS: u64 = 1_000_000;
const DAY: &str = "from=2026-01-01&to=2026-01-02";
const INTERVAL: Duration = Duration::from_millis(10);

pub(super) fn run(bench: &Bench, clicktally: &Path, folder: &Path) -> Row {
    let config = folder.join("config.toml");
    std::fs::write(&config, format!("memory = \"{}\"\n[limits]\nscanned_clicks = {CLICKS}", bench.memory))?;
    let server =
        Server::start(bench, clicktally, &folder.join("data"), &["--config", &config.to_string_lossy()])?;
    post(&server, 0..CLICKS, |it| (skewed_ad(it, 100_000), (it * 86_400_000 / CLICKS) as i64, it % USERS))?;
    let conversion = |it: u64| format!("conversion,v{it},{},user{}\n", START_MS + it * 86_000, it * 997);
    let conversions = format!("type,event_id,ts,user_id\n{}", String::from_iter((0..1000).map(conversion)));
    Connection::open(server.address)?.call("/v1/events", conversions.as_bytes())?;
    expect_total(&server, "unique_users", USERS)?;

    let reads = [
        "counts?step=all&metrics=unique_users",
        "attribution?by=ad_id",
        "top?by=ad_id,country&metric=clicks",
    ];
    let (is_done, seconds) = (AtomicBool::new(false), bench.seconds.min(30));
    let (waits, answered) = std::thread::scope(|scope| {
        let readers = reads.map(|read| {
            let (server, is_done) = (&server, &is_done);
            let answers = std::iter::repeat_with(move || server.get(&format!("/v1/{read}&{DAY}")).map(|_| 1));
            scope.spawn(move || {
                answers.take_while(|_| !is_done.load(Ordering::Relaxed)).sum::<std::io::Result<u64>>()
            })
        });
        let waits = live_clicks(Connection::open(server.address), seconds);
        is_done.store(true, Ordering::Relaxed);
        (waits, readers.into_iter().map(joined).collect::<Result<Vec<_>, _>>())
    });
    let ([p99, most], answered) = (waits?, answered?);
    let [bare, _] = live_clicks(Connection::open(bare_server(&folder.join("bare"), 1)?), 5)?;
    let name =
        format!("a live click, beside unique_users, attribution and a top list, answered {answered:?} times");
    Ok((name, format!("p99 {p99:.0} ms, most {most:.0} ms; only writing and syncing: p99 {bare:.1} ms")))
}

/// Posts one click at each interval, and returns the 99th percentile and the maximum of the waits in milliseconds. A wait
/// counts from when its click was due.
fn live_clicks(connection: std::io::Result<Connection>, seconds: u64) -> std::io::Result<[f64; 2]> {
    let (mut connection, start, mut waits) = (connection?, Instant::now(), Vec::new());
    for number in 0..seconds as u32 * 100 {
        let (due, now) = (start + INTERVAL * number, jiff::Timestamp::now().as_second());
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        connection.call("/v1/clicks", format!("click_id,ad_id,ts\nlive{number},a,{now}").as_bytes())?;
        waits.push(due.elapsed().as_secs_f64() * 1000.0);
    }
    waits.sort_by(f64::total_cmp);
    Ok([waits[waits.len() * 99 / 100], waits[waits.len() - 1]])
}
