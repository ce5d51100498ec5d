//! The cells that have been read or changed since a freeze: whole, or as patches to older ones.

use std::collections::BTreeMap;
use std::io;

use hashbrown::HashMap;

use super::cell::Cell;
use crate::model::{Labels, Minute, Reason};
use crate::operators::tuned::cold::ColdState;
use crate::store::events::{self, Judged, pack_cell, unpack_cell};

/// A minute and an ad.
pub(crate) type CellKey = (Minute, Labels);

/// No cell is in both.
#[derive(Default)]
pub(crate) struct Cells {
    pub(crate) whole: BTreeMap<Minute, HashMap<Labels, Cell>>,
    /// Each is to an older cell that has clicks.
    pub(crate) patches: BTreeMap<CellKey, Patch>,
}

impl Cells {
    pub(crate) fn len(&self) -> usize {
        self.whole.values().map(HashMap::len).sum::<usize>() + self.patches.len()
    }

    #[inline]
    pub(super) fn get(&self, minute: Minute, ad: &Labels) -> Option<&Cell> {
        self.whole.get(&minute)?.get(ad)
    }
}

impl ColdState<Cells> {
    /// Visits the clicks of each of these cells that there is. They are sorted.
    pub(super) fn cells(
        &self,
        mut wanted: Vec<CellKey>,
        mut visit: impl FnMut(&CellKey, &mut dyn Iterator<Item = Judged<'_>>),
    ) -> io::Result<()> {
        if let Some(frozen) = &self.frozen {
            wanted.retain(|key| {
                frozen.get(key.0, &key.1).inspect(|cell| visit(key, &mut cell.judged())).is_none()
            });
        }
        let Some(store) = &self.store else { return Ok(()) };
        events::cells(&**store, &wanted, |index, clicks| {
            let key = &wanted[index];
            match self.frozen.as_ref().and_then(|frozen| frozen.patches.get(key)) {
                Some(patch) => visit(key, &mut patch.apply(clicks)),
                None => visit(key, clicks),
            }
            Ok(())
        })
    }
}

/// Why a click is invalid, and whether it is a repeat.
type Verdict = (Option<Reason>, bool);

/// How a cell differs from an older one. A late click for a busy ad then takes the memory of one click.
#[derive(Default)]
pub(crate) struct Patch {
    /// By place in the older cell, rising: a click's new verdict, or none if it is gone.
    changed: Vec<(usize, Option<Verdict>)>,
    added: Vec<u8>,
}

impl Patch {
    /// `None` if they are the same. It is small when the clicks that stay keep their order, as in a cell.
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
    use crate::model::Record;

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
