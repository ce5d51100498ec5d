//! What one worker knows about its ids, and how each new fact changes the events that count.
//!
//! Every fact retracts what its id counted as and adds what it counts as now. Those diffs add up to
//! the same whatever the order, so nothing waits for the end of the step.

use std::io;
use std::ops::Range;

use hashbrown::HashMap;

use super::winners::{Offer, Winners};
use crate::arrangement::Time;
use crate::correction::{Ruling, decide};
use crate::graph::State;
use crate::{Key, Minute, Note, Record, Records, Store};

/// Events that start and stop counting. What is removed was added before, or is added here.
#[derive(Clone, Default)]
pub(super) struct Changes {
    pub(super) added: Records,
    pub(super) removed: Records,
}

pub(super) struct Ids {
    winners: Winners,
    /// Sorted, and only for ids that a correction names.
    rulings: HashMap<Key, Vec<Ruling>>,
    store: Box<dyn Store>,
    /// Until something is evicted, there is nothing to look for in the store.
    evicted: bool,
    failure: Option<io::Error>,
    output: Emitter,
}

impl Ids {
    pub(super) fn new(store: Box<dyn Store>) -> Self {
        let (winners, rulings, output) = Default::default();
        Self { winners, rulings, store, evicted: false, failure: None, output }
    }

    pub(super) fn add_copies(&mut self, copies: &Records) {
        self.load(copies.iter().map(Record::key));
        self.output.changes.added = Records::with_capacity(copies.size_bytes());
        let Self { winners, rulings, output, .. } = self;
        winners.offer_all(copies, |copy, offer| {
            let ruled = if rulings.is_empty() { None } else { rulings.get_key_value(copy.key()) };
            let beaten = match offer {
                Offer::Lost => return,
                Offer::First => None,
                Offer::Beat(beaten) => Some(beaten),
            };
            for (winner, diff) in [(beaten, -1), (Some(copy), 1)] {
                output.counted += i64::from(winner.is_some()) * diff;
                output.late += i64::from(winner.is_some_and(Record::late)) * diff;
                match (ruled, winner) {
                    (Some((key, rulings)), _) => output.ruled(key, winner, rulings, diff),
                    (None, Some(winner)) => output.event(winner, diff),
                    (None, None) => {}
                }
            }
        });
    }

    pub(super) fn change_rulings(&mut self, changes: Vec<(Key, Ruling, i64)>) {
        self.load(changes.iter().map(|(key, _, _)| key.bytes()));
        for (key, ruling, diff) in changes {
            let winner = self.winners.get(key.bytes());
            let mut rulings = self.rulings.remove(&key).unwrap_or_default();
            self.output.ruled(&key, winner, &rulings, -1);
            match rulings.binary_search(&ruling) {
                Ok(index) if diff < 0 => drop(rulings.remove(index)),
                Err(_) if diff < 0 => {}
                Ok(index) | Err(index) => rulings.insert(index, ruling),
            }
            self.output.ruled(&key, winner, &rulings, 1);
            if !rulings.is_empty() {
                self.rulings.insert(key, rulings);
            }
        }
    }

    pub(super) fn take_output(&mut self) -> (Changes, Vec<(Note, i64)>) {
        let Emitter { changes, mut notes, counted, late, unpriced } = std::mem::take(&mut self.output);
        notes.extend([(Note::Counted, counted), (Note::Late, late), (Note::Unpriced, unpriced)]);
        notes.retain(|(_, diff)| *diff != 0);
        (changes, notes)
    }

    /// Brings back any evicted winners of these keys.
    fn load<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>) {
        if !self.evicted {
            return;
        }
        let missing: Vec<_> = keys.filter(|key| self.winners.get(key).is_none()).collect();
        match self.store.load_winners(&missing) {
            Ok(winners) => self.winners.offer_all(&winners, |_, _| {}),
            Err(error) => self.failure = Some(error),
        }
    }
}

impl State for Ids {
    fn scan(&mut self, minutes: &Range<Minute>, visit: &mut dyn FnMut(Record<'_>)) -> io::Result<()> {
        let ruled: Vec<Key> = self.rulings.keys().cloned().collect();
        self.load(ruled.iter().map(Key::bytes));
        let Self { winners, rulings, store, .. } = self;
        for (key, rulings) in rulings.iter() {
            let event = decide(key, winners.get(key.bytes()), rulings, drop);
            event
                .iter()
                .map(|it| it.record())
                .filter(|it| minutes.contains(&it.minute()))
                .for_each(&mut *visit);
        }
        let is_ruled = |winner: Record<'_>| !rulings.is_empty() && rulings.contains_key(winner.key());
        winners.within(minutes).filter(|&winner| !is_ruled(winner)).for_each(&mut *visit);
        store.scan_winners(minutes, &mut |winner| {
            if winners.get(winner.key()).is_none() {
                visit(winner);
            }
        })?;
        self.failure.take().map_or(Ok(()), Err)
    }

    fn evict(&mut self, chosen: &dyn Fn(Minute) -> bool) -> io::Result<()> {
        let evicted = self.winners.remove(chosen);
        self.evicted |= !evicted.is_empty();
        self.store.save_winners(&evicted)
    }

    fn complete(&mut self, _: Time) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

/// Output that has yet to be sent. The frequent notes are summed here.
#[derive(Default)]
struct Emitter {
    changes: Changes,
    notes: Vec<(Note, i64)>,
    counted: i64,
    late: i64,
    unpriced: i64,
}

impl Emitter {
    #[inline]
    fn event(&mut self, event: Record<'_>, diff: i64) {
        self.unpriced += i64::from(Note::of_event(event).is_some()) * diff;
        (if diff > 0 { &mut self.changes.added } else { &mut self.changes.removed }).push_record(event);
    }

    fn ruled(&mut self, key: &Key, winner: Option<Record<'_>>, rulings: &[Ruling], diff: i64) {
        if let Some(event) = decide(key, winner, rulings, |note| self.notes.push((note, diff))) {
            self.event(event.record(), diff);
        }
    }
}
