//! Frozen state: an immutable snapshot of recent changes, which is written to the store as sorted key-value entries
//! while steps continue.

use std::collections::BTreeSet;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::counts::Counts;
use crate::format::v2::encode_id_state;
use crate::model::{
    ALL_TIME, DAY, IdState, LOOKAHEAD, Labels, Minute, PolicyState, Reader, Record, Records, hash,
};
use crate::operators::tuned::{Cell, Cells, Memtable};
use crate::store::events::{self, Judged, cell_key, pack_cell, ruled_key};
use crate::store::{APPENDED, Partition, Place, Put, Store, id_prefix};

/// A callback that receives the partition, key and value of an entry.
type PutIn<'a> = dyn FnMut(Partition, &[u8], &[u8]) -> io::Result<()> + 'a;

/// The state that has changed since the store's newest SSTables were written. It becomes the next SSTables.
#[derive(Default)]
pub struct Frozen {
    /// Each worker's dedup state and validity state.
    pub(crate) workers: Vec<(Arc<Memtable>, Arc<Cells>)>,
    pub(crate) counts: Counts,
    pub(crate) policy_state: PolicyState,
    /// The store beneath this state. It holds the full contents of the cells for which this state has only patches.
    pub(crate) store: Option<Arc<dyn Store>>,
}

/// An event to write, or a tombstone for an event in an older SSTable. Slots sort in key order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Slot<'a> {
    place: Place,
    /// The first 8 bytes of `id`, so that sorting seldom has to follow the pointer.
    id_start: u64,
    id: &'a [u8],
    /// The record after its id, or empty for a tombstone. The reversed order puts an event before a tombstone with the
    /// same key, so that deduplication keeps the event.
    rest: std::cmp::Reverse<&'a [u8]>,
}

impl Frozen {
    /// Returns the policy state, which [`Dataflow::resume`](crate::Dataflow::resume) needs in addition to the store.
    pub fn policy_state(&self) -> &PolicyState {
        &self.policy_state
    }

    /// Returns [`Self::policy_state`]. This alias is kept for compatibility.
    pub fn memo(&self) -> &PolicyState {
        &self.policy_state
    }

    /// Returns an upper bound on the number of entries written to [`Partition::Ids`].
    pub fn ids(&self) -> usize {
        self.workers.iter().map(|(memtable, _)| memtable.len()).sum()
    }

    /// Returns the range of the [prefixes](id_prefix) of the ids that are written, unless there are none.
    pub fn id_prefixes(&self) -> Option<RangeInclusive<u128>> {
        let ids = self.workers.iter().flat_map(|(memtable, _)| {
            memtable.unruled(&ALL_TIME).map(Record::key).chain(memtable.stored_whole())
        });
        let ends = ids.map(|id| (id_prefix(id), id_prefix(id))).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        ends.map(|(least, greatest)| least..=greatest)
    }

    /// Estimates the number of entries in all partitions.
    pub fn entries(&self) -> usize {
        let cells = self.workers.iter().map(|(_, cells)| cells.len() + cells.entries.len());
        self.ids() * 2 + cells.sum::<usize>() + self.counts.entries() * 2
    }

    /// Passes every entry to `put`, ordered by partition and then by key.
    pub fn write(&self, put: &mut PutIn<'_>) -> io::Result<()> {
        let memtables = || self.workers.iter().map(|(memtable, _)| memtable);
        let mut decided = Records::default();
        memtables().flat_map(|it| it.decided()).for_each(|event| decided.push_record(event.record()));
        let (mut slots, mut places) = (Vec::with_capacity(self.ids()), Vec::with_capacity(self.ids()));
        for winner in memtables().flat_map(|memtable| memtable.unruled(&ALL_TIME)) {
            let slot = Slot::new(winner, true);
            places.push((hash(slot.id), slot.place));
            slots.push(slot);
        }
        self.write_ids(places, put)?;

        slots.extend(decided.iter().map(|event| Slot::new(event, true)));
        slots.extend(memtables().flat_map(|it| it.struck.iter()).map(|event| Slot::new(event, false)));
        slots.sort_unstable();
        slots.dedup_by_key(|slot| (slot.place, slot.id_start, slot.id));

        let cells = self.workers.iter().flat_map(|(_, cells)| {
            cells.by_minute.keys().chain(cells.patches.keys().chain(&cells.large).map(|key| &key.0)).copied()
        });
        let minutes = cells.chain(self.counts.runs(ALL_TIME).map(|run| run.minute));
        let day_of = |slot: &Slot<'_>| slot.place.minute() / DAY;
        let mut events = slots.chunk_by(|a, b| day_of(a) == day_of(b)).peekable();
        let days: BTreeSet<_> =
            minutes.map(|minute| minute / DAY).chain(events.clone().map(|it| day_of(&it[0]))).collect();
        let mut key = Vec::new();
        for day in days {
            let mut put = |key: &[u8], value: &[u8]| put(Partition::Day(day * DAY), key, value);
            let slots = events.next_if(|slots| day_of(&slots[0]) == day).unwrap_or_default();
            for slots in slots.chunks(LOOKAHEAD) {
                std::hint::black_box(slots.iter().fold(0, |seen, slot| seen | slot.touch()));
                for slot in slots {
                    slot.place.event_key(slot.id, &mut key);
                    put(&key, slot.rest.0)?;
                }
            }
            self.write_cells(day * DAY, &mut put)?;
            crate::counts::write(&self.counts, day * DAY, &mut put)?;
        }
        Ok(())
    }

