//! The reference plan with faster operators in place of the stock ones. Diffs still go in and come out,
//! and the counts are still an arrangement.
//!
//! ```text
//! events ──┐ by id           ┌────────────────→ combine ─┐ by ad
//! rulings ─┴──────→ distinct ┴─by ad─→ judge, combine ───┼──────→ counts → top
//!                                          adjustments ──┘
//! ```

mod cell;
mod cells;
mod combine;
mod distinct;
mod generation;
mod ids;
mod judge;
mod older;
mod route;
mod slots;
mod standings;
mod top;
mod winners;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use self::cells::Cells;
pub(crate) use self::generation::Generation;
pub(crate) use self::route::owner;

use self::combine::combine;
use self::distinct::{Distinct, distinct};
use self::ids::{Emitter, Ids};
use self::judge::Judge;
use self::older::Older;
use crate::arrangement::{Time, arrange};
use crate::graph::{Base, Products, Scan, Sources, State};

use crate::correction::decide;
use crate::store::events::Known;
use crate::tally::Grouper;
use crate::{Key, Memo, Options, OwnedRecord, Record, Records};

pub(crate) fn build<'scope>(sources: Sources<'scope>, options: &Options, memo: &Memo) -> Products<'scope> {
    let scope = sources.events.scope();
    let memory = Rc::new(RefCell::new(Memory {
        ids: Ids { output: Emitter::new(Arc::clone(&memo.policy), memo.horizon), ..Ids::default() },
        judge: Judge::new(options.recalled_bytes / options.workers.max(1)),
        older: Older { place: (scope.index(), scope.peers()), ..Older::default() },
        failure: None,
    }));
    let Distinct { unjudged, judged, notes } =
        distinct(sources.events, sources.rulings, sources.revisions, Rc::clone(&memory));

    let grouper = Grouper::new(&options.dimensions);
    let unjudged = combine(unjudged, grouper.clone(), |changes, sums| {
        changes.iter().flat_map(|it| it.added.iter()).for_each(|event| sums.add(event, None, 1));
        changes.iter().flat_map(|it| it.removed.iter()).for_each(|event| sums.add(event, None, -1));
    });
    let shared = Rc::clone(&memory);
    let judged = combine(route::route(judged, |click| click.ad()), grouper, move |changes, sums| {
        shared.borrow_mut().run(|_, judge, older| {
            judge.apply(changes, older, |click, invalid, diff| sums.add(click, invalid, diff))
        });
    });

    let counts = arrange(unjudged.concat(judged).concat(sources.adjustments));
    let rankings = options.rankings.iter().cloned();
    let leaders = rankings
        .map(|ranking| top::top(counts.clone(), sources.clock.clone(), ranking, Rc::clone(&memory)))
        .collect();
    Products { counts, leaders, notes, state: memory }
}

/// One worker's operator state, and what lies under it.
struct Memory {
    ids: Ids,
    judge: Judge,
    older: Older,
    failure: Option<io::Error>,
}

impl Memory {
    /// An operator cannot fail, so the first error is kept for the end of the step, and the rest is skipped.
    fn run(&mut self, work: impl FnOnce(&mut Ids, &mut Judge, &Older) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = work(&mut self.ids, &mut self.judge, &self.older).err();
        }
    }
}

impl State for Memory {
    fn begin(&mut self, memo: &Memo) {
        self.judge.begin(Arc::clone(&memo.policy));
        self.ids.output.horizon = memo.horizon;
    }

    fn complete(&mut self, _: Time) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn scan(&mut self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()> {
        self.older.scan(&self.ids.live, scan, visit)
    }

    fn find(&mut self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let ((index, peers), live) = (self.older.place, &self.ids.live);
        let own = keys.iter().filter(|key| owner(key.bytes(), peers) == index);
        let (newer, older): (Vec<_>, Vec<_>) = own.partition(|key| live.has(key.bytes()));
        let recalled = self
            .older
            .recall(&Vec::from_iter(older.iter().map(|key| key.bytes())), self.ids.output.horizon)?;
        let newer = newer.into_iter().filter_map(|key| Some((key, live.get(key.bytes())?)));
        let mut found = Records::default();
        for (key, Known { winner, rulings, .. }) in
            newer.chain(recalled.into_iter().map(|(at, known)| (older[at], known)))
        {
            let event = decide(key, winner.as_ref().map(OwnedRecord::record), rulings.iter().flatten(), drop);
            event.or(winner).iter().for_each(|event| found.push_record(event.record()));
        }
        Ok(found)
    }

    fn size_bytes(&self) -> usize {
        self.ids.live.size_bytes() + self.judge.size_bytes()
    }

    fn freeze(&mut self) -> Option<(Arc<Generation>, Arc<Cells>)> {
        let frozen = (Arc::new(std::mem::take(&mut self.ids.live)), Arc::new(self.judge.freeze()));
        assert!(
            self.older.frozen.replace(frozen.clone()).is_none(),
            "the state before is still being sealed"
        );
        Some(frozen)
    }

    fn rebase(&mut self, base: Base) {
        self.older.frozen.take_if(|_| !base.has_frozen);
        self.older.base = base;
    }
}
