//! `bench resize`: times a new standby and a change of a cluster's size, and compares both with a replay of the archive.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::cluster;
use super::load::send;
use super::options::{Bench, BenchError, number, same};
use super::process::measure;
use super::server::Server;
use super::shared_log::{endpoint, store_variables};
use crate::workload::Workload;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let clicks = bench.clicks.unwrap_or(100_000_000);
    let workload = Workload { clicks, span: Some(Duration::from_secs(30 * 86_400)), ..Workload::default() };
    let (variables, distinct) = (store_variables(&endpoint()?), workload.originals().count() as u64);
    let log = format!("s3://bench/{}", jiff::Timestamp::now().as_second());
    let common = ["--memory", &bench.memory, "--clock", "event", "--archive-interval", "10s"];
    let start = |name: &str, processes: u16, more: &[&str]| {
        let (began, flags) = (Instant::now(), [&common, more].concat());
        let bench = Bench { workers: (bench.workers / processes).max(1), ..bench.clone() };
        let servers = cluster::start(&bench, clicktally, &scratch.join(name), processes, &flags, &variables)?;
        let total = servers[0].get("/v1/counts?from=2000-01-01&step=all")?;
        Ok::<_, BenchError>((servers, began.elapsed().as_secs_f64(), number(&total["total"]["clicks"])))
    };
    let settle = |servers: &[Server]| servers.iter().map(Server::settle).sum::<f64>();

    let (servers, ..) = start("writer", 1, &["--archive", &format!("{log}/archive")])?;
    send(|rows, out| workload.write_rows(rows, out), clicks, servers[0].address)?;
    settle(&servers);
    drop(servers);
    let (writer, ..) = start("writer", 1, &["--log", &log])?;
    while writer[0].metric("shared_log_checkpoint_epoch")? == 0.0 {
        std::thread::sleep(Duration::from_millis(200));
    }
    settle(&writer);
    let state_bytes = number(&writer[0].get("/v1/status")?["storage"]["state_bytes"]);
    let (standby, standby_seconds, total) = start("standby", 1, &["--log", &log])?;
    same("the standby's total", total, distinct)?;
    drop((standby, writer));
    std::fs::remove_dir_all(scratch.join("standby"))?;

    // The first start leaves the shared log, so that no upload competes with the move that is timed.
    settle(&start("writer", 2, &["--log", "local"])?.0);
    let (servers, resize_seconds, total) = start("writer", 3, &[])?;
    same("the total after the change of size", total, distinct)?;
    let compaction_seconds = settle(&servers);
    drop(servers);
    std::fs::remove_dir_all(scratch.join("writer"))?;

    let mut rebuild = Command::new(clicktally);
    rebuild
        .args(["rebuild", "--archive", &format!("{log}/archive"), "--memory", &bench.memory])
        .envs(variables);
    rebuild.args(["--workers", &bench.workers.to_string(), "--data-dir"]).arg(scratch.join("replayed"));
    let replay_seconds = measure("the replay", &mut rebuild)?.seconds;

    writeln!(
        out,
        "{clicks} rows, with {:.1} GB of sealed state. Each total equals what was sent.\n",
        state_bytes as f64 / 1e9
    )?;
    writeln!(out, "| until the first answer | seconds | of a replay |\n|---|--:|--:|")?;
    for (name, seconds) in [
        ("a replay of the archive", replay_seconds),
        ("a new standby", standby_seconds),
        ("a cluster from 2 processes to 3", resize_seconds),
    ] {
        writeln!(out, "| {name} | {seconds:.1} | {:.0}% |", 100.0 * seconds / replay_seconds)?;
    }
    Ok(writeln!(out, "\nThe cluster then compacted in the background for {compaction_seconds:.0} s.")?)
}
