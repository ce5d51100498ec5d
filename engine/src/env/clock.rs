//! Reads the wall clock.

pub(crate) fn wall_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
