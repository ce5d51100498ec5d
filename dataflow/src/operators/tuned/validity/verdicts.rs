//! Maintains each click's verdict incrementally as clicks are added and removed.
//!
//! A click affects only its user's next click and, if it moves their count across a rate limit, the clicks that share
//! its address or subnet. Only those are evaluated again, so a flood takes time linear in its number of clicks.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use hashbrown::HashSet;

use super::cell::{CLICK_BYTES, Cell};
use super::cells::{CellKey, Cells};
use super::sketch::Sketches;
use crate::model::{LOOKAHEAD, Labels, Policy, RateKey, Reason, Record, Records, Rules, Visitor};
use crate::operators::tuned::cold::ColdState;
use crate::operators::tuned::paged::{Page, PagedChanges, into_page};
use crate::store::events::Judged;

/// The approximate memory overhead of a cell.
pub(super) const CELL_BYTES: usize = 400;
/// The memory that the sketches may take however little there is.
const LEAST_SKETCH_BYTES: usize = 1 << 16;
/// A cell of a few clicks is never made large, however little memory there is.
const LEAST_LARGE_BYTES: usize = 3000;

/// The addition or removal of a click.
#[derive(Clone, Copy)]
pub(super) struct Change<'a> {
    /// 32 bits of the ad's hash, then the low 32 bits of the time. Sorting by it groups an ad's clicks in time order.
    sort_key: u64,
    pub(super) click: Record<'a>,
    /// The page that the click lies in if it is added, or `None` if it is removed.
    page: Option<&'a Page>,
}