    /// Writes [`Partition::Ids`] in key order. It merges two kinds of entry: `places`, which map an id's hash to the
    /// location of its event, and the full state of each id that has corrections or conflicting copies.
    fn write_ids(&self, mut places: Vec<(u64, Place)>, put: &mut PutIn<'_>) -> io::Result<()> {
        places.sort_unstable();
        places.dedup();
        let mut ruled = Vec::new();
        for (memtable, _) in &self.workers {
            ruled.extend(memtable.stored_whole().map(|id| (ruled_key(id), id, memtable)));
        }
        ruled.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let (mut ruled, mut key) = (ruled.into_iter().peekable(), Vec::new());
        for place in places.into_iter().map(Some).chain([None]) {
            place.inspect(|(hash, place)| place.id_key(*hash, &mut key));
            while let Some((key, id, memtable)) = ruled.next_if(|it| place.is_none() || it.0 < key) {
                let known: IdState = memtable.get(id).unwrap_or_default();
                put(Partition::Ids, &key, &encode_id_state(&known))?;
            }
            if place.is_some() {
                put(Partition::Ids, &key, &[])?;
            }
        }
        Ok(())
    }

    /// Writes a day's cells (the clicks of one ad in one minute) in key order. A patch is applied to the stored cell,
    /// and the result is written in full. A partial cell is appended without reading the stored one. The entries of large cells go between them.
    fn write_cells(&self, day: Minute, put: &mut Put<'_>) -> io::Result<()> {
        let minutes = self.workers.iter().flat_map(|(_, cells)| cells.by_minute.range(day..day + DAY));
        let mut whole: Vec<_> = minutes
            .flat_map(|(minute, cells)| cells.iter().map(move |(ad, cell)| ((*minute, ad), cell)))
            .collect();
        whole.sort_unstable_by_key(|(key, _)| *key);
        let of_day = (day, Labels::default())..(day + DAY, Labels::default());
        let mut patches: Vec<_> =
            self.workers.iter().flat_map(|(_, cells)| cells.patches.range(of_day.clone())).collect();
        patches.sort_unstable_by_key(|(key, _)| *key);

        let keys = cell_key(day, &Labels::default())..cell_key(day + DAY, &Labels::default());
        let mut entries: Vec<_> =
            self.workers.iter().flat_map(|(_, it)| it.entries.range(keys.clone())).collect();
        entries.sort();

        let (mut whole, mut entries, mut value) =
            (Cell::prefetched(&whole).peekable(), entries.into_iter().peekable(), Vec::new());
        let mut write = |(minute, ad), is_partial: bool, clicks: &mut dyn Iterator<Item = Judged<'_>>| {
            let key = cell_key(minute, ad);
            while let Some((key, value)) = entries.next_if(|(earlier, _)| **earlier < key) {
                put(key, value)?;
            }
            value.clear();
            value.extend(is_partial.then_some(APPENDED));
            pack_cell(clicks, &mut value);
            put(&key, &value)
        };
        if let Some(store) = &self.store {
            let keys: Vec<_> = patches.iter().map(|(key, _)| (*key).clone()).collect();
            events::cells(&**store, &keys, |index, older| {
                let ((minute, ad), patch) = patches[index];
                while let Some((key, cell)) = whole.next_if(|(key, _)| *key < (*minute, ad)) {
                    write(key, cell.is_partial, &mut cell.judged())?;
                }
                write((*minute, ad), false, &mut patch.apply(older))
            })?;
        }
        whole.try_for_each(|(key, cell)| write(key, cell.is_partial, &mut cell.judged()))?;
        entries.try_for_each(|(key, value)| put(key, value))
    }
}

impl<'a> Slot<'a> {
    /// Reads both ends of the record to prefetch it, because the records of sorted slots are scattered in memory.
    #[inline]
    fn touch(&self) -> u8 {
        self.id.first().unwrap_or(&0) | self.rest.0.last().unwrap_or(&0)
    }

    /// Returns a slot for `event`, or its tombstone if `counts` is false.
    #[inline]
    fn new(event: Record<'a>, counts: bool) -> Self {
        let (id, rest) = event.0.split_at(event.key().len());
        let id_start =
            u64::from_be_bytes(Reader(event.0).array()) & !(u64::MAX.unbounded_shr(id.len() as u32 * 8));
        Self {
            place: Place::of(event),
            id_start,
            id,
            rest: std::cmp::Reverse(if counts { rest } else { &[] }),
        }
    }
}
