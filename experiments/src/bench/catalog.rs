//! `bench catalog`: measures what a catalog of a million ads and three declared dimensions cost ingest, and how long
//! changes of the catalog take to pass through a month of history. Costs are checked against the generator's counts.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use super::http::Connection;
use super::load::send;
use super::options::{Bench, BenchError, number, same};
use super::server::Server;
use crate::workload::Workload;

const DIMENSIONS: [&str; 6] =
    ["--dimension", "placement", "--dimension", "creative", "--dimension", "layout"];
const ALL: &str = "from=2000-01-01&step=all";
/// The ads that are repriced one by one, by their rank in popularity.
const RANKS: [u32; 4] = [100_000, 10_000, 1000, 100];

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (clicks, span) =
        (bench.clicks.unwrap_or(100_000_000), Some(std::time::Duration::from_secs(30 * 86_400)));
    let workload = Workload { clicks, span, ..Workload::default() };

    let start = |more: &[&str]| {
        let data = tempfile::tempdir_in(scratch)?;
        let flags = [&["--memory", &bench.memory, "--clock", "event"], more].concat();
        Ok::<_, BenchError>((Server::start(bench, clicktally, data.path(), &flags)?, data))
    };
    let rate = |has_dimensions: bool, rows: u64, server: &Server| {
        let write = if has_dimensions { Workload::write_rows_with_dimensions } else { Workload::write_rows };
        let tenths = send(|rows, out| write(&workload, rows, out), rows, server.address)?;
        Ok::<_, io::Error>(rows as f64 / tenths[9].as_secs_f64())
    };
    writeln!(
        out,
        "{clicks} rows over 30 days, {} workers, --memory {}.\n\n| | |\n|---|---|",
        bench.workers, bench.memory
    )?;

    let (mut turns, mut repricing_all) = (Vec::new(), 0.0);
    for _ in 0..bench.runs {
        let plain = rate(false, clicks / 20, &start(&[])?.0)?;
        let (server, _data) = start(&DIMENSIONS)?;
        change(&server, "PUT", 1..=workload.ads, |_| 1)?;
        turns.push((rate(true, clicks / 20, &server)?, plain));
        if turns.len() == usize::from(bench.runs) {
            repricing_all = change(&server, "PUT", 1..=workload.ads, |_| 4)?;
            let total = &server.get(&format!("/v1/counts?{ALL}&metrics=clicks,cost"))?["total"];
            same("the cost", total["cost"].as_str(), Some(&(number(&total["clicks"]) * 4).to_string()))?;
        }
    }
    turns.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (joined, plain) = turns[turns.len() / 2];
    writeln!(
        out,
        "| ingest of a twentieth: plain; with the catalog and three dimensions | {plain:.0}; {joined:.0} clicks/s ({:.0}%) |",
        joined / plain * 100.0
    )?;
    writeln!(out, "| giving every ad a new price, among that twentieth | {repricing_all:.1} s |")?;

    let (server, _data) = start(&DIMENSIONS)?;
    writeln!(
        out,
        "| loading {} ads into an empty server | {:.1} s |",
        workload.ads,
        change(&server, "PUT", 1..=workload.ads, |_| 1)?
    )?;
    writeln!(out, "| ingest of all rows | {:.0} clicks/s |", rate(true, clicks, &server)?)?;
    writeln!(out, "| then archiving and compressing, until idle | {:.0} s |", server.settle())?;
    let mut counts = vec![0; workload.ads as usize + 1];
    workload.originals().for_each(|(_, ad, ..)| counts[ad as usize] += 1);
    let check = |price: &dyn Fn(u32) -> u64| {
        let cost: u64 = (0..).zip(&counts).map(|(ad, clicks)| clicks * price(ad)).sum();
        same(
            "the cost",
            server.get(&format!("/v1/counts?{ALL}&metrics=cost"))?["total"]["cost"].as_str(),
            Some(&cost.to_string()),
        )
    };
    for ad in RANKS {
        let seconds = change(&server, "PATCH", ad..=ad, |_| 2)?;
        writeln!(
            out,
            "| repricing the month of an ad with {} clicks | {seconds:.2} s |",
            counts[ad as usize]
        )?;
    }
    let repriced = |ad| 1 + u64::from(RANKS.contains(&ad));
    check(&repriced)?;
    // The daily file of a live catalog: the same ads, of which a thousand ordinary ones have a new price.
    let daily = |ad| if ad % 1000 == 500 { 3 } else { repriced(ad) };
    writeln!(
        out,
        "| loading all ads again, of which 1,000 have a new price | {:.1} s |",
        change(&server, "PUT", 1..=workload.ads, daily)?
    )?;
    check(&daily)?;
    let (timer, top) = (Instant::now(), server.get("/v1/top?from=2000-01-01&by=creative&n=1")?);
    let (creative, seconds) =
        (top["rows"][0]["creative"].as_str().unwrap_or(""), timer.elapsed().as_secs_f64());
    let filtered = server.get(&format!("/v1/counts?{ALL}&creative={creative}"))?;
    same(
        "the top creative's clicks",
        number(&top["rows"][0]["clicks"]),
        number(&filtered["total"]["clicks"]),
    )?;
    writeln!(out, "| the month's top creative, of up to three million | {seconds:.1} s |")?;

    Ok(writeln!(
        out,
        "| peak memory | {:.0} MiB |",
        server.peak_bytes().map_or(f64::NAN, |bytes| bytes as f64 / 1048576.0)
    )?)
}

/// Sends the catalog's rows for `ads`, each at its `price` for a click, and returns the seconds until that is visible.
fn change(
    server: &Server,
    method: &str,
    ads: std::ops::RangeInclusive<u32>,
    price: impl Fn(u32) -> u64,
) -> io::Result<f64> {
    let rows = ads.map(|ad| format!("ad_{ad},c{},v{},{},cpc\n", ad / 10, ad / 1000, price(ad)));
    let body = format!("ad_id,campaign_id,advertiser_id,price,pricing\n{}", String::from_iter(rows));
    let start = Instant::now();
    Connection::open(server.address)?.request(method, "/v1/catalog", body.as_bytes())?;
    Ok(start.elapsed().as_secs_f64())
}
