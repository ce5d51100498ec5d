//! The dedup logic of one worker: how each new copy or ruling changes the events that count.
//!
//! Each copy or ruling retracts the event that its id counted as, and adds the event that the id counts as afterwards.
//! These diffs have the same sum in any order, so nothing has to wait for the end of the step.

use std::io;
use std::sync::Arc;

use super::memtable::Memtable;
use super::resend::Resend;
use super::winners::{Offer, Place};
use crate::model::findings::{Diagnostic, Finding};
use crate::model::{
    Catalog, Key, Minute, Policy, Reason, Record, Records, Revision, Ruling, Versions, decide,
};
use crate::operators::packed::Changes;
use crate::operators::tuned::cold::ColdState;
use crate::operators::tuned::paged::PagedChanges;

/// One worker's live memtable and its pending output.
#[derive(Default)]
pub(crate) struct Ids {
    pub(super) live: Memtable,
    pub(super) output: Emitter,
    /// The revision that later steps must continue, if there is one.
    pub(super) resend: Option<Resend>,
}

impl Ids {
    /// Applies new copies, and emits a change for each id whose winner changes.
    pub(super) fn add_copies(&mut self, copies: &Records, cold: &ColdState<Memtable>) -> io::Result<()> {
        let mut known_copies = self.recall_copies(copies, cold)?.into_iter().peekable();
        self.output.catalog.prefetch(copies.iter());
        if copies.iter().next().is_some_and(|first| !self.output.policy.reads(first)) {
            self.output.changes[0].added = Records::with_capacity(copies.size_bytes());
        }
        let Self { live: Memtable { winners, rulings, versions, version_count, .. }, output, .. } = self;
        let copies = copies.iter().enumerate().filter(|(index, _)| known_copies.next_if_eq(index).is_none());
        winners.offer_all(copies.map(|(_, copy)| copy), output.horizon, |copy, offer, place| {
            // Nearly every copy is the first of an id that no correction or conflict concerns.
            if matches!(offer, Offer::First)
                && rulings.is_empty()
                && (output.horizon == 0 || versions.is_empty())
            {
                output.counted += 1;
                output.late += i64::from(copy.late());
                return output.winner(copy, place);
            }
            // The versions of an id are recorded from the first copy that has something that the winner lacks.
            let is_new_version = match offer {
                Offer::Lost(winner) => !winner.covers(copy),
                Offer::Beat(beaten) => {
                    !copy.covers(beaten) || (copy.has_pairs() && versions.contains_key(copy.key()))
                }
                Offer::First => false,
            };
            match offer {
                Offer::Lost(other) | Offer::Beat(other) if is_new_version => {
                    *version_count +=
                        output.conflict(versions.entry(copy.to_key()).or_default(), copy, other);
                }
                // An id whose winner is older than the horizon starts over, so forget its earlier versions.
                Offer::First if output.horizon > 0 && !versions.is_empty() => {
                    versions
                        .get_mut(copy.key())
                        .into_iter()
                        .for_each(|versions| *versions = Versions::default());
                }
                _ => {}
            }
            let beaten = match offer {
                Offer::Lost(_) => return,
                Offer::First => None,
                Offer::Beat(beaten) => Some(beaten),
            };
            let ruled = if rulings.is_empty() { None } else { rulings.get_key_value(copy.key()) };
            for (winner, diff) in [(beaten, -1), (Some(copy), 1)] {
                output.counted += i64::from(winner.is_some()) * diff;
                output.late += i64::from(winner.is_some_and(Record::late)) * diff;
                match (ruled, winner) {
                    (Some((key, rulings)), _) => output.ruled(key, winner, rulings, diff),
                    (None, Some(winner)) if diff > 0 => output.winner(winner, place),
                    (None, Some(winner)) => output.event(winner, diff),
                    (None, None) => {}
                }
            }
        });
        Ok(())
    }

    /// Loads into the live memtable the frozen or sealed ids that `copies` change. Returns the sorted indexes of the
    /// copies that lose to a frozen or sealed winner without conflicting with it. Those copies are skipped, so a file
    /// that is sent again takes no memory.
    fn recall_copies(&mut self, copies: &Records, cold: &ColdState<Memtable>) -> io::Result<Vec<usize>> {
        let mut lost = Vec::new();
        if cold.is_empty() {
            return Ok(lost);
        }
        let (copies, ids): (Vec<_>, Vec<_>) = copies.iter().map(|copy| (copy, copy.key())).unzip();
        for (index, known) in cold.recall(&ids, self.output.horizon)? {
            if self.live.has(ids[index]) {
                continue;
            }
            let changes_nothing =
                |winner: Record<'_>| winner <= copies[index] && winner.covers(copies[index]);
            if known.winner.as_ref().is_some_and(|winner| changes_nothing(winner.record())) {
                lost.push(index);
            } else {
                self.live.adopt(copies[index].to_key(), known);
            }
        }
        lost.sort_unstable();
        Ok(lost)
    }

