//! The traits through which the dataflow reads sealed state, and scans over them.

use std::io;
use std::ops::Range;

use super::keys::{HEAD_BYTES, Keyspace, RetentionBounds, minute_of_key};
use crate::model::{DAY, Minute};

/// Takes a key and its value.
pub(crate) type Put<'a> = dyn FnMut(&[u8], &[u8]) -> io::Result<()> + 'a;

/// Takes the index of a hash, and a key that starts with it, and its value.
pub type Found<'a> = dyn FnMut(usize, &[u8], &[u8]) + 'a;

/// Everything that has been sealed, as of one moment. It never changes.
pub trait Store: Send + Sync {
    /// Visits the entries of [`Partition::Ids`] that start with one of these hashes, each behind the
    /// hash's index, newer layers first. Every new id is looked for, so a miss must be cheap.
    fn find_ids(&self, hashes: &[u64], visit: &mut Found<'_>) -> io::Result<()>;

    /// The first minute of each day in `minutes` that has a partition.
    fn days(&self, minutes: &Range<Minute>) -> Vec<Minute>;

    /// A cursor that has at least a shelf's entries in `minutes`, which are of one day. Seek first.
    fn cursor(&self, keyspace: Keyspace, minutes: &Range<Minute>) -> Box<dyn Cursor + '_>;

    /// The latest minute that has a count.
    fn last_minute(&self) -> Option<Minute>;

    /// How far back it goes.
    fn kept(&self) -> RetentionBounds;
}

/// Moves forward through entries, each the [combination](Partition::combine) of its key's layers.
pub trait Cursor {
    /// Goes to the first key that is not below this one, unless it is there or beyond.
    fn seek(&mut self, key: &[u8]) -> io::Result<()>;

    /// Goes to the next key.
    fn step(&mut self) -> io::Result<()>;

    /// The key and value, or `None` at the end.
    fn entry(&self) -> Option<(&[u8], &[u8])>;
}

/// Visits a shelf's entries in `minutes`, which are of one day, for as long as `visit` says to go on. With
/// `prefixes`, which are sorted, it visits only the keys that go on with one of them after the minute.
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
    while let Some((key, value)) = cursor.entry().filter(|(key, _)| key[0] == keyspace as u8) {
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
        if !value.is_empty() && !visit(minute, rest, value) {
            return Ok(false);
        }
        cursor.step()?;
    }
    Ok(true)
}

/// Visits the value of each of these keys that has one. They are of one shelf, and sorted.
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
