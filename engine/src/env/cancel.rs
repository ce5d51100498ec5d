//! Lets a caller stop a long read that another thread runs for it.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A flag that the long reads of a thread check as they go.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

thread_local! {
    static CURRENT: RefCell<Cancellation> = RefCell::default();
}

impl Cancellation {
    /// Makes the reads under [`Self::run`] fail soon.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Runs `work`, whose scans of events fail once this flag is set.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        /// Restores the previous flag even after a panic, because a pool's thread goes on to other work.
        struct Restore(Cancellation);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.clone());
            }
        }
        let _restore = Restore(CURRENT.replace(self.clone()));
        work()
    }

    /// Returns the flag of the calling thread's work.
    pub(crate) fn current() -> Self {
        CURRENT.with_borrow(Clone::clone)
    }

    pub(crate) fn flag(&self) -> &AtomicBool {
        &self.0
    }

    /// Fails if the work has been cancelled.
    pub(crate) fn check(&self) -> io::Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(io::Error::other("the caller has gone")) } else { Ok(()) }
    }
}
