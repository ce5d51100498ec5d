//! Loads the frozen or sealed cells (the clicks of one ad in one minute) that a step needs, within a memory limit.
//!
//! Most new clicks need none, as the [sketches](super::sketch) show. But a step's late clicks may touch the busiest
//! cells of all history. Cells beyond the limit are loaded only temporarily, a few at a time, and just their differences
//! are kept, as patches.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::cell::click_bytes;
use super::cells::{CellKey, Cells, Patch};
use super::sketch::OlderClicks;
use super::verdicts::{CELL_BYTES, Change, Emit, Validity, restore};
use crate::model::{Ip, Labels, RateKey, Record};
use crate::operators::tuned::cold::ColdState;
use crate::store::events::Judged;

/// [`Validity::visit`] adds no more cells to a batch once the batch has reached this size.
const VISIT_BYTES: usize = 1 << 20;

/// The cold cells that did not fit in the memory limit, each with its approximate size when loaded.
pub(super) type Left = BTreeMap<CellKey, usize>;

impl Validity {
    /// Returns the keys of the cells needed to evaluate `click`: its own, and those of the adjacent minutes that the
    /// `repeat` window reaches.
    pub(super) fn needs(&self, click: Record<'_>) -> impl Iterator<Item = CellKey> {
        let (minute, [looks_back, looks_ahead]) = (click.minute(), self.edges(click));
        let minutes = minute - u32::from(looks_back)..=minute + u32::from(looks_ahead);
        minutes.map(move |minute| (minute, Labels::from_joined(click.ad())))
    }

