//! What one worker knows about its ids, and how each new fact changes the events that count.
//!
//! Every fact retracts what its id counted as and adds what it counts as now. Those diffs add up to
//! the same whatever the order, so nothing waits for the end of the step.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::winners::{Offer, Winners};

use crate::correction::{Ruling, decide};
use crate::policy::{Policy, Revision};
use crate::{Key, Minute, Note, Record, Records, Store};

/// Events that start and stop counting. What is removed was added before, or is added here.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Changes {
    pub(super) added: Records,
    pub(super) removed: Records,
}

impl Changes {
    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Ids {
    winners: Winners,
    /// Sorted, and only for ids that a correction names.
    rulings: HashMap<Key, Vec<Ruling>>,
    /// Until something is evicted, there is nothing to look for in the store.
    evicted: bool,

    output: Emitter,
}

impl Ids {
    pub(super) fn add_copies(&mut self, copies: &Records, store: &mut dyn Store) -> io::Result<()> {
        self.load(copies.iter().map(Record::key), store)?;
        let is_judged = copies.iter().next().is_some_and(|first| self.output.policy.reads(first));
        self.output.changes[usize::from(is_judged)].added = Records::with_capacity(copies.size_bytes());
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
        Ok(())
    }

    pub(super) fn change_rulings(
        &mut self,
        changes: Vec<(Key, Ruling, i64)>,
        store: &mut dyn Store,
    ) -> io::Result<()> {
        self.load(changes.iter().map(|(key, _, _)| key.bytes()), store)?;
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
        Ok(())
    }

    /// Takes back, and sends again, each click whose verdict the new policy could change.
    pub(super) fn revise(&mut self, revision: &Revision, store: &mut dyn Store) -> io::Result<()> {
        let (old, new) =
            (std::mem::replace(&mut self.output.policy, Arc::clone(&revision.policy)), &revision.policy);
        let mut changes = std::mem::take(&mut self.output.changes);
        let is_named = |click: Record<'_>| {
            revision.blocks.as_ref().is_none_or(|it| it.covers(&click.visitor(), click.ts_ms()))
        };
        self.scan(&revision.minutes, store, &mut |click| {
            if (old.reads(click) || new.reads(click)) && is_named(click) {
                changes[usize::from(old.reads(click))].removed.push_record(click);
                changes[usize::from(new.reads(click))].added.push_record(click);
            }
        })?;
        self.output.changes = changes;
        Ok(())
    }

    /// The changes that no validity rule reads, then those that one does, and the notes.
    pub(super) fn take_output(&mut self) -> ([Changes; 2], Vec<(Note, i64)>) {
        let fresh = Emitter { policy: Arc::clone(&self.output.policy), ..Emitter::default() };
        let Emitter { changes, mut notes, counted, late, unpriced, .. } =
            std::mem::replace(&mut self.output, fresh);
        notes.extend([(Note::Counted, counted), (Note::Late, late), (Note::Unpriced, unpriced)]);
        notes.retain(|(_, diff)| *diff != 0);
        (changes, notes)
    }

    /// Brings back any evicted winners of these keys.
    fn load<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>, store: &mut dyn Store) -> io::Result<()> {
        if self.evicted {
            let missing: Vec<_> = keys.filter(|key| self.winners.get(key).is_none()).collect();
            self.winners.offer_all(&store.load_winners(&missing)?, |_, _| {});
        }
        Ok(())
    }

    /// Visits the events in `minutes` that are left after dedup and corrections.
    pub(super) fn scan(
        &mut self,
        minutes: &Range<Minute>,
        store: &mut dyn Store,
        visit: &mut dyn FnMut(Record<'_>),
    ) -> io::Result<()> {
        let ruled: Vec<Key> = self.rulings.keys().cloned().collect();
        self.load(ruled.iter().map(Key::bytes), store)?;
        let Self { winners, rulings, .. } = self;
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
        })
    }

    pub(super) fn evict(&mut self, chosen: &dyn Fn(Minute) -> bool, store: &mut dyn Store) -> io::Result<()> {
        let evicted = self.winners.remove(chosen);
        self.evicted |= !evicted.is_empty();
        store.save_winners(&evicted)
    }
}

/// Output that has yet to be sent. The frequent notes are summed here.
#[derive(Default)]
struct Emitter {
    /// Says which way an event goes. Its retraction must go the way that it went.
    policy: Arc<Policy>,
    changes: [Changes; 2],
    notes: Vec<(Note, i64)>,
    counted: i64,
    late: i64,
    unpriced: i64,
}

impl Emitter {
    #[inline]
    fn event(&mut self, event: Record<'_>, diff: i64) {
        self.unpriced += i64::from(Note::of_event(event).is_some()) * diff;
        let changes = &mut self.changes[usize::from(self.policy.reads(event))];
        (if diff > 0 { &mut changes.added } else { &mut changes.removed }).push_record(event);
    }

    fn ruled(&mut self, key: &Key, winner: Option<Record<'_>>, rulings: &[Ruling], diff: i64) {
        if let Some(event) = decide(key, winner, rulings, |note| self.notes.push((note, diff))) {
            self.event(event.record(), diff);
        }
    }
}
