//! The cells that have been loaded or changed since the last freeze, held in full, as only their new clicks, or as
//! patches to their frozen or sealed versions. A cell is the clicks of one ad in one minute, with their verdicts.

use std::collections::BTreeMap;
use std::io;

use hashbrown::{HashMap, HashSet};

use super::cell::Cell;
use crate::model::{Labels, Minute, Record};
use crate::operators::tuned::cold::ColdState;
use crate::store::events::{self, Judged, pack_cell, unpack_cell};
use crate::store::large_cells::{Verdict, order, user_prefix};

/// The approximate memory of an entry of a large cell, beyond its key and value.
const ENTRY_BYTES: usize = 110;

/// The minute and ad that identify a cell.
pub(crate) type CellKey = (Minute, Labels);

/// The in-memory cells of one worker. A cell is in at most one of `by_minute`, `patches` and `large`.
#[derive(Default)]
pub(crate) struct Cells {
    pub(crate) by_minute: BTreeMap<Minute, HashMap<Labels, Cell>>,
    /// The patches, each against a frozen or sealed cell that has at least one click.
    pub(crate) patches: BTreeMap<CellKey, Patch>,
    /// The cells that are known to be [large](crate::store::large_cells).
    pub(crate) large: HashSet<CellKey>,
    /// The changed entries of large cells. An empty value is a tombstone.
    pub(crate) entries: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(super) entry_bytes: usize,
}

impl Cells {
    pub(crate) fn len(&self) -> usize {
        self.by_minute.values().map(HashMap::len).sum::<usize>() + self.patches.len()
    }

    #[inline]
    pub(super) fn get(&self, minute: Minute, ad: &Labels) -> Option<&Cell> {
        self.by_minute.get(&minute)?.get(ad)
    }

    pub(super) fn get_mut(&mut self, minute: Minute, ad: &Labels) -> Option<&mut Cell> {
        self.by_minute.get_mut(&minute)?.get_mut(ad)
    }

    pub(super) fn has_minute(&self, minute: Minute) -> bool {
        self.by_minute.contains_key(&minute)
            || self.patches.keys().chain(&self.large).any(|key| key.0 == minute)
    }

    pub(super) fn take(&mut self, (minute, ad): &CellKey) -> Option<Cell> {
        self.by_minute.get_mut(minute)?.remove(ad)
    }

    pub(super) fn put(&mut self, key: Vec<u8>, value: Vec<u8>) {
        let bytes = key.capacity() + value.len() + ENTRY_BYTES;
        self.entry_bytes +=
            self.entries.insert(key, value).filter(|old| !old.is_empty()).map_or(bytes, |_| 0);
    }

    /// Sets the entry that orders a click among those of its user, if it has one.
    pub(super) fn put_user(&mut self, click: Record<'_>, value: Vec<u8>) {
        if !click.visitor().user.is_empty() {
            self.put([user_prefix(click.minute(), click), order(click)].concat(), value);
        }
    }
}

impl ColdState<Cells> {
    /// Visits the clicks of each cell in `wanted` that exists in the frozen state or the store, and returns the
    /// cells that are large, which are not visited. `wanted` must be sorted.
    pub(super) fn cells(
        &self,
        mut wanted: Vec<CellKey>,
        mut visit: impl FnMut(&CellKey, &mut dyn Iterator<Item = Judged<'_>>),
    ) -> io::Result<Vec<CellKey>> {
        let frozen = |key: &CellKey| self.frozen.as_ref()?.get(key.0, &key.1);
        let is_large = |key: &mut CellKey| self.frozen.as_ref().is_some_and(|it| it.large.contains(key));
        let mut large = Vec::from_iter(wanted.extract_if(.., is_large));
        wanted.retain(|key| {
            frozen(key)
                .filter(|cell| !cell.is_partial)
                .inspect(|cell| visit(key, &mut cell.judged()))
                .is_none()
        });
        let mut is_stored = vec![false; wanted.len()];
        if let Some(store) = &self.store {
            let stored_large = events::cells(&**store, &wanted, |index, clicks| {
                let key = &wanted[index];
                is_stored[index] = true;
                match (self.frozen.as_ref().and_then(|frozen| frozen.patches.get(key)), frozen(key)) {
                    (Some(patch), _) => visit(key, &mut patch.apply(clicks)),
                    (None, Some(partial)) => visit(key, &mut partial.after(clicks)),
                    (None, None) => visit(key, clicks),
                }
                Ok(())
            })?;
            large.extend(stored_large.into_iter().map(|index| wanted[index].clone()));
        }
        for (key, _) in wanted.iter().zip(is_stored).filter(|(_, is_stored)| !is_stored) {
            frozen(key).into_iter().for_each(|partial| visit(key, &mut partial.judged()));
        }
        Ok(large)
    }
}

/// The difference between a cell and its older version. With a patch, a late click on a busy ad takes the memory of one
/// click instead of the whole cell.
#[derive(Default)]
pub(crate) struct Patch {
    /// The changed clicks, by ascending position in the older cell. Each has its new verdict, or `None` if it was
    /// removed.
    changed: Vec<(usize, Option<Verdict>)>,
    /// The added clicks, encoded by [`pack_cell`].
    added: Vec<u8>,
}

impl Patch {
    /// Returns the patch that turns `older` into `newer`, or `None` if they are equal. The patch is small if the
    /// remaining clicks keep their order, as they do in a cell.
    pub(super) fn between<'o, 'n>(
        older: impl Iterator<Item = Judged<'o>>,
        newer: impl Iterator<Item = Judged<'n>>,
    ) -> Option<Self> {
        let (mut patch, mut newer) = (Self::default(), newer.peekable());
        for (place, (click, invalid, is_repeat)) in older.enumerate() {
            let verdict = newer.next_if(|it| it.0.0 == click.0).map(|it| (it.1, it.2));
            patch.changed.extend((verdict != Some((invalid, is_repeat))).then_some((place, verdict)));
        }
        pack_cell(newer, &mut patch.added);
        Some(patch).filter(|patch| !(patch.changed.is_empty() && patch.added.is_empty()))
    }

    pub(super) fn new_clicks(&self) -> impl Iterator<Item = Record<'_>> {
        unpack_cell(&self.added).map(|(click, ..)| click)
    }

    /// Returns the clicks of `older` with this patch applied.
    pub(crate) fn apply<'a, 'o: 'a>(
        &'a self,
        older: impl Iterator<Item = Judged<'o>>,
    ) -> impl Iterator<Item = Judged<'a>> {
        let mut changed = self.changed.iter().peekable();
        let kept = older.enumerate().filter_map(move |(place, (click, invalid, is_repeat))| {
            let verdict = changed.next_if(|it| it.0 == place).map_or(Some((invalid, is_repeat)), |it| it.1);
            verdict.map(|(invalid, is_repeat)| -> Judged<'a> { (click, invalid, is_repeat) })
        });
        kept.chain(unpack_cell(&self.added))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Reason;

    #[test]
    fn a_patch_holds_only_what_differs() {
        let [a, b, c, d] = [b"a", b"b", b"c", b"d"].map(|bytes| (Record(bytes), None, false));
        let (older, newer) = ([a, b, c], [a, (c.0, Some(Reason::Repeat), true), d, a]);
        let patch = Patch::between(older.into_iter(), newer.into_iter()).unwrap();
        assert_eq!(patch.changed, [(1, None), (2, Some((Some(Reason::Repeat), true)))]);
        assert!(unpack_cell(&patch.added).eq([d, a]) && patch.apply(older.into_iter()).eq(newer));
        assert!(Patch::between(older.into_iter(), older.into_iter()).is_none());
    }
}