    /// Returns whether the cells that are in memory, whole or partial, are enough to add `click`.
    #[inline]
    pub(super) fn needs_no_more(&self, click: Record<'_>, older: &ColdState<Cells>) -> bool {
        let Cells { large, patches, .. } = &self.cells;
        let has_other_forms = !(large.is_empty() && patches.is_empty() && self.oversized.is_empty());
        if older.is_empty() && !has_other_forms {
            return true;
        }
        let visitor = click.visitor();
        let has_other_form =
            |key: &CellKey| large.contains(key) || patches.contains_key(key) || self.oversized.contains(key);
        self.needs(click).all(|key| {
            let is_unaffected = |older: OlderClicks<'_>| {
                !older.may_have_user(visitor.user)
                    && (key.0 != click.minute()
                        || older.size_bytes == 0
                        || self.has_room(&key, &older, visitor.ip))
            };
            !(has_other_forms && has_other_form(&key))
                && (self.sketches.get(key.0, &key.1, &self.hasher).is_some_and(is_unaffected)
                    || self.cells.get(key.0, &key.1).is_some_and(|cell| !cell.is_partial))
        })
    }

    /// Returns whether a cell with `older` clicks surely stays small, and below the rate limits, with a click from `ip`.
    #[inline]
    fn has_room(&self, (minute, ad): &CellKey, older: &OlderClicks<'_>, ip: Option<Ip<'_>>) -> bool {
        let (cell, older_count) = (self.cells.get(*minute, ad), older.rate_bound(ip));
        let stays_below_limits = || {
            let count = older_count + 1 + cell.map_or(0, |it| it.rate_bound(ip, &self.hasher)) as usize;
            let rules = self.policy.schedule.at(*minute);
            RateKey::BOTH.iter().filter_map(|it| it.limit(&rules)).all(|limit| count < limit as usize)
        };
        older.size_bytes + cell.map_or(0, |it| it.size_bytes) < self.max_cell_bytes()
            && (older_count == 0 || stays_below_limits())
    }

    /// Loads the cold cells that `clicks` need and keeps them until the next freeze. Returns the cells that did not fit
    /// in the step's memory limit.
    pub(super) fn recall<'a>(
        &mut self,
        clicks: impl Iterator<Item = Record<'a>>,
        older: &ColdState<Cells>,
    ) -> io::Result<Left> {
        let mut left = Left::new();
        if older.is_empty() {
            return Ok(left);
        }
        let needed = clicks.flat_map(|click| self.needs(click));
        let mut wanted: Vec<_> = needed
            .filter(|key| {
                self.cells.get(key.0, &key.1).is_none_or(|it| it.is_partial)
                    && !self.cells.large.contains(key)
            })
            .collect();
        wanted.sort_unstable();
        wanted.dedup();
        let partial =
            Vec::from_iter(wanted.iter().filter(|key| self.cells.get(key.0, &key.1).is_some()).cloned());
        let large = older.cells(wanted, |key, clicks| {
            // A partial cell is a patch that only adds clicks.
            let own = self.cells.take(key);
            let own_bytes = own.as_ref().map_or(0, |cell| cell.size_bytes);
            let patch = own.and_then(|cell| Patch::between(std::iter::empty(), cell.judged()));
            self.cells.patches.extend(patch.map(|patch| (key.clone(), patch)));
            let mut bytes = 0;
            let mut clicks = clicks.inspect(|(click, _, _)| bytes += click_bytes(*click)).peekable();
            // A patch needs an older click, so a cell that was emptied is always loaded.
            if self.max_recalled_bytes.is_none_or(|max| self.recalled_bytes <= max) || clicks.peek().is_none()
            {
                self.open(key, clicks);
                self.recalled_bytes += CELL_BYTES + bytes;
                self.click_bytes += bytes;
            } else {
                clicks.for_each(drop);
                left.insert(key.clone(), CELL_BYTES + bytes);
            }
            self.oversized.extend((bytes + own_bytes > self.max_cell_bytes()).then(|| key.clone()));
        })?;
        self.cells.large.extend(large);
        // The cells that are still partial have no older clicks.
        for (minute, ad) in partial {
            self.cells.get_mut(minute, &ad).into_iter().for_each(|cell| cell.is_partial = false);
        }
        Ok(left)
    }

    /// Applies the changes that need cells in `left`, loading those cells in batches and reducing them to patches
    /// afterwards.
    pub(super) fn visit(
        &mut self,
        changes: &[Change<'_>],
        left: &Left,
        older: &ColdState<Cells>,
        emit: &mut impl Emit,
    ) -> io::Result<()> {
        let (mut rest, mut open) = (changes, BTreeSet::<&CellKey>::new());
        while !rest.is_empty() {
            let (mut keys, mut bytes) = (BTreeSet::new(), 0);
            let fits = |Change { click, .. }: &&Change<'_>| {
                let is_full = bytes >= VISIT_BYTES;
                self.needs(*click).filter_map(|key| left.get_key_value(&key)).all(|(key, size)| {
                    if !is_full && keys.insert(key) {
                        bytes += size;
                    }
                    keys.contains(key)
                })
            };
            let changes;
            (changes, rest) = rest.split_at(rest.iter().take_while(fits).count());
            // Cells that both batches need stay loaded: the next minute's clicks may need this minute's cell again.
            older.cells(open.difference(&keys).copied().cloned().collect(), |key, it| self.close(key, it))?;
            older.cells(keys.difference(&open).copied().cloned().collect(), |key, it| self.open(key, it))?;
            changes.iter().for_each(|change| self.change(*change, false, emit));
            open = keys;
        }
        older.cells(open.into_iter().cloned().collect(), |key, clicks| self.close(key, clicks)).map(drop)
    }

    /// Builds a live cell from its cold clicks, `older`, and its patch if it has one.
    fn open<'a>(&mut self, key: &CellKey, older: impl Iterator<Item = Judged<'a>>) {
        let patch = self.cells.patches.remove(key).unwrap_or_default();
        let mut cell = restore(patch.apply(older), &self.policy.schedule.at(key.0), &self.hasher);
        cell.older = (cell.clicks.len() - patch.new_clicks().count()) as u32;
        self.cells.by_minute.entry(key.0).or_default().insert(key.1.clone(), cell);
    }

    /// Replaces a live cell with a patch against its cold clicks, `older`. An unchanged cell leaves no patch.
    fn close<'a>(&mut self, key: &CellKey, older: impl Iterator<Item = Judged<'a>>) {
        if let Some(patch) = self.cells.take(key).and_then(|cell| Patch::between(older, cell.judged())) {
            self.cells.patches.insert(key.clone(), patch);
        }
    }
}
