//! Starts the threads that the counts depend on. If one fails, the process exits, because a restart recovers exact
//! counts and continuing without the thread would not.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::JoinHandle;

/// Starts a thread whose panic ends the process.
pub fn spawn(name: &'static str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let guarded = move || {
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| fatal(&format_args!("the {name} panicked")))
    };
    std::thread::Builder::new().name(name.into()).spawn(guarded)
}

/// Logs `cause` and exits the process with status 1.
pub(crate) fn fatal(cause: &dyn std::fmt::Display) -> ! {
    tracing::error!(%cause, "stopping rather than serve stale numbers; a restart recovers all that was acknowledged");
    std::process::exit(1)
}
