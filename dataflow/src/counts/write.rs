//! Writes a day's counts to the store as minute, hour and day rollups.

use std::io;

use super::rollups::HOUR;
use super::sum::Counts;
use crate::model::{DAY, Entry, Minute, consolidate};
use crate::store::{Keyspace, Put, pack, pack_group};

/// Passes the minute, hour and day rollups of the day that starts at `day` to `put`, in key order.
pub(crate) fn write(counts: &Counts, day: Minute, put: &mut Put<'_>) -> io::Result<()> {
    let (mut key, mut value) = (Vec::new(), Vec::new());
    let mut put_all = |keyspace: Keyspace, entries: &[Entry]| {
        entries.iter().try_for_each(|(group, tally)| {
            keyspace.start(group.minute, &mut key);
            pack_group(group, &mut key);
            pack(tally, &mut value);
            put(&key, &value)
        })
    };
    let mut runs: Vec<_> = counts.runs(day..day + DAY).collect();
    runs.sort_by_key(|run| run.minute);
    let (mut minute, mut hour, mut hours) = (Vec::new(), Vec::new(), Vec::new());
    for runs in runs.chunk_by(|a, b| a.minute / HOUR == b.minute / HOUR) {
        for runs in runs.chunk_by(|a, b| a.minute == b.minute) {
            minute.extend(runs.iter().flat_map(|run| run.entries()).cloned());
            put_all(Keyspace::Minutes, roll_up(&mut minute, 1))?;
            hour.append(&mut minute);
        }
        roll_up(&mut hour, HOUR);
        hours.append(&mut hour);
    }
    put_all(Keyspace::Hours, &hours)?;
    put_all(Keyspace::Days, roll_up(&mut hours, DAY))
}

/// Sums `entries` in place into buckets of `minutes` minutes, and returns them sorted.
fn roll_up(entries: &mut Vec<Entry>, minutes: Minute) -> &[Entry] {
    entries.iter_mut().for_each(|(group, _)| group.minute -= group.minute % minutes);
    // The stable sort is used because it merges runs that are already sorted.
    entries.sort_by(|(a, _), (b, _)| a.cmp(b));
    consolidate(entries);
    entries
}