    /// Adds each ruling whose diff is positive and removes each whose diff is negative, and emits the resulting
    /// changes.
    pub(super) fn change_rulings(
        &mut self,
        changes: Vec<(Key, Ruling, i64)>,
        cold: &ColdState<Memtable>,
    ) -> io::Result<()> {
        let Self { live, output, .. } = self;
        let ids: Vec<_> = changes.iter().map(|(key, _, _)| key.bytes()).collect();
        for (index, known) in cold.recall(&ids, output.horizon)? {
            if !live.has(ids[index]) {
                live.adopt(changes[index].0.clone(), known);
            }
        }
        for (key, ruling, diff) in changes {
            let winner = live.winners.get(key.bytes()).filter(|winner| winner.minute() >= output.horizon);
            let rulings = live.rulings.entry(key.clone()).or_default();
            output.ruled(&key, winner, rulings, -1);
            match rulings.binary_search(&ruling) {
                Ok(index) if diff < 0 => drop(rulings.remove(index)),
                Err(_) if diff < 0 => {}
                Ok(index) | Err(index) => rulings.insert(index, ruling),
            }
            output.ruled(&key, winner, rulings, 1);
        }
        Ok(())
    }

    /// Switches to the revision's policy and catalog, and retracts and resends the next events that it could change.
    pub(super) fn revise(
        &mut self,
        revision: &Revision,
        worker: (usize, usize),
        cold: &ColdState<Memtable>,
    ) -> io::Result<()> {
        let Emitter { policy, catalog, changes, horizon, filled, .. } = &mut self.output;
        let old = Resend::new(std::mem::replace(policy, Arc::clone(&revision.policy)), catalog.clone());
        revision.catalog.iter().for_each(|(new, _)| *catalog = new.clone());
        let Some(mut resend) = (if revision.is_continued { self.resend.take() } else { Some(old) }) else {
            return Ok(());
        };
        let events = resend.take(revision, *horizon, (&self.live, cold), worker)?;
        for event in events.iter().map(|event| event.record()) {
            let before = resend.old_catalog.fill_into(event, filled);
            changes[lane(&resend.old_policy, event)].removed.push_record(before);
            changes[lane(policy, event)].added.push_record(catalog.fill_into(event, filled));
        }
        self.resend = Some(resend).filter(|resend| resend.next.is_some());
        Ok(())
    }

    pub(super) fn take_output(&mut self) -> Output {
        let Emitter { policy, catalog, horizon, .. } = &self.output;
        let fresh = Emitter::new(Arc::clone(policy), catalog.clone(), *horizon);
        let Emitter {
            changes: [valid, copied, invalid @ ..],
            shared,
            mut notes,
            counted,
            late,
            unpriced,
            ..
        } = std::mem::replace(&mut self.output, fresh);
        let sums =
            [(Diagnostic::Counted, counted), (Diagnostic::Late, late), (Diagnostic::Unpriced, unpriced)];
        notes.extend(sums.map(|(note, diff)| (Finding::Diagnostic(note), diff)));
        notes.retain(|(_, diff)| *diff != 0);
        // A removal may be of a click that is added here, so it must not come before the pages.
        let mut checked = self.live.winners.share(&shared);
        checked.extend((!copied.is_empty()).then(|| copied.into()));
        let invalid = invalid.into_iter().zip(Reason::ALL.iter().copied().map(Some));
        let unchecked = [(valid, None)].into_iter().chain(invalid).filter(|(changes, _)| !changes.is_empty());
        Output { unchecked: unchecked.collect(), checked, findings: notes }
    }
}

/// Returns the index in [`Emitter::changes`] of an event. An impression's verdict needs no other event, so it is given here.
#[inline(always)]
fn lane(policy: &Policy, event: Record<'_>) -> usize {
    if policy.judges_impression(event) {
        policy.reason_alone(event).map_or(0, |reason| 2 + reason as usize)
    } else {
        usize::from(policy.reads(event))
    }
}

