//! State that has stopped changing, on its way to the store while steps go on.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use crate::counts::Counts;
use crate::format::v2::encode_known;
use crate::model::{
    ALL_TIME, DAY, IdState, LOOKAHEAD, Labels, Minute, PolicyState, Reader, Record, Records, hash,
};
use crate::operators::tuned::{Cells, Memtable};
use crate::store::events::{self, Judged, cell_key, pack_cell, ruled_key};
use crate::store::{Partition, Place, Put, Store};

type PutIn<'a> = dyn FnMut(Partition, &[u8], &[u8]) -> io::Result<()> + 'a;

/// What has changed since the store's newest layer, and is to be the next.
#[derive(Default)]
pub struct Frozen {
    pub(crate) workers: Vec<(Arc<Memtable>, Arc<Cells>)>,
    pub(crate) counts: Counts,
    pub(crate) policy_state: PolicyState,
    /// What it lies on, which has the cells that it only patches.
    pub(crate) store: Option<Arc<dyn Store>>,
}

/// An event to write, or one of an older layer to strike out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Slot<'a> {
    place: Place,
    /// The start of `id`, so that sorting seldom has to go and read it.
    id_start: u64,
    id: &'a [u8],
    /// Empty for one that is struck out.
    rest: std::cmp::Reverse<&'a [u8]>,
}

impl Frozen {
    /// What [`Dataflow::resume`](crate::Dataflow::resume) needs beside the store.
    pub fn policy_state(&self) -> &PolicyState {
        &self.policy_state
    }

    /// The first name of [`Self::policy_state`].
    pub fn memo(&self) -> &PolicyState {
        &self.policy_state
    }

    /// How many entries [`Partition::Ids`] gets at most.
    pub fn ids(&self) -> usize {
        self.workers.iter().map(|(memtable, _)| memtable.len()).sum()
    }

    /// About how many entries there are in all.
    pub fn entries(&self) -> usize {
        let cells = self.workers.iter().map(|(_, cells)| cells.len());
        self.ids() * 2 + cells.sum::<usize>() + self.counts.entries() * 2
    }

    /// Gives every entry to `put`, in the order of partitions and then of keys.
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

        let cells = self
            .workers
            .iter()
            .flat_map(|(_, cells)| cells.whole.keys().chain(cells.patches.keys().map(|key| &key.0)).copied());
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
                put(Partition::Ids, &key, &encode_known(&known))?;
            }
            if place.is_some() {
                put(Partition::Ids, &key, &[])?;
            }
        }
        Ok(())
    }

    fn write_cells(&self, day: Minute, put: &mut Put<'_>) -> io::Result<()> {
        let minutes = self.workers.iter().flat_map(|(_, cells)| cells.whole.range(day..day + DAY));
        let mut whole: Vec<_> = minutes
            .flat_map(|(minute, cells)| cells.iter().map(move |(ad, cell)| ((*minute, ad), cell)))
            .collect();
        whole.sort_unstable_by_key(|(key, _)| *key);
        let of_day = (day, Labels::default())..(day + DAY, Labels::default());
        let mut patches: Vec<_> =
            self.workers.iter().flat_map(|(_, cells)| cells.patches.range(of_day.clone())).collect();
        patches.sort_unstable_by_key(|(key, _)| *key);

        let (mut whole, mut value) = (whole.into_iter().peekable(), Vec::new());
        let mut write = |(minute, ad), clicks: &mut dyn Iterator<Item = Judged<'_>>| {
            pack_cell(clicks, &mut value);
            put(&cell_key(minute, ad), &value)
        };
        if let Some(store) = &self.store {
            let keys: Vec<_> = patches.iter().map(|(key, _)| (*key).clone()).collect();
            events::cells(&**store, &keys, |index, older| {
                let ((minute, ad), patch) = patches[index];
                while let Some((key, cell)) = whole.next_if(|(key, _)| *key < (*minute, ad)) {
                    write(key, &mut cell.judged())?;
                }
                write((*minute, ad), &mut patch.apply(older))
            })?;
        }
        whole.try_for_each(|(key, cell)| write(key, &mut cell.judged()))
    }
}

impl<'a> Slot<'a> {
    /// Reads both ends of its record, which lies anywhere in memory.
    #[inline]
    fn touch(&self) -> u8 {
        self.id.first().unwrap_or(&0) | self.rest.0.last().unwrap_or(&0)
    }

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
