//! Sends records to the workers that own them, in parcels rather than one by one.

use timely::ExchangeData;
use timely::dataflow::StreamVec;
use timely::dataflow::operators::Exchange;
use timely::dataflow::operators::vec::Map;

use super::paged::PagedChanges;
use crate::model::{Record, Records, Time, owner};

/// Sends each record to the worker that owns its id.
pub(super) fn by_id(copies: StreamVec<'_, Time, Records>) -> StreamVec<'_, Time, Records> {
    route(copies, Records::is_empty, |copies, peers| split(&copies, peers, |copy| copy.key()))
}

/// Sends each click to the worker that owns its ad. The added clicks stay in their page.
pub(super) fn by_ad(clicks: StreamVec<'_, Time, PagedChanges>) -> StreamVec<'_, Time, PagedChanges> {
    route(clicks, PagedChanges::is_empty, |whole, peers| {
        let part = |removed| PagedChanges { page: whole.page.clone(), added: Vec::new(), removed, ..whole };
        let mut parts =
            Vec::from_iter(split(&whole.removed, peers, |click| click.ad()).into_iter().map(part));
        for (&offset, click) in whole.added.iter().zip(whole.added()) {
            parts[owner(click.ad(), peers)].added.push(offset);
        }
        parts
    })
}

/// Splits each parcel into one for each worker, and sends those. Parcels from one worker to another arrive in the order
/// sent.
fn route<Parcel: ExchangeData + Clone>(
    parcels: StreamVec<'_, Time, Parcel>,
    is_empty: fn(&Parcel) -> bool,
    split: fn(Parcel, usize) -> Vec<Parcel>,
) -> StreamVec<'_, Time, Parcel> {
    let peers = parcels.scope().peers();
    if peers == 1 {
        return parcels;
    }
    let parts = parcels
        .flat_map(move |parcel| (0u64..).zip(split(parcel, peers)).filter(move |(_, part)| !is_empty(part)));
    parts.exchange(|(owner, _)| *owner).map(|(_, part)| part)
}

#[inline]
fn split(records: &Records, peers: usize, key: impl Fn(Record<'_>) -> &[u8]) -> Vec<Records> {
    let share_bytes = records.size_bytes() / peers;
    let mut parts: Vec<_> =
        (0..peers).map(|_| Records::with_capacity(share_bytes + share_bytes / 8)).collect();
    records.iter().for_each(|record| parts[owner(key(record), peers)].push_record(record));
    parts
}