/// The output of dedup for one input message.
pub(super) struct Output {
    /// The changes that bypass the validity operator, with their verdicts.
    pub(super) unchecked: Vec<(Changes, Option<Reason>)>,
    pub(super) checked: Vec<PagedChanges>,
    pub(super) findings: Vec<(Finding, i64)>,
}

/// A buffer of output that has yet to be sent. Frequent diagnostics are summed in counters instead of being listed.
#[derive(Default)]
pub(crate) struct Emitter {
    /// The policy that decides which output an event goes to. A retraction must go to the same output as its event did.
    policy: Arc<Policy>,
    /// The catalog that fills in each event that is sent. It is the arranged side of the join, which all workers share.
    catalog: Catalog,
    /// The buffer in which an event is filled in.
    filled: Vec<u8>,
    pub(super) horizon: Minute,
    /// The valid events that no rule reads, the clicks that a rule reads, and then the invalid impressions by reason.
    changes: [Changes; 2 + Reason::ALL.len()],
    /// The places of the new winners that a rule reads. They are sent by reference, and are not in `changes`.
    shared: Vec<Place>,
    notes: Vec<(Finding, i64)>,
    counted: i64,
    late: i64,
    unpriced: i64,
}

impl Emitter {
    pub(super) fn new(policy: Arc<Policy>, catalog: Catalog, horizon: Minute) -> Self {
        Self { policy, catalog, horizon, ..Self::default() }
    }

    #[inline(always)]
    fn event(&mut self, event: Record<'_>, diff: i64) {
        self.unpriced += i64::from(Diagnostic::of_event(event).is_some()) * diff;
        self.changes[lane(&self.policy, event)].push(self.catalog.fill_into(event, &mut self.filled), diff);
    }

    /// Adds the event of a new winner, which is kept at `place`.
    #[inline(always)]
    fn winner(&mut self, winner: Record<'_>, place: Place) {
        if self.policy.reads(winner) && !self.catalog.has_row_for(winner) {
            self.unpriced += i64::from(Diagnostic::of_event(winner).is_some());
            self.shared.push(place);
        } else {
            self.event(winner, 1);
        }
    }

    /// Adds two copies that conflict to their id's versions, and returns how many versions are new.
    #[cold]
    fn conflict(&mut self, versions: &mut Versions, copy: Record<'_>, other: Record<'_>) -> usize {
        let (length, before) = (versions.len(), versions.conflicts());
        versions.insert(other);
        versions.insert(copy);
        if versions.conflicts() > before {
            self.notes.extend((before > 0).then(|| (Finding::Conflicts(copy.to_key(), before), -1)));
            self.notes.push((Finding::Conflicts(copy.to_key(), versions.conflicts()), 1));
        }
        versions.len() - length
    }

    /// Emits, with `diff`, the event and the findings that result from applying `rulings` to `winner`.
    fn ruled(&mut self, key: &Key, winner: Option<Record<'_>>, rulings: &[Ruling], diff: i64) {
        // An assert is remembered after the horizon passes its event, but counts before the horizon must not change.
        if let Some(event) = decide(key, winner, rulings, |note| self.notes.push((note, diff)))
            && event.record().minute() >= self.horizon
        {
            self.event(event.record(), diff);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Event, Id, Rules};
    use crate::operators::tuned::paged::Page;

    #[test]
    fn checked_clicks_point_into_the_pages_of_the_winners() {
        let output = Emitter::new(Arc::new(Rules::ALL.into()), Catalog::default(), 0);
        let mut ids = Ids { output, ..Ids::default() };
        // The second step fills several buffers, and both repeat some ids.
        for numbers in [0..10, 5..20_000] {
            let (mut copies, before) = (Records::default(), ids.live.len());
            for id in numbers.clone().chain(numbers.take(3)).map(|number| format!("c{number}")) {
                copies.push(&Event { user_id: "ann", ..Event::click(Id::Text(&id), "shoes", 1000) }).unwrap();
            }
            ids.add_copies(&copies, &ColdState::default()).unwrap();
            let parcels = ids.take_output().checked;
            assert_eq!(parcels.iter().map(|it| it.added.len()).sum::<usize>(), ids.live.len() - before);
            for parcel in parcels {
                let page = Page::new(parcel.page.clone());
                for click in parcel.added() {
                    let winner = ids.live.winners.get(click.key()).unwrap();
                    assert!(std::ptr::eq(page.hold(click).record().0, winner.0));
                }
            }
        }
        assert_eq!(ids.live.len(), 20_000);
    }
}
