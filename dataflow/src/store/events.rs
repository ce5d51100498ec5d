//! Reads sealed ids, events and cells from the store. A cell is the clicks of one ad in one minute.
//!
//! Events are stored by minute and ad, so that a time range is a scan. An id's hash leads only to a place to look for
//! its event. The event there must match the whole id, so a hash collision cannot confuse two ids.

use std::io;
use std::ops::Range;

use super::cursor::{Store, get_all, walk};
use super::keys::{APPENDED, HEAD_BYTES, Keyspace, Place, RULED, id_prefix};
use super::large_cells::MARKER;
use super::values::{pack_reason, unpack_reason};
use crate::format::v2::decode_id_state;
use crate::model::{DAY, Filter, IdState, Labels, Minute, Reader, Reason, Record, hash, overlap};

/// Returns the key under which the whole `IdState` of an id with corrections or conflicts is stored.
pub(crate) fn ruled_key(id: &[u8]) -> Vec<u8> {
    [&hash(id).to_be_bytes()[..], &[RULED], id].concat()
}

/// Returns the stored state of each of `ids` that the store knows, with its index in `ids`. Pointers to events before
/// `horizon` are not followed.
pub(crate) fn recall(store: &dyn Store, ids: &[&[u8]], horizon: Minute) -> io::Result<Vec<(usize, IdState)>> {
    let hashes: Vec<u64> = ids.iter().map(|id| hash(id)).collect();
    let (mut ruled, mut places) = (hashbrown::HashMap::new(), Vec::new());
    let prefixes = Vec::from_iter(ids.iter().map(|id| id_prefix(id)));
    store.find_ids_by_prefix(&hashes, &prefixes, &mut |index, key, value| match Place::of_id_key(key) {
        Some(place) if place.minute() >= horizon => {
            let mut key = Vec::new();
            place.event_key(ids[index], &mut key);
            places.push((key, index));
        }
        None if key[9..] == *ids[index] => _ = ruled.entry(index).or_insert_with(|| decode_id_state(value)),
        _ => {}
    })?;
    places.retain(|(_, index)| !ruled.contains_key(index));
    places.sort_unstable();
    places.dedup();
    let (keys, indexes): (Vec<_>, Vec<_>) = places.into_iter().unzip();
    let mut found = ruled.into_iter().map(|(index, it)| Ok((index, it?))).collect::<io::Result<Vec<_>>>()?;
    get_all(store, Keyspace::Events, &keys, |at, rest| {
        let winner = Record(&[ids[indexes[at]], rest].concat()).to_owned();
        found.push((indexes[at], IdState { winner: Some(winner), rulings: None, versions: None }));
        Ok(())
    })?;
    Ok(found)
}

/// Visits the events in `minutes` of the ads that `filter` allows, until `visit` returns false. Only the ad's hash is
/// checked, so the caller must still apply the filter.
pub(crate) fn scan(
    store: &dyn Store,
    minutes: &Range<Minute>,
    filter: &Filter,
    mut visit: impl FnMut(Record<'_>) -> bool,
) -> io::Result<()> {
    let prefix = |ad: &Vec<u8>| hash(ad).to_be_bytes()[..4].to_vec();
    let mut ads: Option<Vec<_>> = filter.ads().map(|ads| ads.iter().map(prefix).collect());
    ads.iter_mut().for_each(|ads| ads.sort());
    let mut record = Vec::new();
    for day in store.days(minutes) {
        let minutes = overlap(minutes, &(day..day + DAY));
        let goes_on = walk(store, Keyspace::Events, minutes, ads.as_deref(), |_, key, rest| {
            record.clear();
            record.extend_from_slice(&key[4..]);
            record.extend_from_slice(rest);
            visit(Record(&record))
        })?;
        if !goes_on {
            break;
        }
    }
    Ok(())
}

/// A click, the reason that it is invalid, and whether it is a repeat, even if another reason takes precedence.
pub(crate) type Judged<'a> = (Record<'a>, Option<Reason>, bool);

pub(crate) fn cell_key(minute: Minute, ad: &Labels) -> Vec<u8> {
    let mut key = Vec::with_capacity(HEAD_BYTES + 16);
    Keyspace::Cells.start(minute, &mut key);
    key.extend_from_slice(ad.first_bytes());
    key
}

/// Appends a cell's clicks to `value`. Each click is a verdict byte (the reason, then the repeat flag in the lowest bit), a
/// 16-bit length and the record.
pub(crate) fn pack_cell<'a>(clicks: impl Iterator<Item = Judged<'a>>, value: &mut Vec<u8>) {
    for (click, invalid, is_repeat) in clicks {
        value.push(pack_reason(invalid) << 1 | u8::from(is_repeat));
        value.extend_from_slice(&(click.0.len() as u16).to_be_bytes());
        value.extend_from_slice(click.0);
    }
}

pub(crate) fn unpack_cell(value: &[u8]) -> impl Iterator<Item = Judged<'_>> {
    let mut reader = Reader(value.strip_prefix(&[APPENDED]).unwrap_or(value));
    std::iter::from_fn(move || {
        let verdict = (!reader.0.is_empty()).then(|| reader.byte())?;
        let length = u16::from_be_bytes(reader.array());
        Some((Record(reader.take(length.into())), unpack_reason(verdict >> 1), verdict & 1 == 1))
    })
}

/// Visits the index and the clicks of each cell in `wanted` that the store has, except for the large cells, whose
/// indexes it returns. `wanted` must be sorted.
pub(crate) fn cells(
    store: &dyn Store,
    wanted: &[(Minute, Labels)],
    mut visit: impl FnMut(usize, &mut dyn Iterator<Item = Judged<'_>>) -> io::Result<()>,
) -> io::Result<Vec<usize>> {
    let (keys, mut large) =
        (Vec::from_iter(wanted.iter().map(|(minute, ad)| cell_key(*minute, ad))), Vec::new());
    get_all(store, Keyspace::Cells, &keys, |index, value| {
        large.extend((value == MARKER).then_some(index));
        if value == MARKER { Ok(()) } else { visit(index, &mut unpack_cell(value)) }
    })?;
    Ok(large)
}
