//! `bench serve`: loads a server over loopback, and measures its peak ingest rate and its latencies at a steady rate.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::http::{Connection, bare_server};
use super::load::Load;
use super::options::{Bench, BenchError};
use super::server::{Server, joined};
use crate::workload::Workload;

/// How many rows are generated. They are sent repeatedly, with new ids and times in each round.
const TEMPLATE_ROWS: u64 = 2_000_000;
pub(super) const FLOOD: Load = Load { connections: 16, per_second: None };
pub(super) const FLOOD_ROWS: u64 = 5000;
pub(super) const STEADY: Load = Load { connections: 16, per_second: Some(100) };
pub(super) const STEADY_ROWS: u64 = 500;
const QUERIES: Load = Load { connections: 32, per_second: Some(5000) };

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (clicks, time) = (Clicks::generate()?, Duration::from_secs(bench.seconds));
    let short = time.min(Duration::from_secs(5));
    let post = |rows| {
        let clicks = &clicks;
        move |connection: &mut Connection, _| connection.call("/v1/clicks", &clicks.take(rows, 0))
    };
    let bare = bare_server(&scratch.join("bare"), FLOOD.connections + STEADY.connections)?;
    let bare_steady = STEADY.run(bare, short * 2, post(STEADY_ROWS))?;

    let server = Server::start(bench, clicktally, &scratch.join("steady"), &["--memory", &bench.memory])?;
    clicks.sent.store(0, Ordering::Relaxed);
    let (mut connection, batches) = (Connection::open(server.address)?, bench.rows() / FLOOD_ROWS);
    for batch in 0..batches {
        connection
            .call("/v1/clicks", &clicks.take(FLOOD_ROWS, (3_600_000 * (batches - batch) / batches) as i64))?;
    }
    let query = |connection: &mut Connection, turn: u64| match turn % 2 {
        0 => connection.call(&format!("/v1/counts?last=1h&ad_id={}", clicks.ad(turn)), b""),
        _ => connection.call("/v1/top?n=100&last=1h", b""),
    };
    let (steady, queries) = std::thread::scope(|scope| {
        let queries = scope.spawn(|| QUERIES.run(server.address, time, query));
        (STEADY.run(server.address, time, post(STEADY_ROWS)), joined(queries))
    });
    let (steady, queries) = (steady?, queries?);
    check(&server, &clicks)?;
    // The server seals what it holds after ten seconds without input, which is not idle time yet.
    std::thread::sleep(Duration::from_secs(10));
    server.settle();
    let idle = server
        .idle_share(short * 2)
        .map_or("not measured on this system".into(), |share| format!("{:.2}% of a core", share * 100.0));

    drop(server);

    // The unthrottled loads come last, because a disk stalls syncs for a while after gigabytes have been written.
    let server = Server::start(bench, clicktally, &scratch.join("flood"), &["--memory", &bench.memory])?;
    clicks.sent.store(0, Ordering::Relaxed);
    let flood = FLOOD.run(server.address, time, post(FLOOD_ROWS))?;
    check(&server, &clicks)?;
    let bare_flood = FLOOD.run(bare, short, post(FLOOD_ROWS))?;

    let (rate, bare_rate) = (flood.per_second * FLOOD_ROWS as f64, bare_flood.per_second * FLOOD_ROWS as f64);
    writeln!(
        out,
        "{} workers, {} s for each load. The server's totals equal what was sent.\n",
        bench.workers, bench.seconds
    )?;
    writeln!(out, "| load | clicktally | only writing and syncing |\n|---|---|---|")?;
    writeln!(
        out,
        "| as fast as it goes | {rate:.0} clicks/s | {bare_rate:.0} clicks/s ({:.2}×) |",
        bare_rate / rate
    )?;
    writeln!(
        out,
        "| {:.0} clicks/s: click to visible | {steady} | {bare_steady} |",
        steady.per_second * STEADY_ROWS as f64
    )?;
    writeln!(out, "| beside that, {:.0} queries/s | {queries} | |\n| idle | {idle} | |", queries.per_second)?;
    Ok(())
}

