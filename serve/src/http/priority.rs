//! Runs long reads at a low priority, so that the threads of ingest get a core as soon as they want one.

/// Runs `work` on a new thread with a lower priority, which the threads that it starts inherit. A thread of a pool would
/// not do, because its priority could not be raised again.
pub(super) fn at_low_priority<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let lowered = || {
        // SAFETY: `nice` takes no pointer. Only on Linux does it apply to one thread, instead of the whole process.
        #[cfg(target_os = "linux")]
        #[allow(unsafe_code, reason = "the standard library cannot set a thread's priority")]
        unsafe {
            libc::nice(10);
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(lowered).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
