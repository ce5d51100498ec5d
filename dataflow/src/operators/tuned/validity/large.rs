//! Maintains the verdicts in large cells, whose clicks stay on disk as [separate entries](crate::store::large_cells).
//!
//! A step reads only the counters, the neighbours and the rate groups that its own clicks touch, each kind in one sorted
//! pass. Its memory therefore does not depend on the size of the cell.

use std::collections::BTreeMap;
use std::io;

use hashbrown::HashMap;

use super::cells::{CellKey, Cells};
use super::entries::{Pass, after};
use super::verdicts::{Change, Emit, Validity};
use crate::model::{OwnedRecord, RateKey, Record};
use crate::operators::tuned::cold::ColdState;
use crate::store::events::{Judged, cell_key};
use crate::store::large_cells::{
    MARKER, Verdict, click_key, counter_key, group_prefix, network, order, other_click_key, pack_click,
    pack_count, unpack_click, unpack_count, user_prefix,
};

/// A click whose verdict must be computed.
struct Pending {
    click: OwnedRecord,
    /// The verdict that the click is counted under, or `None` if it is being added.
    old: Option<Verdict>,
    /// Whether it is a repeat, or `None` if that may have changed.
    is_repeat: Option<bool>,
}

/// The pending clicks, by their [`click_key`].
type PendingClicks = BTreeMap<Vec<u8>, Pending>;

impl Validity {
    /// Applies and removes from the lists the changes that need a large cell. Every other cell that such a change needs
    /// is first made large too, so that no change spans both forms.
    pub(super) fn apply_to_large<'a>(
        &mut self,
        [added, removed]: [&mut Vec<Change<'a>>; 2],
        cold: &ColdState<Cells>,
        emit: &mut impl Emit,
    ) -> io::Result<()> {
        let (mut wanted, mut diffs) =
            (std::mem::take(&mut self.oversized), HashMap::<Record<'a>, i64>::new());
        loop {
            std::mem::take(&mut wanted).into_iter().try_for_each(|key| self.make_large(key, cold))?;
            let is_large = |key: &CellKey| self.cells.large.contains(key);
            for (clicks, diff) in [(&mut *added, 1), (&mut *removed, -1)] {
                for Change { click, .. } in
                    clicks.extract_if(.., |it| self.needs(it.click).any(|key| is_large(&key)))
                {
                    wanted.extend(self.needs(click).filter(|key| !is_large(key)));
                    *diffs.entry(click).or_default() += diff;
                }
            }
            if wanted.is_empty() {
                break;
            }
        }
        let (changed, mut pending) = self.replace_clicks(diffs, cold, emit)?;
        self.update_counters(&changed, &mut pending, cold)?;
        self.find_successors(&changed, &mut pending, cold)?;
        self.find_repeats(&mut pending, cold)?;
        self.judge(pending, cold, emit)
    }

    /// Turns a cell, which may be empty, into entries.
    fn make_large(&mut self, key: CellKey, cold: &ColdState<Cells>) -> io::Result<()> {
        let cell = self.cells.take(&key);
        let (patch, cells) = (self.cells.patches.remove(&key).unwrap_or_default(), &mut self.cells);
        let mut write = |clicks: &mut dyn Iterator<Item = Judged<'_>>| {
            for (click, invalid, is_repeat) in clicks {
                cells.put(click_key(click), pack_click(click, (invalid, is_repeat)));
                cells.put_user(click, network(click));
                for counter in RateKey::BOTH.into_iter().filter_map(|it| counter_key(click, it)) {
                    let count = cells.entries.get(&counter).map_or(0, |value| unpack_count(value));
                    cells.put(counter, pack_count(count + 1));
                }
            }
        };
        if cell.as_ref().is_none_or(|cell| cell.is_partial) {
            cold.cells(vec![key.clone()], |_, older| write(&mut patch.apply(older)))?;
        }
        cell.iter().for_each(|cell| write(&mut cell.judged()));
        self.cells.put(cell_key(key.0, &key.1), MARKER.to_vec());
        self.cells.large.insert(key);
        Ok(())
    }

