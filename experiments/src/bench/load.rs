//! Loads a server: with a workload as fast as the server takes it, or with any requests at a given rate.

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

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
                let due =
                    self.per_second.map_or_else(|| start.elapsed(), |rate| Duration::from_secs(turn) / rate);
                if due >= time || start.elapsed() >= time * 2 {
                    return Ok(latencies);
                }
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
        let mut sorted = all?.concat();
        sorted.sort();
        Ok(Latencies { per_second: sorted.len() as f64 / start.elapsed().as_secs_f64(), sorted })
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
