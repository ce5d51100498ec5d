//! Reads the clocks, and waits. Every call that blocks an engine thread goes through here, so that a simulation can run
//! another thread meanwhile.

use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, SendError, Sender, TryRecvError};
use parking_lot::{Mutex, MutexGuard};

use super::current::current;

/// Returns the wall clock in Unix milliseconds.
pub(crate) fn wall_ms() -> i64 {
    current().clock.wall_ms()
}

pub(crate) fn now() -> Instant {
    current().clock.now()
}

pub(crate) fn elapsed(since: Instant) -> Duration {
    now() - since
}

pub(crate) fn random() -> io::Result<u64> {
    current().clock.random()
}

pub(crate) fn sleep(duration: Duration) {
    match current().clock.scheduler() {
        Some(scheduler) => scheduler.wait(Some(now() + duration), &mut || false),
        None => std::thread::sleep(duration),
    }
}

/// In a simulation, waits until `is_ready` returns true. Call this before a call that would block until then.
pub(crate) fn block_on(mut is_ready: impl FnMut() -> bool) {
    current().clock.scheduler().inspect(|scheduler| scheduler.wait(None, &mut is_ready));
}

/// Locks a mutex that another thread may hold while it waits for the disk.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    block_on(|| !mutex.is_locked());
    mutex.lock()
}

/// Creates a bounded channel. In a simulation it has room for at least one message, because a handover without a
/// buffer needs two threads to run at once.
pub(crate) fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    crossbeam_channel::bounded(capacity.max(current().clock.scheduler().is_some().into()))
}

/// Sends a message, and waits for room if the channel is full.
pub(crate) fn send<T>(sender: &Sender<T>, message: T) -> Result<(), SendError<T>> {
    block_on(|| !sender.is_full());
    sender.send(message)
}

/// Receives a message, and waits for one for at most `timeout`.
pub(crate) fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
    let environment = current();
    let Some(scheduler) = environment.clock.scheduler() else { return receiver.recv_timeout(timeout) };
    let mut outcome = Err(TryRecvError::Empty);
    scheduler.wait(now().checked_add(timeout), &mut || {
        outcome = receiver.try_recv();
        !matches!(outcome, Err(TryRecvError::Empty))
    });
    outcome
        .map_err(|it| if it.is_empty() { RecvTimeoutError::Timeout } else { RecvTimeoutError::Disconnected })
}
