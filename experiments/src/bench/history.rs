//! `bench history`: measures ingest, restart, reads, a correction and audits on a server whose month of history does
//! not fit in memory. The answers are checked against the generator's own counts.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::http::{Connection, bare_server};
use super::load::{CONNECTIONS, send};
use super::options::{Bench, BenchError, number, same};
use super::server::{Server, joined};
use crate::workload::Workload;

const DAYS: i64 = 30;
const DAY_MS: i64 = 86_400_000;
const MONTH: &str = "from=2026-01-01&to=2026-01-31";
const VOIDS: usize = 1000;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let clicks = bench.clicks.unwrap_or(100_000_000);
    let span = Some(Duration::from_millis((DAYS * DAY_MS) as u64));
    let workload = Workload { clicks, span, ..Workload::default() };
    let (data, flags) = (scratch.join("data"), ["--memory", &bench.memory, "--clock", "event"]);
    let write = |rows, out: &mut Vec<u8>| workload.write_rows(rows, out);
    let bare = bare_server(&scratch.join("bare"), CONNECTIONS)?;
    let bare_rate = (clicks / 50) as f64 / send(write, clicks / 50, bare)?[9].as_secs_f64();

    let server = Server::start(bench, clicktally, &data, &flags)?;
    let tenths = send(write, clicks, server.address)?;
    let rate = |time: Duration| (clicks / 10) as f64 / time.as_secs_f64();
    let (first, last, status) = (rate(tenths[0]), rate(tenths[9] - tenths[8]), server.get("/v1/status")?);
    let unarchived = number(&status["epoch"]) - number(&status["storage"]["archived_epoch"]);
    let (slowest, ingest_peak) = (server.metric("slowest_epoch_seconds")?, server.peak_bytes());

    let over = |half: &str| {
        Ok::<_, io::Error>(
            server.metric(&format!("{half}_seconds_count"))?
                - server.metric(&format!("{half}_seconds_bucket{{le=\"0.5\"}}"))?,
        )
    };
    let over = [over("log_write")?, over("dataflow_step")?];

    drop(server);
    let start = Instant::now();
    let server = Server::start(bench, clicktally, &data, &flags)?;
    let restart = start.elapsed();

    let (settling, truth) = (server.settle(), Truth::of(&workload));
    writeln!(out, "{clicks} rows over {DAYS} days, {} workers, --memory {}.", bench.workers, bench.memory)?;
    writeln!(out, "Each answer is checked against the generator's own count.\n\n| | |\n|---|---|")?;
    let lines = [
        format!(
            "| ingest: first tenth, last tenth, all | {first:.0}, {last:.0} ({:.0}%), {:.0} clicks/s |",
            last / first * 100.0,
            rate(tenths[9] / 10)
        ),
        format!(
            "| only writing and syncing, for a fiftieth | {bare_rate:.0} clicks/s ({:.1}×) |",
            bare_rate / rate(tenths[9] / 10)
        ),
        format!("| the slowest epoch | {:.0} ms |", slowest * 1000.0),
        format!("| epochs over 500 ms: in the log's sync, in the dataflow | {}, {} |", over[0], over[1]),
        format!("| not yet archived at the end | {unarchived} of {} epochs |", status["epoch"]),
        format!("| restart after SIGKILL, to ready | {:.1} s |", restart.as_secs_f64()),
        format!("| then archiving and compressing, until idle | {settling:.0} s |"),
    ];
    writeln!(out, "{}", lines.join("\n"))?;
    ask(&server, &truth, out)?;

    let archive_bytes = size_bytes(&data.join("archive"))?;
    audit(&server, &workload, &truth, out)?;
    // The clicks beside the audit have ended the month's last day, which is now compressed too.
    server.settle();
    let status = server.get("/v1/status")?;
    let storage = &status["storage"];
    let peak = server.peak_bytes().max(ingest_peak);
    let each = |bytes: u64| bytes as f64 / truth.distinct as f64;
    let lines = [
        format!("| peak memory | {:.0} MiB |", peak.map_or(f64::NAN, |bytes| bytes as f64 / 1048576.0)),
        format!(
            "| bytes a click: filters in memory, sealed state, archive | {:.1}, {:.1}, {:.0} |",
            number(&storage["loaded_filter_bytes"]) as f64 / number(&status["counted"]) as f64,
            number(&storage["state_bytes"]) as f64 / number(&status["counted"]) as f64,
            each(archive_bytes)
        ),
    ];
    Ok(writeln!(out, "{}", lines.join("\n"))?)
}

/// Times the reads and a correction, and checks them.
fn ask(server: &Server, truth: &Truth, out: &mut dyn Write) -> Result<(), BenchError> {
    let total = || {
        Ok::<_, BenchError>(number(&server.get("/v1/counts?from=2000-01-01&step=all")?["total"]["clicks"]))
    };
    same("the total", total()?, truth.distinct)?;
    let clicks = |answer: &Value| -> Vec<u64> {
        answer["rows"].as_array().into_iter().flatten().map(|row| number(&row["clicks"])).collect()
    };
    for (name, words) in [
        ("by the day", ""),
        ("by the hour", "&step=1h"),
        ("by the day in Kolkata", "&step=1d&tz=Asia/Kolkata"),
    ] {
        let mut times = Vec::new();
        for (ad, days) in &truth.charts {
            let range = "from=2026-01-01T00:00:00Z&to=2026-01-31T00:00:00Z";
            let range = if words.contains("tz") { range } else { MONTH };
            let (answer, time) =
                timed(|| server.get(&format!("/v1/counts?{range}&fill=zero&ad_id=ad_{ad}{words}")))?;
            same("a chart's total", number(&answer["total"]["clicks"]), days.iter().sum())?;
            if words.is_empty() {
                same("a chart", &clicks(&answer), days)?;
            }
            times.push(time);
        }
        times.sort_by(f64::total_cmp);
        let (median, max) = (times[times.len() / 2], times[times.len() - 1]);
        writeln!(out, "| one ad's 30 days {name}: median, slowest | {median:.1}, {max:.1} ms |")?;
    }
    let (top, time) =
        timed(|| server.get("/v1/top?n=100&country=US&from=2026-01-15T00:07:00Z&to=2026-01-16T00:07:00Z"))?;
    same("the top list", &clicks(&top), &truth.top)?;
    writeln!(out, "| one country's top 100 over a day, from 00:07 | {time:.0} ms |")?;
    let ((), time) =
        timed(|| Connection::open(server.address)?.call("/v1/corrections", truth.voids.as_bytes()))?;
    same("the total after the correction", total()?, truth.left())?;
    writeln!(out, "| voiding {VOIDS} clicks from all over the month, by id | {time:.0} ms |")?;
    Ok(())
}

