//! Starts the threads that the counts depend on. If one fails, the process exits, because a restart recovers exact
//! counts and continuing without the thread would not.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use super::clock::block_on;
use super::current::{current, replace};

/// A handle to a thread that [`spawn`] started.
pub struct Thread {
    handle: JoinHandle<()>,
    /// A reference that the thread's body keeps alive until it ends.
    running: Weak<()>,
}

impl Thread {
    /// Waits for the thread to end.
    pub fn join(self) {
        block_on(|| self.running.strong_count() == 0);
        // There is no panic to report, because one would have ended the process.
        let _ = self.handle.join();
    }
}

/// Starts a thread whose panic ends the process.
pub fn spawn(name: &'static str, run: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let (environment, token) = (current(), Arc::new(()));
    let number = environment.clock.scheduler().map(|scheduler| scheduler.add_thread());
    let running = Arc::downgrade(&token);
    let body = move || drop((run(), token));
    let handle = std::thread::Builder::new().name(name.into()).spawn(move || {
        replace(Arc::clone(&environment));
        match environment.clock.scheduler().zip(number) {
            Some((scheduler, number)) => scheduler.run_thread(number, Box::new(body)),
            None => catch_unwind(AssertUnwindSafe(body))
                .unwrap_or_else(|_| fatal(&format_args!("the {name} panicked"))),
        }
    })?;
    Ok(Thread { handle, running })
}

/// Logs `cause` and exits the process with status 1.
pub(crate) fn fatal(cause: &dyn std::fmt::Display) -> ! {
    tracing::error!(%cause, "stopping rather than serve stale numbers; a restart recovers all that was acknowledged");
    match current().clock.scheduler() {
        Some(scheduler) => scheduler.exit(cause.to_string()),
        None => std::process::exit(1),
    }
}
