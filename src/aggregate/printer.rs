//! A writer that does its I/O on a separate thread, because writing a result takes about as long as formatting it.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

/// How many writes may be queued for the thread.
const WAITING: usize = 8;

enum Job {
    Write(Vec<u8>),
    Flush(SyncSender<()>),
}

/// Queues writes for a background thread. A failed write is reported by a later write, or by `flush`.
pub(super) struct Printer {
    jobs: SyncSender<Job>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Printer {
    pub(super) fn new(mut out: impl Write + Send + 'static) -> io::Result<Self> {
        let (jobs, waiting) = mpsc::sync_channel(WAITING);
        let thread = std::thread::Builder::new().name("printer".into()).spawn(move || {
            waiting.into_iter().try_for_each(|job| match job {
                Job::Write(bytes) => out.write_all(&bytes),
                Job::Flush(done) => out.flush().map(|()| _ = done.send(())),
            })
        })?;
        Ok(Self { jobs, thread: Some(thread) })
    }

    /// Joins the thread, which has stopped, and returns the error that stopped it.
    fn failure(&mut self) -> io::Error {
        let error = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        error.unwrap_or_else(|| io::Error::other("an earlier write failed"))
    }
}

impl Write for Printer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.jobs.send(Job::Write(bytes.to_vec())).map(|()| bytes.len()).map_err(|_| self.failure())
    }

    fn flush(&mut self) -> io::Result<()> {
        let (done, wait) = mpsc::sync_channel(1);
        self.jobs.send(Job::Flush(done)).ok().and_then(|()| wait.recv().ok()).ok_or_else(|| self.failure())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_write_cannot_fail_unseen() {
        let mut printer = Printer::new(io::Cursor::new([0; 4])).unwrap();
        assert!(printer.write_all(b"1234").and_then(|()| printer.flush()).is_ok());
        let outcome = printer.write_all(b"5").and_then(|()| printer.flush());
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::WriteZero);
    }
}