/// Times `explain` on one hour of several ads, and then a reconciliation of the whole month while 5,000 clicks a second
/// arrive for the days after it.
fn audit(server: &Server, workload: &Workload, truth: &Truth, out: &mut dyn Write) -> Result<(), BenchError> {
    let mut times = Vec::new();
    for ad in truth.charts.keys() {
        let words = format!("ad_id=ad_{ad}&from=2026-01-15T10:00:00Z&to=2026-01-15T11:00:00Z");
        let (answer, time) = timed(|| server.get(&format!("/v1/explain?{words}")))?;
        same(
            "what is explained",
            &answer["clicks"],
            &server.get(&format!("/v1/counts?{words}"))?["total"]["clicks"],
        )?;
        times.push(time);
    }
    times.sort_by(f64::total_cmp);
    writeln!(
        out,
        "| explaining one ad's hour: median, slowest | {:.0}, {:.0} ms |",
        times[times.len() / 2],
        times[times.len() - 1]
    )?;

    let live = Workload {
        seed: 2,
        clicks: u64::from(u32::MAX),
        span: None,
        start: workload.start + (DAYS + 1) * DAY_MS,
        ..workload.clone()
    };
    std::thread::scope(|scope| {
        let recount = scope.spawn(|| timed(|| server.post("/v1/reconcile?from=2025-12-31&to=2026-01-31")));
        let (mut connection, mut waits) = (Connection::open(server.address)?, Vec::new());
        for first in (0..).step_by(500).take_while(|&first| first == 0 || !recount.is_finished()) {
            let mut body = Vec::new();
            live.write_rows(first..first + 500, &mut body)?;
            let ((), time) = timed(|| connection.call("/v1/clicks", &body))?;
            std::thread::sleep(Duration::from_millis(100u64.saturating_sub(time as u64)));
            waits.push(time);
        }
        let (answer, time) = joined(recount)?;
        same(
            "the recount and its drift",
            [&answer["clicks"], &answer["drift_rows"]].map(number),
            [truth.left(), 0],
        )?;
        waits.sort_by(f64::total_cmp);
        writeln!(
            out,
            "| reconciling the month; p99 of ingest beside it | {:.0} s; {:.0} ms |",
            time / 1000.0,
            waits[waits.len() * 99 / 100]
        )?;
        Ok(())
    })
}

/// The expected answers, computed directly from the generator's clicks.
struct Truth {
    distinct: u64,
    /// The clicks per day of a sample of ads, from the most popular down.
    charts: BTreeMap<u32, Vec<u64>>,
    /// The 100 highest click counts of ads in the US, over the day that the top list is queried for.
    top: Vec<u64>,
    /// A CSV diff file that voids clicks from all over the month.
    voids: String,
}

impl Truth {
    /// Returns the number of clicks that remain after the voids.
    fn left(&self) -> u64 {
        self.distinct - self.voids.lines().count() as u64 + 1
    }

    fn of(workload: &Workload) -> Self {
        let charts = (0..20).map(|power| (1 << power, vec![0; DAYS as usize])).collect();
        let mut truth = Self { distinct: 0, charts, top: Vec::new(), voids: "click_id,diff\n".into() };
        let (mut totals, mut voided) = (HashMap::<u32, u64>::new(), 0);
        for (id, ad, country, ts_ms) in workload.originals() {
            let since_ms = ts_ms - workload.start;
            if let Some(days) = truth.charts.get_mut(&ad).filter(|_| since_ms >= 0) {
                days[(since_ms / DAY_MS) as usize] += 1;
            }
            if country == "US" && (14 * DAY_MS..15 * DAY_MS).contains(&(since_ms - 7 * 60_000)) {
                *totals.entry(ad).or_default() += 1;
            }
            if voided < VOIDS && truth.distinct.is_multiple_of((workload.clicks / 1050).max(1)) {
                (truth.voids, voided) = (truth.voids + &format!("{id},-1\n"), voided + 1);
            }
            truth.distinct += 1;
        }
        truth.top = totals.into_values().collect();
        truth.top.sort_unstable_by(|a, b| b.cmp(a));
        truth.top.truncate(100);
        truth
    }
}

/// Calls `run`, and returns its result and the milliseconds that it took.
fn timed<T>(run: impl FnOnce() -> io::Result<T>) -> io::Result<(T, f64)> {
    let start = Instant::now();
    Ok((run()?, start.elapsed().as_secs_f64() * 1000.0))
}

/// Returns the size of a file or a folder tree. A file that compaction deletes meanwhile counts as zero.
fn size_bytes(path: &Path) -> io::Result<u64> {
    if path.is_dir() {
        path.read_dir()?.map(|entry| size_bytes(&entry?.path())).sum()
    } else {
        Ok(path.metadata().map_or(0, |it| it.len()))
    }
}
