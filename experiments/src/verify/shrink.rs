//! Shrinks a failing input by removing every epoch and row that the failure does not need.

use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::Records;

use crate::scenario::{Epoch, Script, Then};

pub(super) fn shrink(mut script: Script, fails: impl Fn(&Script) -> bool) -> Script {
    loop {
        let before = (script.epochs.len(), script.rows());
        let mut attempt = |change: &dyn Fn(&mut Script)| {
            let mut smaller = script.clone();
            change(&mut smaller);
            fails(&smaller).then(|| script = smaller).is_some()
        };
        attempt(&|script| (script.workers, script.serialize) = (1, false));
        attempt(&|script| script.epochs.iter_mut().for_each(|epoch| epoch.then = Then::Nothing));
        for range in ranges(before.0) {
            attempt(&|script| {
                drop(
                    script
                        .epochs
                        .drain(range.start.min(script.epochs.len())..range.end.min(script.epochs.len())),
                )
            });
        }
        for range in ranges(script.rows()) {
            let mut smaller = script.clone();
            let mut row = 0..;
            smaller
                .epochs
                .iter_mut()
                .for_each(|epoch| retain(epoch, || row.next().is_some_and(|row| !range.contains(&row))));
            if smaller.rows() < script.rows() && fails(&smaller) {
                script = smaller;
            }
        }
        if before == (script.epochs.len(), script.rows()) {
            return script;
        }
    }
}

/// Returns the ranges to try removing: halves, then quarters, and so on down to single items. Ranges of one size run
/// from the end backwards, so that removing one does not shift the rest.
fn ranges(items: usize) -> impl Iterator<Item = Range<usize>> {
    let sizes =
        std::iter::successors(Some(items.div_ceil(2).max(1)), |size| (*size > 1).then(|| size.div_ceil(2)));
    sizes.flat_map(move |size| (0..items).step_by(size).rev().map(move |start| start..start + size))
}

/// Calls `keep` once for each row of an epoch, as `Script::rows` counts them, and removes the rows that it rejects.
fn retain(epoch: &mut Epoch, mut keep: impl FnMut() -> bool) {
    epoch.events.iter_mut().for_each(|records| *records = records.iter().filter(|_| keep()).collect());
    if let Some(correction) = epoch.applied.as_mut().map(|(_, correction)| Arc::make_mut(correction)) {
        correction.actions.retain(|_| keep());
        correction.adjustments.retain(|_| keep());
        correction.blocks.retain(|_| keep());
    }
    epoch.applied.take_if(|(_, correction)| **correction == Default::default());
    epoch.reverted.take_if(|_| !keep());
    epoch.rules.take_if(|_| !keep());
    epoch.extra_rules.take_if(|_| !keep());
    epoch.catalog.take_if(|_| !keep());
}

impl Script {
    /// Returns the size of the input: the number of events, correction rows, reverts, rule changes and catalogs.
    pub(super) fn rows(&self) -> usize {
        let of = |epoch: &Epoch| {
            let corrected =
                epoch.applied.iter().map(|(_, it)| it.actions.len() + it.adjustments.len() + it.blocks.len());
            epoch.events.iter().map(Records::len).chain(corrected).sum::<usize>()
                + usize::from(epoch.reverted.is_some())
                + usize::from(epoch.rules.is_some())
                + usize::from(epoch.extra_rules.is_some())
                + usize::from(epoch.catalog.is_some())
        };
        self.epochs.iter().map(of).sum()
    }
}
