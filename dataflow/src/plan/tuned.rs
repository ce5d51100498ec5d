//! The tuned plan: the computation of the reference plan, built on the tuned operators, whose state can be frozen and
//! written to disk.

use std::io;
use std::sync::Arc;

use super::interface::{Base, Products, Sources, State};
use super::select::Events;
use crate::model::{Dimension, Minute, PolicyState, Ranking, Time};
use crate::operators::arrange;
use crate::operators::tuned::{
    Cells, DedupState, Memtable, Shared, TopKState, ValidityState, count, dedup, top_k, validity,
};

pub(crate) fn build<'scope>(
    sources: Sources<'scope>,
    dimensions: &[Dimension],
    rankings: &[Ranking],
    start: &PolicyState,
    max_recalled_bytes: usize,
) -> Products<'scope> {
    let states = States {
        dedup: Shared::new(DedupState::new(start)),
        validity: Shared::new(ValidityState::new(Arc::clone(&start.policy), max_recalled_bytes)),
        top_k: rankings.iter().map(|_| Shared::default()).collect(),
    };
    let events = dedup(sources.events, sources.rulings, sources.revisions.clone(), &states.dedup);
    let verdicts = validity(events.checked, sources.revisions, &states.validity).concat(events.unchecked);
    let counts = arrange(count(verdicts, dimensions).concat(sources.adjustments));
    let leaders = rankings.iter().zip(&states.top_k);
    let leaders =
        leaders.map(|(it, state)| top_k(counts.clone(), sources.clock.clone(), it.clone(), state)).collect();
    Products { counts, leaders, notes: events.findings, state: Box::new(states) }
}

/// The state of all operators on one worker.
struct States {
    dedup: Shared<DedupState>,
    validity: Shared<ValidityState>,
    top_k: Vec<Shared<TopKState>>,
}

impl State for States {
    fn set_horizon(&mut self, horizon: Minute) {
        self.dedup.get().set_horizon(horizon);
    }

    fn complete(&mut self, _: Time) -> io::Result<()> {
        self.dedup.take_error()?;
        self.validity.take_error()?;
        self.top_k.iter().try_for_each(Shared::take_error)
    }

    fn with_events(&mut self, read: &mut dyn FnMut(&dyn Events)) {
        read(&*self.dedup.get());
    }

    fn snapshot(&mut self) -> Box<dyn Events> {
        Box::new(self.dedup.get().snapshot())
    }

    fn resent_until(&self) -> Option<f64> {
        self.dedup.get().resent_until()
    }

    fn size_bytes(&self) -> usize {
        self.dedup.get().size_bytes() + self.validity.get().size_bytes()
    }

    fn freeze(&mut self) -> Option<(Arc<Memtable>, Arc<Cells>)> {
        Some((self.dedup.get().freeze(), self.validity.get().freeze()))
    }

    fn rebase(&mut self, base: Base) {
        self.dedup.get().cold.rebase(base.store.clone(), base.has_frozen);
        self.validity.get().cold.rebase(base.store, base.has_frozen);
        self.top_k.iter().for_each(|state| state.get().cold = base.counts.clone());
    }
}
