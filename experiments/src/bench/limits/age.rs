//! Measures what could grow with a data folder's age: its open files, and the cost of a checkpoint.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use clicktally_dataflow::{Action, Correction, Event, Id, Key, Kind, Records};
use clicktally_engine::Batch;
use clicktally_engine::service::{CorrectionRequest, Service, Settings};

use super::clicks::{Row, START_MS, expect_total, post};
use crate::bench::options::{Bench, BenchError};
use crate::bench::server::Server;

const DAYS: u64 = 3653;

/// Posts three rounds of clicks to each day of ten years, with so little memory that each round is sealed.
pub(super) fn years(bench: &Bench, clicktally: &Path, folder: &Path) -> Row {
    let limited = folder.join("limited");
    let program = clicktally.display().to_string().replace('\'', r"'\''");
    std::fs::write(&limited, format!("#!/bin/sh\nulimit -n 1024 && exec '{program}' \"$@\"\n"))?;
    std::fs::set_permissions(&limited, std::fs::Permissions::from_mode(0o700))?;
    let start = || Server::start(bench, &limited, &folder.join("data"), &["--memory", "1MiB"]);
    let (server, began) = (start()?, Instant::now());
    for round in 0..3 {
        post(&server, round * DAYS..(round + 1) * DAYS, |it| (round, (it % DAYS) as i64 * -86_400_000, it))?;
    }
    expect_total(&server, "clicks", 3 * DAYS)?;
    drop(server);
    let server = start()?;
    expect_total(&server, "unique_users", 3 * DAYS)?;
    let (files, seconds) = (server.metric("state_layers")?, began.elapsed().as_secs_f64());
    let result = format!("{files} SSTables; ingest, a restart and a scan of all in {seconds:.0} s");
    Ok(("ten years of days under a limit of 1,024 open files".into(), result))
}

/// Times a checkpoint of one new click, after 100 corrections and after 100,000.
pub(super) fn checkpoint(folder: &Path) -> Row {
    let service = Service::open(&folder.join("data"), Settings::default()).map_err(io::Error::other)?;
    let mut costs = Vec::new();
    for numbers in [0..100, 100..100_000] {
        for numbers in Vec::from_iter(numbers).chunks(1000) {
            let void = |number| {
                let key = Key::new(Kind::Click, Id::Text(&format!("c{number}"))).expect("the id is short");
                let correction = Correction { actions: vec![(key, Action::Void)], ..Correction::default() };
                service.correct(CorrectionRequest { correction, ..CorrectionRequest::default() })
            };
            let pending: Vec<_> = numbers.iter().map(void).collect();
            pending.into_iter().try_for_each(|it| it?.wait().map(drop)).map_err(io::Error::other)?;
        }
        let mut times = (0..41)
            .map(|round| timed_checkpoint(&service, (costs.len(), round)))
            .collect::<Result<Vec<_>, _>>()?;
        times.sort_by(f64::total_cmp);
        let files = folder.join("data/state").read_dir()?.flatten();
        let checkpoints = files.filter(|file| file.path().extension().is_some_and(|it| it == "checkpoint"));
        costs.push((
            times[times.len() / 2],
            checkpoints.filter_map(|it| Some(it.metadata().ok()?.len())).sum::<u64>(),
        ));
    }
    let [(few_ms, few_bytes), (many_ms, many_bytes)] = [costs[0], costs[1]];
    let result = format!(
        "{many_ms:.1} ms and {many_bytes} bytes, against {few_ms:.1} ms and {few_bytes} bytes after 100"
    );
    Ok(("a checkpoint after 100,000 corrections".into(), result))
}

fn timed_checkpoint(service: &Service, id: (usize, u32)) -> Result<f64, BenchError> {
    let mut records = Records::default();
    records
        .push(&Event::click(Id::Text(&format!("{id:?}")), "a", START_MS as i64))
        .map_err(io::Error::other)?;
    let batch = Batch { source: "bench".into(), events: vec![records], ..Batch::default() };
    service.ingest(batch, None).and_then(|pending| pending.wait()).map_err(io::Error::other)?;
    let start = Instant::now();
    service.checkpoint().map_err(io::Error::other)?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}
