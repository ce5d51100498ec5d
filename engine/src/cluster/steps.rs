//! Splits a large epoch into steps of the dataflow, and adds up what the steps give.
//!
//! State can be sealed between two steps, so an epoch that is split needs no more memory than a small one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use clicktally_dataflow::{ALL_TIME, Correction, Counts, Diagnostic, Findings, Input, Minute, Output};

/// Returns the inputs of an epoch's steps, each with at most `max_rows` rows of corrections.
///
/// A change of the rules or the blocks comes first and alone, so that the dataflow may take many steps over it. Reverts
/// come before the corrections that replace them.
pub(super) fn split(mut input: Input, max_rows: usize) -> Box<dyn ExactSizeIterator<Item = Input>> {
    let all = || input.reverted.iter().chain(&input.applied).map(|(_, correction)| correction);
    let (rows, has_blocks) =
        (all().map(|it| rows_of(it)).sum::<usize>(), all().any(|it| !it.blocks.is_empty()));
    if rows <= max_rows && !has_blocks && input.rules.is_empty() {
        return Box::new([input].into_iter());
    }
    let policy = Input { clock: input.clock, ..input.for_others() };
    let events = Some(Input { events: std::mem::take(&mut input.events), ..Input::default() });
    let mut parts = Vec::new();
    for (corrections, is_revert) in [(input.reverted, true), (input.applied, false)] {
        for (number, correction) in corrections {
            let starts = (0..rows_of(&correction)).step_by(max_rows);
            parts.extend(starts.map(|start| (is_revert, number, Arc::clone(&correction), start)));
        }
    }
    let first = Vec::from_iter([policy].into_iter().chain(events.filter(|it| !it.events.is_empty())));
    let steps = 0..first.len() + parts.len();
    let (mut first, mut parts) = (first.into_iter(), parts.into_iter());
    // The rows of a part are copied only when its step is due.
    Box::new(steps.map(move |_| {
        first.next().unwrap_or_else(|| {
            let (is_revert, number, correction, start) = parts.next().expect("the steps were counted");
            let part = vec![(number, Arc::new(part_of(&correction, start, max_rows)))];
            if is_revert {
                Input { reverted: part, ..Input::default() }
            } else {
                Input { applied: part, ..Input::default() }
            }
        })
    }))
}

fn rows_of(correction: &Correction) -> usize {
    correction.actions.len() + correction.adjustments.len()
}

/// Returns up to `rows` rows from `start` on, counting the actions first and then the adjustments.
fn part_of(Correction { actions, adjustments, .. }: &Correction, start: usize, rows: usize) -> Correction {
    let taken: Vec<_> = actions.iter().skip(start).take(rows).cloned().collect();
    let adjustments = adjustments.iter().skip(start.saturating_sub(actions.len())).take(rows - taken.len());
    Correction { actions: taken, adjustments: adjustments.cloned().collect(), ..Correction::default() }
}

/// The combined output of an epoch's steps so far.
#[derive(Default)]
pub(super) struct Sum {
    /// The counts and the top lists after the latest step.
    pub(super) latest: Output,
    pub(super) changes: Counts,
    /// Whether `changes` was given up because it outgrew its memory.
    pub(super) has_overflowed: bool,
    pub(super) minutes: BTreeSet<Minute>,
    pub(super) diagnostics: BTreeMap<Diagnostic, i64>,
    pub(super) findings: Findings,
    steps: usize,
}

impl Sum {
    /// Adds a step. The changes of a single step are always kept, and those of several while they fit in `max_bytes`.
    pub(super) fn add(
        &mut self,
        mut step: Output,
        minutes: BTreeSet<Minute>,
        findings: Findings,
        max_bytes: usize,
    ) {
        self.steps += 1;
        self.changes.add(&std::mem::take(&mut step.changes), ALL_TIME);
        self.has_overflowed |= self.steps > 1 && self.changes.size_bytes() > max_bytes;
        if self.has_overflowed {
            self.changes = Counts::default();
        }
        self.minutes.extend(minutes);
        for (diagnostic, diff) in std::mem::take(&mut step.notes) {
            *self.diagnostics.entry(diagnostic).or_default() += diff;
        }
        self.findings.merge(findings);
        self.latest = step;
    }

    /// Returns the epoch's changes. If they have overflowed, they are the counts minus those `before` the epoch, which
    /// takes no memory of its own because both are on disk.
    pub(super) fn take_changes(&mut self, before: &Counts) -> Counts {
        if let Some((first, last)) =
            self.minutes.first().zip(self.minutes.last()).filter(|_| self.has_overflowed)
        {
            self.changes.add(&self.latest.counts, *first..last + 1);
            self.changes.subtract(before, *first..last + 1);
        }
        std::mem::take(&mut self.changes)
    }
}
