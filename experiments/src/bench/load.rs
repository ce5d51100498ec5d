//! Loads a server: with a workload as fast as the server takes it, or with any requests at a given rate.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::http::Connection;
use super::server::joined;

pub(super) const CONNECTIONS: usize = 8;
const BATCH_ROWS: u64 = 5000;

/// Posts the first `rows` rows that `write` gives, and returns the elapsed time at which each tenth had been acknowledged.
pub(super) fn send(
    write: impl Fn(std::ops::Range<u64>, &mut Vec<u8>) -> io::Result<()> + Sync,
    rows: u64,
    address: SocketAddr,
) -> io::Result<[Duration; 10]> {
    let (start, next, tenths) = (Instant::now(), AtomicU64::new(0), Mutex::new([Duration::ZERO; 10]));
    let client = || {
        let (mut connection, mut body) = (Connection::open(address)?, Vec::new());
        while let Some(first) = Some(next.fetch_add(BATCH_ROWS, Ordering::Relaxed)).filter(|&it| it < rows) {
            body.clear();
            write(first..rows.min(first + BATCH_ROWS), &mut body)?;
            connection.call("/v1/clicks", &body)?;
            tenths.lock().map_err(|_| io::ErrorKind::Other)?[(first * 10 / rows) as usize..]
                .fill(start.elapsed());
        }
        io::Result::Ok(())
    };
    std::thread::scope(|scope| {
        (0..CONNECTIONS).map(|_| scope.spawn(client)).collect::<Vec<_>>().into_iter().try_for_each(joined)
    })?;
    tenths.into_inner().map_err(|_| io::ErrorKind::Other.into())
}

/// A load pattern: requests over several connections, at a fixed total rate or, without one, back to back.
pub(super) struct Load {
    pub(super) connections: usize,
    pub(super) per_second: Option<u32>,
}

pub(super) struct Latencies {
    pub(super) per_second: f64,
    pub(super) sorted: Vec<Duration>,
}

impl Load {
    /// Sends requests for `time`, and returns their latencies. At a fixed rate, a latency counts from when the request
    /// was due, so a stall is charged in full.
    pub(super) fn run(
        &self,
        address: SocketAddr,
        time: Duration,
        request: impl Fn(&mut Connection, u64) -> io::Result<()> + Sync,
    ) -> io::Result<Latencies> {
        let (start, turns) = (Instant::now(), AtomicU64::new(0));
        let client = || {
            let (mut connection, mut latencies) = (Connection::open(address)?, Vec::new());
            loop {
                let turn = turns.fetch_add(1, Ordering::Relaxed);
                let Some(due) = self.due(turn, start, time) else { return Ok(latencies) };
                std::thread::sleep(due.saturating_sub(start.elapsed()));
                request(&mut connection, turn)?;
                latencies.push(start.elapsed().saturating_sub(due));
            }
        };
        let all: io::Result<Vec<_>> = std::thread::scope(|scope| {
            (0..self.connections)
                .map(|_| scope.spawn(client))
                .collect::<Vec<_>>()
                .into_iter()
                .map(joined)
                .collect()
        });
        Ok(Latencies::new(all?.concat(), start.elapsed()))
    }

    /// Works like [`Self::run`] for GETs of `path(turn)` with short answers of this `status`. All connections share one
    /// thread, since a thread for each would take half of the machine at tens of thousands of requests a second.
    pub(super) fn get<'a>(
        &self,
        address: SocketAddr,
        time: Duration,
        status: &str,
        path: impl Fn(u64) -> &'a str,
    ) -> io::Result<Latencies> {
        let (start, turns) = (Instant::now(), Cell::new(0));
        let client = async || {
            let (mut stream, mut latencies, mut buffer) =
                (TcpStream::connect(address).await?, Vec::new(), Vec::with_capacity(4096));
            stream.set_nodelay(true)?;
            while let Some(due) = self.due(turns.get(), start, time) {
                let turn = turns.replace(turns.get() + 1);
                if due > start.elapsed() {
                    tokio::time::sleep_until((start + due).into()).await;
                }
                stream
                    .write_all(
                        ["GET ", path(turn), " HTTP/1.1\r\nhost: localhost\r\n\r\n"].concat().as_bytes(),
                    )
                    .await?;
                buffer.clear();
                stream.read_buf(&mut buffer).await?;
                if buffer.get(9..12) != Some(status.as_bytes()) {
                    return Err(io::Error::other(String::from_utf8_lossy(&buffer)));
                }
                latencies.push(start.elapsed().saturating_sub(due));
            }
            Ok(latencies)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let all = runtime
            .block_on(tokio::task::unconstrained(try_join_all((0..self.connections).map(|_| client()))))?;
        Ok(Latencies::new(all.concat(), start.elapsed()))
    }

    /// Returns how long after `start` a request is due, or `None` once the load has lasted its `time`.
    fn due(&self, turn: u64, start: Instant, time: Duration) -> Option<Duration> {
        let due = self.per_second.map_or_else(|| start.elapsed(), |rate| Duration::from_secs(turn) / rate);
        (due < time && start.elapsed() < time * 2).then_some(due)
    }
}

impl Latencies {
    fn new(mut all: Vec<Duration>, time: Duration) -> Self {
        all.sort();
        Self { per_second: all.len() as f64 / time.as_secs_f64(), sorted: all }
    }
}

impl std::fmt::Display for Latencies {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ms = |time: Option<&Duration>| time.map_or(f64::NAN, |time| time.as_secs_f64() * 1000.0);
        let mean = ms(Some(&self.sorted.iter().sum())) / self.sorted.len() as f64;
        let (p99, max) = (ms(self.sorted.get(self.sorted.len() * 99 / 100)), ms(self.sorted.last()));
        write!(f, "mean {mean:.1} ms, p99 {p99:.1} ms, max {max:.0} ms")
    }
}
