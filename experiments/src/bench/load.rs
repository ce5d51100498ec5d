//! Posts a workload to a server as fast as the server takes it.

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
