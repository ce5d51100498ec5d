//! `bench cluster`: compares the ingest rate of two processes with one worker each against one process with two.

use std::io::{self, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::http::Connection;
use super::options::{Bench, BenchError};
use super::server::{Server, joined};
use crate::workload::Workload;

const CONNECTIONS: usize = 8;
const BATCH_ROWS: u64 = 5000;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (rows, data) = (bench.rows() as f64, scratch.join("data"));
    let start = |processes: u16| {
        let _ = std::fs::remove_dir_all(&data);
        let bench = Bench { workers: 2 / processes, ..bench.clone() };
        start(
            &bench,
            clicktally,
            &data,
            processes,
            &["--memory", &bench.memory, "--archive-interval", "5s"],
            &[],
        )
    };

    let (standard, mut seconds) =
        (Load::new(Workload { clicks: bench.rows(), ..Workload::default() })?, [vec![], vec![]]);
    for _ in 0..bench.runs {
        for (processes, seconds) in (1..).zip(&mut seconds) {
            seconds.push(standard.send(&start(processes)?)?);
        }
    }
    let [one, two] = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        rows / seconds[seconds.len() / 2]
    });
    writeln!(
        out,
        "{rows} rows, posted to every process by turns. The totals equal what was sent.\n\n| | |\n|---|---|"
    )?;
    writeln!(out, "| one process of two workers | {one:.0} clicks/s |")?;
    writeln!(out, "| two processes of one worker | {two:.0} clicks/s ({:.0}%) |", two / one * 100.0)?;

    let servers = start(2)?;
    standard.send(&servers)?;
    let (leader, epoch) = (&servers[0], servers[0].metric("epoch")?);
    while leader.metric("archived_epoch")? < epoch {
        std::thread::sleep(Duration::from_millis(200));
    }
    let sent = [leader.metric("cluster_sent_bytes_total")?, servers[1].metric("cluster_sent_bytes_total")?];
    writeln!(
        out,
        "| bytes a click between workers: from process 0, to it | {:.0}, {:.0} |",
        sent[0] / rows,
        sent[1] / rows
    )?;
    writeln!(
        out,
        "| the log, writing and syncing, is busy at | {:.0} clicks/s |",
        rows / leader.metric("log_write_seconds_sum")?
    )?;
    for thread in ["sequencer", "state-machine", "timely:send", "archiver"] {
        writeln!(
            out,
            "| process 0's {thread} thread fills a core at | {:.0} clicks/s |",
            rows / leader.busy_seconds(thread)
        )?;
    }
    drop((servers, standard));

    let servers = start(2)?;
    Load::new(Workload { clicks: bench.rows(), hot: 0.3, ..Workload::default() })?.send(&servers)?;
    let [first, second] = [0, 1].map(|process| servers[process].busy_seconds("timely:work"));
    Ok(writeln!(out, "| each worker's time with one ad at 30% | {first:.2} s, {second:.2} s |")?)
}

/// Starts a cluster whose data folders are `data/0`, `data/1` and so on, and waits until it is ready.
pub(super) fn start(
    bench: &Bench,
    clicktally: &Path,
    data: &Path,
    processes: u16,
    flags: &[&str],
    variables: &[(String, String)],
) -> Result<Vec<Server>, BenchError> {
    let addresses = (0..processes).map(|_| Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string()));
    let peers = addresses.collect::<io::Result<Vec<_>>>()?.join(",");
    let start = |process: u16| {
        let index = process.to_string();
        let flags = [&["--peers", &peers, "--process", &index], flags].concat();
        Server::start_with(bench, clicktally, &data.join(&index), &flags, variables.to_vec())
    };
    std::thread::scope(|scope| {
        let starting: Vec<_> = (0..processes).map(|process| scope.spawn(move || start(process))).collect();
        starting.into_iter().map(joined).collect()
    })
}

/// Request bodies that are ready to post, and the number of distinct clicks in them.
struct Load(Vec<Vec<u8>>, u64);

impl Load {
    fn new(workload: Workload) -> io::Result<Self> {
        let body = |first: u64| {
            let mut body = Vec::new();
            workload.write_rows(first..workload.clicks.min(first + BATCH_ROWS), &mut body).map(|()| body)
        };
        let bodies =
            (0..workload.clicks).step_by(BATCH_ROWS as usize).map(body).collect::<io::Result<_>>()?;
        Ok(Self(bodies, workload.originals().count() as u64))
    }

    /// Posts the bodies, spread over the servers, checks the total, and returns the seconds that posting took.
    fn send(&self, servers: &[Server]) -> Result<f64, BenchError> {
        let (start, next) = (Instant::now(), AtomicUsize::new(0));
        let client = |index: usize| {
            let mut connection = Connection::open(servers[index % servers.len()].address)?;
            std::iter::from_fn(|| self.0.get(next.fetch_add(1, Ordering::Relaxed)))
                .try_for_each(|body| connection.call("/v1/clicks", body))
        };
        std::thread::scope(|scope| {
            let clients: Vec<_> = (0..CONNECTIONS).map(|index| scope.spawn(move || client(index))).collect();
            clients.into_iter().try_for_each(joined)
        })?;
        let seconds = start.elapsed().as_secs_f64();
        match servers[servers.len() - 1].get("/v1/counts?from=2000-01-01&step=all")?["total"]["clicks"].take()
        {
            total if total == self.1 => Ok(seconds),
            total => Err(BenchError::Differ(format!("the total is {total}, not {}", self.1))),
        }
    }
}
