//! Tracks which connections are between requests, so that the one that has been idle longest can give way to a new one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A connection that has been idle for less than this keeps its place, because its request is probably on its way.
const LEAST_IDLE: Duration = Duration::from_millis(500);

/// The idle connections, by the address of their signal to close, each with the time since when it has been idle.
#[derive(Clone, Default)]
pub(super) struct IdleConnections(Arc<Mutex<HashMap<usize, Idle>>>);

struct Idle {
    since: Instant,
    close: Arc<Notify>,
}

impl IdleConnections {
    /// Registers a new connection, which is idle until its first request.
    pub(super) fn add(&self) -> Arc<Activity> {
        let activity = Arc::new(Activity { all: self.clone(), close: Arc::default() });
        activity.set_idle();
        activity
    }

    /// Tells the connection that has been idle longest to close, and returns whether there was one.
    pub(super) fn close_oldest(&self) -> bool {
        let mut all = self.0.lock();
        let oldest =
            all.iter().filter(|(_, it)| it.since.elapsed() >= LEAST_IDLE).min_by_key(|(_, it)| it.since);
        let key = oldest.map(|(key, _)| *key);
        key.and_then(|key| all.remove(&key)).inspect(|idle| idle.close.notify_one()).is_some()
    }
}

/// One connection's entry in the register.
pub(super) struct Activity {
    all: IdleConnections,
    /// The signal that the connection should close.
    pub(super) close: Arc<Notify>,
}

/// A request that is being answered. Its connection is idle again once this is dropped.
pub(super) struct Busy(Arc<Activity>);

impl Activity {
    pub(super) fn begin_request(self: &Arc<Self>) -> Busy {
        self.forget();
        Busy(Arc::clone(self))
    }

    fn set_idle(&self) {
        let idle = Idle { since: Instant::now(), close: Arc::clone(&self.close) };
        self.all.0.lock().insert(Arc::as_ptr(&self.close).addr(), idle);
    }

    fn forget(&self) {
        self.all.0.lock().remove(&Arc::as_ptr(&self.close).addr());
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.forget();
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set_idle();
    }
}