/// The standard workload as a template, from which request bodies are cut and given fresh ids and times.
pub(super) struct Clicks {
    text: Vec<u8>,
    /// For each row: its offset in `text`, the offset of its timestamp, and its lateness in milliseconds. A final entry
    /// marks the end of the text.
    rows: Vec<(usize, usize, i64)>,
    pub(super) sent: AtomicU64,
}

impl Clicks {
    const ID: std::ops::Range<usize> = 13..49;
    const TS_DIGITS: usize = 13;

    pub(super) fn generate() -> io::Result<Self> {
        let workload = Workload { clicks: TEMPLATE_ROWS, span: Some(Duration::ZERO), ..Workload::default() };
        let (mut text, mut rows, mut start) = (Vec::new(), Vec::new(), 0);
        workload.write(&mut text)?;
        for line in String::from_utf8_lossy(&text).split_inclusive('\n') {
            let at = line.find("\"ts\":").map_or(0, |at| at + 5);
            rows.push((
                start,
                start + at,
                workload.start - line[at..at + Self::TS_DIGITS].parse::<i64>().map_err(io::Error::other)?,
            ));
            start += line.len();
        }
        rows.push((start, start, 0));
        Ok(Self { text, rows, sent: AtomicU64::new(0) })
    }

    /// Returns the next `count` rows, stamped `age_ms` before the wall clock. `count` must divide `TEMPLATE_ROWS`.
    pub(super) fn take(&self, count: u64, age_ms: i64) -> Vec<u8> {
        let first = self.sent.fetch_add(count, Ordering::Relaxed);
        let rows = &self.rows[(first % TEMPLATE_ROWS) as usize..][..=count as usize];
        let (base, now_ms) = (rows[0].0, jiff::Timestamp::now().as_millisecond() - age_ms);
        let (round, on_time) = (format!("{:04x}", first / TEMPLATE_ROWS), now_ms.to_string());
        let mut body = self.text[base..rows[count as usize].0].to_vec();
        for &(start, ts, late_ms) in &rows[..count as usize] {
            body[start - base + Self::ID.start..][..4].copy_from_slice(round.as_bytes());
            let late = (late_ms > 0).then(|| (now_ms - late_ms).to_string());
            body[ts - base..][..Self::TS_DIGITS]
                .copy_from_slice(late.as_ref().unwrap_or(&on_time).as_bytes());
        }
        body
    }

    /// Returns the ad of the row that `turn` picks, so that ads are queried as often as they are clicked.
    fn ad(&self, turn: u64) -> String {
        let (start, ts, _) = self.rows[(turn % TEMPLATE_ROWS) as usize];
        String::from_utf8_lossy(&self.text[start..ts]).split('"').nth(7).unwrap_or_default().to_owned()
    }

    /// Returns the number of distinct ids among the first `sent` rows.
    fn distinct(&self, sent: u64) -> u64 {
        let among = |rows: u64| {
            self.rows[..rows as usize]
                .iter()
                .map(|row| &self.text[row.0..][Self::ID])
                .collect::<HashSet<_>>()
                .len()
        };
        sent / TEMPLATE_ROWS * among(TEMPLATE_ROWS) as u64 + among(sent % TEMPLATE_ROWS) as u64
    }
}

/// Checks that the server has received every row that was sent, and has counted each distinct click once.
pub(super) fn check(server: &Server, clicks: &Clicks) -> Result<(), BenchError> {
    let got = (
        server.get("/v1/status")?["received"].as_u64(),
        server.get("/v1/counts?last=1d")?["total"]["clicks"].as_u64(),
    );
    let sent = clicks.sent.load(Ordering::Relaxed);
    let expected = (Some(sent), Some(clicks.distinct(sent)));
    if got == expected {
        Ok(())
    } else {
        Err(BenchError::Differ(format!("rows and clicks are {got:?}, not {expected:?}")))
    }
}
