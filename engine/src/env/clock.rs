//! Reads the wall clock.

/// Returns the current time in Unix milliseconds.
pub(crate) fn wall_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
