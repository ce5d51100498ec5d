//! `bench model`: trains the model on generated farms, and measures what it catches and how fast it scores.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::farms::{self, HEADER, KINDS};
use super::http::Connection;
use super::options::{Bench, BenchError, number, same};
use super::process::measure;
use super::server::Server;

const THRESHOLD: f64 = 0.9;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let rows = farms::generate(bench.clicks.unwrap_or(2_000_000));
    std::fs::write(scratch.join("clicks.csv"), [HEADER, &rows.concat()].concat())?;
    let run = |args: &str| {
        let mut command = Command::new(clicktally);
        command.args(args.split(' ')).current_dir(scratch).stdout(File::create(scratch.join("out"))?);
        Ok::<_, BenchError>((
            measure(args, &mut command)?.seconds,
            std::fs::read_to_string(scratch.join("out"))?,
        ))
    };
    let (training_seconds, report) = run("model train clicks.csv --label is_fraud --out model.json")?;
    let (rules_seconds, by_rules) =
        run("aggregate clicks.csv --fraud --by none --step all --metrics invalid_clicks")?;
    let (scoring_seconds, scores) = run("model score model.json clicks.csv")?;
    let is_flagged = |line: &str| {
        Ok(serde_json::from_str::<serde_json::Value>(line)?["fraud_score"].as_f64() >= Some(THRESHOLD))
    };
    let flags = scores.lines().map(is_flagged).collect::<std::io::Result<Vec<_>>>()?;
    same("the number of scores", flags.len(), rows.len())?;

    let by_rules = by_rules.lines().last().unwrap_or_default();
    writeln!(
        out,
        "{} clicks over {} hours, with synthetic labels. The rules find {by_rules} invalid.",
        rows.len(),
        farms::HOURS
    )?;
    writeln!(out, "Training took {training_seconds:.0} s.\n\n```text\n{report}```\n")?;
    writeln!(out, "| in the last fifth | clicks | flagged |\n|---|--:|--:|")?;
    for kind in ["person"].iter().chain(&KINDS) {
        let held_out = rows.iter().zip(&flags).skip(rows.len() * 4 / 5).filter(|(row, _)| row.contains(kind));
        let (all, flagged) =
            held_out.fold((0, 0), |(all, flagged), (_, flag)| (all + 1, flagged + u32::from(*flag)));
        writeln!(out, "| {kind} | {all} | {:.2}% |", 100.0 * f64::from(flagged) / f64::from(all))?;
    }

    writeln!(out, "\n| work | clicks/s |\n|---|--:|")?;
    let mut rate =
        |name: &str, seconds: f64| writeln!(out, "| {name} | {:.0} |", rows.len() as f64 / seconds);
    rate("`aggregate --fraud`", rules_seconds)?;
    rate("`model score`", scoring_seconds)?;
    let (model, flagged) =
        (scratch.join("model.json").display().to_string(), flags.iter().filter(|it| **it).count());
    for (name, more) in [
        ("a server without a model", &[][..]),
        ("in shadow", &["--model", &model, "--model-shadow"]),
        ("logging scores from 0.5", &["--model", &model, "--model-floor", "0.5"]),
        ("logging every score", &["--model", &model]),
    ] {
        let flags = [&["--fraud", "--clock", "event", "--memory", &bench.memory], more].concat();
        let server = Server::start(bench, clicktally, &scratch.join(name), &flags)?;
        rate(name, ingest_and_score(&server, &rows, flagged)?)?;
    }
    Ok(())
}

/// Posts the rows in order, and returns the seconds until all are scored.
fn ingest_and_score(server: &Server, rows: &[String], flagged: usize) -> Result<f64, BenchError> {
    let (start, mut connection) = (Instant::now(), Connection::open(server.address)?);
    for batch in rows.chunks(20_000) {
        connection.call("/v1/clicks", [HEADER, &batch.concat()].concat().as_bytes())?;
    }
    // Later clicks move the clock, which settles all the others.
    let later = String::from_iter((0..20).map(|id| format!("later{id},a,2026-01-01T12:30:00Z\n")));
    connection.call("/v1/clicks", format!("click_id,ad_id,ts\n{later}").as_bytes())?;
    loop {
        let model = server.get("/v1/model")?["model"].take();
        if model.is_null() {
            return Ok(start.elapsed().as_secs_f64());
        }
        same("the model's problem", model["problem"].as_str(), None)?;
        if number(&model["scored"]) >= rows.len() as u64 {
            same("the number that the server flagged", number(&model["flagged"]), flagged as u64)?;
            return Ok(start.elapsed().as_secs_f64());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