/// A callback that receives a click, its verdict, and a diff of +1 or −1.
pub(super) trait Emit: FnMut(Record<'_>, Option<Reason>, i64) {}
impl<F: FnMut(Record<'_>, Option<Reason>, i64)> Emit for F {}

/// The live state of the validity operator on one worker.
#[derive(Default)]
pub(crate) struct Validity {
    /// The policy in force. A step sets it before processing any click, and dedup resends the clicks it could affect.
    pub(super) policy: Arc<Policy>,
    pub(super) cells: Cells,
    pub(super) sketches: Sketches,
    /// The approximate memory of the clicks in `cells`.
    pub(super) click_bytes: usize,
    /// The approximate memory of the cold cells that this step has loaded to keep until the next freeze.
    pub(super) recalled_bytes: usize,
    pub(super) max_recalled_bytes: Option<usize>,
    /// The cells that have outgrown [`Self::max_cell_bytes`], and are made large before the next changes are applied.
    pub(super) oversized: BTreeSet<CellKey>,
    pub(super) hasher: foldhash::quality::RandomState,
}

impl Validity {
    pub(super) fn new(policy: Arc<Policy>, max_recalled_bytes: usize) -> Self {
        Self { policy, max_recalled_bytes: Some(max_recalled_bytes), ..Self::default() }
    }

    /// Returns the size beyond which a cell is no longer loaded whole.
    pub(super) fn max_cell_bytes(&self) -> usize {
        self.max_recalled_bytes.map_or(usize::MAX, |bytes| bytes.max(LEAST_LARGE_BYTES))
    }

    pub(super) fn begin_step(&mut self) {
        self.recalled_bytes = 0;
    }

    /// Applies the additions and then the removals in `changes`, and passes every change of a verdict to `emit`.
    pub(super) fn apply(
        &mut self,
        parcels: &[PagedChanges],
        cold: &ColdState<Cells>,
        mut emit: impl Emit,
    ) -> io::Result<()> {
        let pages = Vec::from_iter(parcels.iter().map(|parcel| Page::new(parcel.page.clone())));
        let (mut new, mut removed, mut last_minute) = (Vec::new(), Vec::new(), None);
        new.reserve_exact(parcels.iter().map(|parcel| parcel.added.len()).sum());
        for (parcel, page) in parcels.iter().zip(&pages) {
            for click in parcel.added() {
                let minute = click.minute();
                if last_minute.replace(minute) != Some(minute) {
                    (minute.saturating_sub(1)..=minute + 1)
                        .try_for_each(|it| self.sketches.start(it, cold))?;
                }
                self.click_bytes += if parcel.is_shared { 0 } else { click.0.len() };
                new.push(self.change_of(click, Some(page)));
            }
            removed.extend(parcel.removed.iter().map(|click| self.change_of(click, None)));
        }
        new.sort_unstable_by_key(|change| change.sort_key);
        removed.sort_unstable_by_key(|change| change.sort_key);
        let mut added = self.add_without_loading(&new, &removed, cold, &mut emit);

        let left = self.recall(added.iter().chain(&removed).map(|change| change.click), cold)?;
        if !(self.oversized.is_empty() && self.cells.large.is_empty()) {
            self.apply_to_large([&mut added, &mut removed], cold, &mut emit)?;
        }
        let (mut changes, mut waiting) = (added, Vec::new());
        changes.append(&mut removed);
        if !left.is_empty() {
            waiting
                .extend(changes.extract_if(.., |it| self.needs(it.click).any(|key| left.contains_key(&key))));
        }
        for batch in changes.chunks(LOOKAHEAD) {
            self.prefetch(batch);
            batch.iter().for_each(|change| self.change(*change, false, &mut emit));
        }
        // The sort must be stable, so that a click is still added before it is removed.
        waiting.sort_by_key(|change| change.sort_key);
        self.visit(&waiting, &left, cold, &mut emit)
    }

    /// Adds those of the `new` clicks that need no frozen or sealed cell, and returns the others.
    fn add_without_loading<'a>(
        &mut self,
        new: &[Change<'a>],
        removed: &[Change<'a>],
        cold: &ColdState<Cells>,
        emit: &mut impl Emit,
    ) -> Vec<Change<'a>> {
        // A click that replaces another waits for its cell to take its final form, since a large cell cannot hold both.
        let shrinking: HashSet<_> = removed.iter().map(|it| (it.click.minute(), it.click.ad())).collect();
        let is_replacing =
            |click: Record<'a>| !shrinking.is_empty() && shrinking.contains(&(click.minute(), click.ad()));
        let mut others = Vec::new();
        for batch in new.chunks(LOOKAHEAD) {
            self.prefetch(batch);
            for &change in batch {
                if !is_replacing(change.click) && self.needs_no_more(change.click, cold) {
                    self.change(change, true, emit);
                } else {
                    others.push(change);
                }
            }
        }
        others
    }

    pub(super) fn freeze(&mut self) -> Cells {
        self.click_bytes = 0;
        let max_bytes = (self.max_cell_bytes() / 2).saturating_mul(3).max(LEAST_SKETCH_BYTES);
        self.sketches.add(&self.cells, &self.hasher, max_bytes);
        std::mem::take(&mut self.cells)
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.click_bytes + self.cells.entry_bytes + self.cells.len() * CELL_BYTES
    }

    #[inline]
    fn change_of<'a>(&self, click: Record<'a>, page: Option<&'a Page>) -> Change<'a> {
        Change {
            sort_key: self.hasher.hash_one(click.ad()) << 32 | u64::from(click.ts_ms() as u32),
            click,
            page,
        }
    }

    /// Reads the cells that the changes need, one right after another, so that their cache misses overlap.
    #[inline]
    fn prefetch(&self, changes: &[Change<'_>]) {
        let touch = |&Change { click, .. }: &Change<'_>| {
            let (minute, ad) = (click.minute(), Labels::from_joined(click.ad()));
            let earlier = self.edges(click)[0].then(|| self.cells.get(minute - 1, &ad)).flatten();
            self.cells.get(minute, &ad).map_or(0, Cell::touch) ^ earlier.map_or(0, Cell::touch)
        };
        std::hint::black_box(changes.iter().map(touch).fold(0, |seen, it| seen ^ it));
    }

    /// Adds or removes one click, and emits its verdict and the changes to other clicks' verdicts. Any cold cells that
    /// the click needs must already be loaded. If the click starts a cell, `is_partial` says whether older clicks may exist.
    pub(super) fn change(
        &mut self,
        Change { click, page, .. }: Change<'_>,
        is_partial: bool,
        emit: &mut impl Emit,
    ) {
        let is_added = page.is_some();
        self.click_bytes += usize::from(is_added) * CLICK_BYTES;
        let (minute, ad, visitor) = (click.minute(), Labels::from_joined(click.ad()), click.visitor());
        let user = visitor.user;
        let (rules, ts_ms) = (self.policy.schedule.at(minute), click.ts_ms());
        let [looks_back, looks_ahead] = if user.is_empty() { [false; 2] } else { self.edges(click) };
        let earlier = looks_back.then(|| self.cells.get(minute - 1, &ad)).flatten();
        let earlier_ms = earlier.and_then(|cell| Some(cell.record(cell.ends(user, &self.hasher)?.1).ts_ms()));

        let max_cell_bytes = self.max_cell_bytes();
        let Self { policy, hasher, .. } = self;
        let cell = self
            .cells
            .by_minute
            .entry(minute)
            .or_default()
            .entry(ad.clone())
            .or_insert_with(|| Cell::new(is_partial));
        let (number, sizes) = match page {
            Some(page) => cell.add((click, page), &visitor, &rules, hasher),
            None => cell.remove(click, hasher),
        };
        if cell.size_bytes > max_cell_bytes {
            self.oversized.insert((minute, ad.clone()));
        }
        let (before, after) = cell.neighbours(number);
        let before_ms = before.map(|before| cell.record(before).ts_ms()).or(earlier_ms);
        // The time of the click that precedes the user's next click after this change.
        let previous_ms = if is_added { Some(ts_ms) } else { before_ms };
        let mut evaluator = CellEvaluator { cell, rules, policy, hasher };

        if is_added {
            evaluator.cell.clicks[number as usize].is_repeat = is_repeat(&rules, before_ms, ts_ms);
            evaluator.cell.clicks[number as usize].invalid =
                evaluator.verdict(number, &visitor, ts_ms, sizes);
        }
        emit(click, evaluator.cell.clicks[number as usize].invalid, if is_added { 1 } else { -1 });
        for rate_key in RateKey::BOTH {
            if rate_key.limit(&rules) == Some(sizes[rate_key as usize] + u32::from(!is_added)) {
                evaluator
                    .cell
                    .rate_key(rate_key, number, hasher)
                    .into_iter()
                    .for_each(|member| evaluator.judge_again(member, emit));
            }
        }
        if let Some(after) = after {
            evaluator.follow(after, previous_ms, emit);
        }
        if !is_added && cell.is_sparse() {
            *cell = restore(cell.judged(), &rules, hasher);
        }
        if after.is_none()
            && looks_ahead
            && let Some(cell) = self.cells.get_mut(minute + 1, &ad)
            && let Some((first, _)) = cell.ends(user, hasher)
        {
            CellEvaluator { cell, rules: policy.schedule.at(minute + 1), policy, hasher }.follow(
                first,
                previous_ms,
                emit,
            );
        }
    }

    /// Returns whether the `repeat` window can link `click` to a click in the previous minute, and to one in the next.
    #[inline]
    pub(super) fn edges(&self, click: Record<'_>) -> [bool; 2] {
        let (minute, into_ms) = (click.minute(), click.ts_ms() % 60_000);
        let window_ms = |minute| self.policy.schedule.at(minute).repeat_window_ms().unwrap_or(-1);
        [minute > 0 && into_ms < window_ms(minute), 60_000 - into_ms <= window_ms(minute + 1)]
    }
}

/// A cell, with the rules and policy needed to compute the verdicts of its clicks.
struct CellEvaluator<'a> {
    cell: &'a mut Cell,
    rules: Rules,
    policy: &'a Policy,
    hasher: &'a foldhash::quality::RandomState,
}

impl CellEvaluator<'_> {
    #[inline]
    fn verdict(
        &self,
        number: u32,
        visitor: &Visitor<'_>,
        ts_ms: i64,
        rate_counts: [u32; 2],
    ) -> Option<Reason> {
        self.policy.reason(
            &self.rules,
            visitor,
            ts_ms,
            rate_counts,
            self.cell.clicks[number as usize].is_repeat,
        )
    }

    /// Recomputes a click's verdict. If it changed, emits a retraction of the old verdict and an addition of the new
    /// one.
    fn judge_again(&mut self, number: u32, emit: &mut impl Emit) {
        let click = self.cell.record(number);
        let verdict =
            self.verdict(number, &click.visitor(), click.ts_ms(), self.cell.rate_counts(number, self.hasher));
        let old = std::mem::replace(&mut self.cell.clicks[number as usize].invalid, verdict);
        if old != verdict {
            emit(self.cell.record(number), old, -1);
            emit(self.cell.record(number), verdict, 1);
        }
    }

    /// Updates a click's repeat flag and verdict, given that its user's previous click is at `previous_ms`.
    fn follow(&mut self, number: u32, previous_ms: Option<i64>, emit: &mut impl Emit) {
        let is_repeat = is_repeat(&self.rules, previous_ms, self.cell.record(number).ts_ms());
        if std::mem::replace(&mut self.cell.clicks[number as usize].is_repeat, is_repeat) != is_repeat {
            self.judge_again(number, emit);
        }
    }
}

fn is_repeat(rules: &Rules, previous_ms: Option<i64>, ts_ms: i64) -> bool {
    previous_ms
        .zip(rules.repeat_window_ms())
        .is_some_and(|(previous_ms, window_ms)| ts_ms - previous_ms <= window_ms)
}

/// Builds a cell from clicks whose verdicts are already known, and copies them into a page of its own.
pub(super) fn restore<'a>(
    clicks: impl Iterator<Item = Judged<'a>>,
    rules: &Rules,
    hasher: &foldhash::quality::RandomState,
) -> Cell {
    let (mut records, mut cell) = (Records::default(), Cell::default());
    let verdicts = Vec::from_iter(clicks.map(|(click, invalid, is_repeat)| {
        records.push_record(click);
        (invalid, is_repeat)
    }));
    let page = Page::new(into_page(records));
    for (click, (invalid, is_repeat)) in page.records().zip(verdicts) {
        let number = cell.add((click, &page), &click.visitor(), rules, hasher).0 as usize;
        (cell.clicks[number].invalid, cell.clicks[number].is_repeat) = (invalid, is_repeat);
    }
    cell
}