    /// Retracts the clicks that are removed or resent, and makes pending those that are added or resent. Returns each
    /// change that this makes to the cell.
    fn replace_clicks<'a>(
        &mut self,
        diffs: HashMap<Record<'a>, i64>,
        cold: &ColdState<Cells>,
        emit: &mut impl Emit,
    ) -> io::Result<(Vec<(Record<'a>, i64)>, PendingClicks)> {
        let mut diffs: Vec<_> =
            diffs.into_iter().map(|(click, diff)| (click_key(click), click, diff)).collect();
        diffs.sort_unstable();
        let (mut pass, mut changed) = (Pass::new(&self.cells, cold), Vec::new());
        for (key, click, diff) in diffs {
            // A diff of zero is a click that is resent, or else one that came and went within the step.
            let value = if diff > 0 { Vec::new() } else { pass.get(&key)? };
            let stored = (!value.is_empty()).then(|| unpack_click(&value)).filter(|(it, _)| *it == click);
            assert!(diff >= 0 || stored.is_some(), "a click is removed only after it was added");
            if let Some((_, (invalid, _))) = stored {
                emit(click, invalid, -1);
                changed.push((click, -1));
            }
            changed.extend((diff + i64::from(stored.is_some()) > 0).then_some((click, 1)));
        }
        drop(pass);
        // Removals go first, because two versions of a click may have the same keys.
        changed.sort_by_key(|(_, diff)| *diff);
        let mut pending = PendingClicks::new();
        for &(click, diff) in &changed {
            self.cells.put_user(click, if diff > 0 { network(click) } else { Vec::new() });
            if diff > 0 {
                pending.insert(
                    click_key(click),
                    Pending { click: click.to_owned(), old: None, is_repeat: None },
                );
            } else {
                self.cells.put(click_key(click), Vec::new());
            }
        }
        Ok((changed, pending))
    }

    /// Updates the counts by address and by subnet, and makes pending the clicks of each group that crosses its limit.
    fn update_counters(
        &mut self,
        changed: &[(Record<'_>, i64)],
        pending: &mut PendingClicks,
        cold: &ColdState<Cells>,
    ) -> io::Result<()> {
        let mut counters = BTreeMap::new();
        for (&(click, diff), rate_key) in changed.iter().flat_map(|it| RateKey::BOTH.map(|key| (it, key))) {
            let Some(key) = counter_key(click, rate_key) else { continue };
            counters.entry(key).or_insert((0, click, rate_key)).0 += diff;
        }
        let (mut pass, mut crossed) = (Pass::new(&self.cells, cold), [Vec::new(), Vec::new()]);
        for (key, (count, click, rate_key)) in &mut counters {
            let before = i64::from(unpack_count(&pass.get(key)?));
            *count += before;
            let limit =
                rate_key.limit(&self.policy.schedule.at(click.minute())).map(|it| i64::from(it.max(1)));
            if limit.is_some_and(|limit| (before >= limit) != (*count >= limit)) {
                crossed[*rate_key as usize].push(group_prefix(*click, *rate_key));
            }
        }
        for mut prefixes in crossed {
            prefixes.sort_unstable();
            pass = Pass::new(&self.cells, cold);
            for prefix in prefixes {
                let mut from = prefix.clone();
                while let Some((key, value)) = pass.first(&prefix, from)? {
                    let (click, old) = unpack_click(&value);
                    from = after(&key);
                    let member = Pending { click: click.to_owned(), old: Some(old), is_repeat: Some(old.1) };
                    pending.entry(key).or_insert(member);
                }
            }
        }
        drop(pass);
        counters.into_iter().for_each(|(key, (count, ..))| self.cells.put(key, pack_count(count as u32)));
        Ok(())
    }

    /// Makes pending the next click by the user of each changed click, since it may have become a repeat or ceased to be.
    fn find_successors(
        &self,
        changed: &[(Record<'_>, i64)],
        pending: &mut PendingClicks,
        cold: &ColdState<Cells>,
    ) -> io::Result<()> {
        let mut searches = Vec::new();
        for &(click, _) in changed.iter().filter(|(click, _)| !click.visitor().user.is_empty()) {
            let (minute, prefix) = (click.minute(), user_prefix(click.minute(), click));
            if self.policy.schedule.at(minute).repeat_ms.is_some() {
                searches.push(([&prefix[..], &after(&order(click))].concat(), prefix, minute, click));
            }
            if self.edges(click)[1] {
                searches.push((
                    user_prefix(minute + 1, click),
                    user_prefix(minute + 1, click),
                    minute + 1,
                    click,
                ));
            }
        }
        searches.sort_unstable();
        let (mut pass, mut keys) = (Pass::new(&self.cells, cold), Vec::new());
        for (from, prefix, minute, click) in searches {
            let found = pass.first(&prefix, from)?;
            keys.extend(
                found.map(|(key, network)| other_click_key(minute, click, &network, &key[prefix.len()..])),
            );
        }
        keys.sort_unstable();
        pass = Pass::new(&self.cells, cold);
        for key in keys {
            if let Some(known) = pending.get_mut(&key) {
                known.is_repeat = None;
                continue;
            }
            let value = pass.get(&key)?;
            let (click, old) = unpack_click(&value);
            pending.insert(key, Pending { click: click.to_owned(), old: Some(old), is_repeat: None });
        }
        Ok(())
    }

    /// Decides for each pending click that needs it whether its user clicked within the window before it.
    fn find_repeats(&self, pending: &mut PendingClicks, cold: &ColdState<Cells>) -> io::Result<()> {
        let (mut undecided, mut searches) = (Vec::new(), Vec::new());
        for Pending { click, is_repeat, .. } in pending.values_mut().filter(|it| it.is_repeat.is_none()) {
            let (click, index) = (click.record(), undecided.len());
            undecided.push(is_repeat.insert(false));
            let window_ms = self.policy.schedule.at(click.minute()).repeat_window_ms();
            let Some(window_ms) = window_ms.filter(|_| !click.visitor().user.is_empty()) else { continue };
            let mut search = |minute, from_ms: i64, until: Vec<u8>| {
                let prefix = user_prefix(minute, click);
                searches.push((
                    [&prefix[..], &(from_ms as u16).to_be_bytes()].concat(),
                    prefix,
                    until,
                    index,
                ));
            };
            let from_ms = click.ts_ms() % 60_000 - window_ms;
            search(click.minute(), from_ms.max(0), order(click));
            if self.edges(click)[0] {
                search(click.minute() - 1, from_ms + 60_000, vec![u8::MAX]);
            }
        }
        searches.sort_unstable();
        let mut pass = Pass::new(&self.cells, cold);
        for (from, prefix, until, index) in searches {
            *undecided[index] |=
                pass.first(&prefix, from)?.is_some_and(|(key, _)| key[prefix.len()..] < until[..]);
        }
        Ok(())
    }

    /// Computes, stores and emits the verdict of each pending click.
    fn judge(
        &mut self,
        pending: PendingClicks,
        cold: &ColdState<Cells>,
        emit: &mut impl Emit,
    ) -> io::Result<()> {
        let keys =
            pending.values().flat_map(|it| RateKey::BOTH.map(|key| counter_key(it.click.record(), key)));
        let mut counts: BTreeMap<_, _> = keys.flatten().map(|key| (key, 0)).collect();
        let mut pass = Pass::new(&self.cells, cold);
        for (key, count) in &mut counts {
            *count = unpack_count(&pass.get(key)?);
        }
        drop(pass);
        for (key, Pending { click, old, is_repeat }) in pending {
            let (click, is_repeat) = (click.record(), is_repeat == Some(true));
            let rate_counts = RateKey::BOTH.map(|it| counter_key(click, it).map_or(0, |key| counts[&key]));
            let rules = self.policy.schedule.at(click.minute());
            let invalid = self.policy.reason(&rules, &click.visitor(), click.ts_ms(), rate_counts, is_repeat);
            if old.map(|(old, _)| old) != Some(invalid) {
                old.iter().for_each(|(old, _)| emit(click, *old, -1));
                emit(click, invalid, 1);
            }
            if old != Some((invalid, is_repeat)) {
                self.cells.put(key, pack_click(click, (invalid, is_repeat)));
            }
        }
        Ok(())
    }
}
