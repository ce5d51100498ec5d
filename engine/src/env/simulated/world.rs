//! Everything that outlives a simulated process: the disk, the object store, the time, and the faults in force.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash};
use std::time::Duration;

use super::disk::Disk;
use super::random::Random;

/// The faults that a simulated machine has. By default it has none.
#[derive(Debug, Clone, Copy, Default)]
pub struct Faults {
    /// The probability that creating, writing, renaming or removing a file fails.
    pub write_fails: f64,
    /// The probability that a sync fails. As under Linux, the writes that it was to save then stay readable, and never
    /// become durable.
    pub sync_fails: f64,
    /// The bytes that can still be written before the disk is full, or `None` if it has room for anything.
    pub room_bytes: Option<usize>,
    /// The probability that a request to the object store fails, either before or after it has done its work.
    pub store_fails: f64,
    /// The longest time that the object store takes for a request, or for one page of a listing.
    pub store_delay: Duration,
    /// The number of changes to the disk or the object store after which the process is killed.
    pub crash_after: Option<usize>,
    /// How far the wall clock is ahead of the true time, in milliseconds.
    pub clock_ahead_ms: i64,
}

/// Why a simulated process ended before its work was done.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    /// The process was killed, as [`Faults::crash_after`] asked.
    Killed,
    /// The process exited on purpose, for this reason.
    Exited(String),
    /// A thread panicked, or all threads waited for each other. Either is a bug.
    Broken(&'static str),
}

pub(super) struct World {
    pub(super) random: Random,
    /// The true time, since 1970.
    pub(super) time: Duration,
    pub(super) faults: Faults,
    pub(super) disk: Disk,
    pub(super) objects: BTreeMap<String, Vec<u8>>,
    /// The creates that have failed and will still reach the store, each with the time at which it does.
    pub(super) in_flight: Vec<(Duration, String, Vec<u8>)>,
    /// The places in the source that have asked for a sync.
    pub(super) sync_sites: BTreeSet<String>,
    /// The place whose syncs do nothing.
    pub(super) skipped_sync: Option<String>,
    /// A hash of all changes so far, with their times. Two runs with the same hash did the same.
    pub(super) trace: DefaultHasher,
}

impl World {
    pub(super) fn land_late_creates(&mut self) {
        for (_, path, bytes) in self.in_flight.extract_if(.., |(lands_at, ..)| *lands_at <= self.time) {
            self.objects.entry(path).or_insert(bytes);
        }
    }

    /// Records a change in the trace, and in the debug log.
    pub(super) fn record(&mut self, what: &str, name: &str) {
        tracing::debug!(ms = self.time.as_millis() as u64, name, "simulated {what}");
        (self.time, what, name).hash(&mut self.trace);
    }
}
