//! The traits through which the dataflow reads sealed (on-disk) state, and range scans and look-ups built on them.

use std::io;
use std::ops::Range;

use super::keys::{HEAD_BYTES, Keyspace, RetentionBounds, minute_of_key};
use crate::model::{DAY, Minute};

/// A callback that writes one key and its value.
pub(crate) type Put<'a> = dyn FnMut(&[u8], &[u8]) -> io::Result<()> + 'a;

/// The callback of [`Store::find_ids`]. It receives the index of a hash, a key that starts with that hash, and the
/// key's value.
pub type Found<'a> = dyn FnMut(usize, &[u8], &[u8]) + 'a;

/// An immutable snapshot of all the state that has been sealed into SSTables.
pub trait Store: Send + Sync {
    /// Visits each entry of `Partition::Ids` whose key starts with one of `hashes`, newer SSTables first, and passes
    /// the index of the hash along. Every new id is looked up, so a miss must be cheap.
    fn find_ids(&self, hashes: &[u64], visit: &mut Found<'_>) -> io::Result<()>;

    /// Works like [`Self::find_ids`], and is also given each id's [prefix](crate::id_prefix). A store that knows the range
    /// of the prefixes in an SSTable can pass over it, which spares ids that start with their time most look-ups.
    fn find_ids_by_prefix(
        &self,
        hashes: &[u64],
        _prefixes: &[u128],
        visit: &mut Found<'_>,
    ) -> io::Result<()> {
        self.find_ids(hashes, visit)
    }

    /// Returns the first minute of each day that overlaps `minutes` and has a partition.
    fn days(&self, minutes: &Range<Minute>) -> Vec<Minute>;

    /// Returns a cursor over at least the entries of `keyspace` in `minutes`, which must lie within one day. The caller
    /// must seek before reading.
    fn cursor(&self, keyspace: Keyspace, minutes: &Range<Minute>) -> Box<dyn Cursor + '_>;

    /// Returns the latest minute that has a count.
    fn last_minute(&self) -> Option<Minute>;

    /// Returns the retention bounds, which say how far back each keyspace goes.
    fn kept(&self) -> RetentionBounds;
}

/// A forward-only cursor over entries in key order. Each value is [combined](crate::store::Partition::combine) from all
/// the SSTables that have its key.
pub trait Cursor {
    /// Advances to the first key that is not less than `key`. A cursor that is already there or beyond does not move.
    fn seek(&mut self, key: &[u8]) -> io::Result<()>;

    /// Advances to the next key.
    fn step(&mut self) -> io::Result<()>;

    /// Returns the current key and value, or `None` at the end.
    fn entry(&self) -> Option<(&[u8], &[u8])>;

    /// Returns the current key, which may cost less than the whole entry.
    fn key(&self) -> Option<&[u8]> {
        self.entry().map(|(key, _)| key)
    }
}

/// Visits the entries of `keyspace` in `minutes`, which must lie within one day, skipping empty values. `visit`
/// receives the minute, the rest of the key and the value. If it returns false, the walk stops and returns false.
///
/// With `prefixes`, which must be sorted, only the keys that continue with one of them after the minute are visited.
pub(crate) fn walk(
    store: &dyn Store,
    keyspace: Keyspace,
    minutes: Range<Minute>,
    prefixes: Option<&[Vec<u8>]>,
    mut visit: impl FnMut(Minute, &[u8], &[u8]) -> bool,
) -> io::Result<bool> {
    let (mut cursor, mut target) = (store.cursor(keyspace, &minutes), Vec::new());
    keyspace.start(minutes.start, &mut target);
    target.extend(prefixes.and_then(<[_]>::first).into_iter().flatten());
    cursor.seek(&target)?;
    while let Some(key) = cursor.key().filter(|key| key[0] == keyspace as u8) {
        let (minute, rest) = (minute_of_key(key), &key[HEAD_BYTES..]);
        if minute >= minutes.end {
            break;
        }
        if let Some(prefixes) = prefixes {
            let next = prefixes.partition_point(|prefix| prefix.as_slice() <= rest);
            if next == 0 || !rest.starts_with(&prefixes[next - 1]) {
                keyspace.start(minute + u32::from(next == prefixes.len()), &mut target);
                target.extend(prefixes.get(next).or(prefixes.first()).into_iter().flatten());
                cursor.seek(&target)?;
                continue;
            }
        }
        if cursor.entry().is_some_and(|(_, value)| !value.is_empty() && !visit(minute, rest, value)) {
            return Ok(false);
        }
        cursor.step()?;
    }
    Ok(true)
}

/// Looks up `keys`, which must be sorted and all in `keyspace`, and visits the index and value of each that has a
/// non-empty value.
pub(super) fn get_all(
    store: &dyn Store,
    keyspace: Keyspace,
    keys: &[impl AsRef<[u8]>],
    mut visit: impl FnMut(usize, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let minute = |key: &dyn AsRef<[u8]>| minute_of_key(key.as_ref());
    let mut indexes = 0..;
    for keys in keys.chunk_by(|a, b| minute(a) / DAY == minute(b) / DAY) {
        let mut cursor = store.cursor(keyspace, &(minute(&keys[0])..minute(&keys[keys.len() - 1]) + 1));
        for (key, index) in keys.iter().zip(&mut indexes) {
            cursor.seek(key.as_ref())?;
            if let Some((_, value)) = cursor.entry().filter(|it| it.0 == key.as_ref() && !it.1.is_empty()) {
                visit(index, value)?;
            }
        }
    }
    Ok(())
}
