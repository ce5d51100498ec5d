//! The reference plan with faster operators in place of the stock ones. Diffs still go in and come out,
//! and the counts are still an arrangement.
//!
//! ```text
//! events ──┐ by id           ┌────────────────→ combine ─┐ by ad
//! rulings ─┴──────→ distinct ┴─by ad─→ judge, combine ───┼──────→ counts → top
//!                                          adjustments ──┘
//! ```

mod cell;
mod combine;
mod distinct;
mod ids;
mod judge;
mod route;
mod slots;
mod standings;
mod top;
mod winners;

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use self::route::owner;

use self::combine::combine;
use self::distinct::{Distinct, distinct};
use self::ids::Ids;
use self::judge::Judge;
use crate::arrangement::{Time, arrange};
use crate::graph::{Products, Sources, State};
use crate::policy::Policy;
use crate::tally::Grouper;
use crate::{Minute, Options, Record, Store};

pub(crate) fn build<'scope>(
    sources: Sources<'scope>,
    options: &Options,
    store: Box<dyn Store>,
) -> Products<'scope> {
    let memory =
        Rc::new(RefCell::new(Memory { ids: Ids::default(), judge: Judge::default(), store, failure: None }));
    let Distinct { unjudged, judged, notes } =
        distinct(sources.events, sources.rulings, sources.revisions, Rc::clone(&memory));

    let grouper = Grouper::new(&options.dimensions);
    let unjudged = combine(unjudged, grouper.clone(), |changes, sums| {
        changes.iter().flat_map(|it| it.added.iter()).for_each(|event| sums.add(event, None, 1));
        changes.iter().flat_map(|it| it.removed.iter()).for_each(|event| sums.add(event, None, -1));
    });
    let shared = Rc::clone(&memory);
    let judged = combine(route::route(judged, |click| click.ad()), grouper, move |changes, sums| {
        shared.borrow_mut().run(|_, judge, store| {
            judge.apply(changes, store, |click, invalid, diff| sums.add(click, invalid, diff))
        });
    });

    let counts = arrange(unjudged.concat(judged).concat(sources.adjustments));
    let rankings = options.rankings.iter().cloned();
    let leaders = rankings.map(|ranking| top::top(counts.clone(), sources.clock.clone(), ranking)).collect();
    Products { counts, leaders, notes, state: memory }
}

/// One worker's operator state, and the store behind it.
struct Memory {
    ids: Ids,
    judge: Judge,
    store: Box<dyn Store>,
    failure: Option<io::Error>,
}

impl Memory {
    /// An operator cannot fail, so the first error is kept for the end of the step, and the rest is skipped.
    fn run(&mut self, work: impl FnOnce(&mut Ids, &mut Judge, &mut dyn Store) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = work(&mut self.ids, &mut self.judge, &mut *self.store).err();
        }
    }
}

impl State for Memory {
    fn begin(&mut self, policy: &Arc<Policy>) {
        self.judge.policy = Arc::clone(policy);
    }

    fn complete(&mut self, _: Time) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn scan(&mut self, minutes: &Range<Minute>, visit: &mut dyn FnMut(Record<'_>)) -> io::Result<()> {
        self.ids.scan(minutes, &mut *self.store, visit)
    }

    fn evict(&mut self, chosen: &dyn Fn(Minute) -> bool) -> io::Result<()> {
        self.ids.evict(chosen, &mut *self.store)?;
        self.judge.evict(chosen, &mut *self.store)
    }
}
