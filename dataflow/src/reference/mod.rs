//! The textbook program, on differential's stock operators. The tuned plan is held to it.

mod rules;

use std::cell::RefCell;
use std::io;

use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::AsCollection;
use differential_dataflow::operators::arrange::TraceAgent;
use differential_dataflow::trace::cursor::cursor_list;
use differential_dataflow::trace::implementations::KeySpine;
use differential_dataflow::trace::{Cursor, TraceReader};
use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::Map;
use timely::progress::frontier::AntichainRef;

use crate::arrangement::{Tallies, Time, arrange};
use crate::conflict::Versions;
use crate::correction::{Ruling, decide};
use crate::findings::Remark;
use crate::graph::{Collection, Products, Scan, Sources, State};
use crate::policy::{Policy, Revision};
use crate::tally::Grouper;
use crate::{Kind, Labels, Leaders, Minute, Note, Options, OwnedRecord, Ranking, Record, leaders};

/// Something known about an id. Copies sort first, the winner leading; then rulings, in order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Fact {
    Copy(OwnedRecord),
    Ruling(Ruling),
}

pub(crate) fn build<'scope>(sources: Sources<'scope>, options: &Options) -> Products<'scope> {
    let copies = unpack(sources.events).map(|copy| (copy.record().to_key(), Fact::Copy(copy)));
    let rulings = sources.rulings.map(|(key, ruling)| (key, Fact::Ruling(ruling)));

    // Distinct on id: at most one event for each key (`Ok`), and any notes on it (`Err`).
    let decided = copies.concat(rulings).reduce(|key, facts, output| {
        let winner = match facts[0].0 {
            Fact::Copy(winner) => Some(winner.record()),
            Fact::Ruling(_) => None,
        };
        let rulings = facts.iter().filter_map(|(fact, _)| match fact {
            Fact::Copy(_) => None,
            Fact::Ruling(ruling) => Some(ruling),
        });
        output
            .extend(winner.into_iter().flat_map(Note::of_winner).map(|note| (Err(Remark::Note(note)), 1i64)));
        let mut versions = Versions::default();
        for (fact, _) in facts {
            if let Fact::Copy(copy) = fact {
                versions.insert(copy.record());
            }
        }
        if versions.conflicts() > 0 {
            output.push((Err(Remark::Conflicts(key.clone(), versions.conflicts())), 1));
        }
        let event = decide(key, winner, rulings, |note| output.push((Err(note), 1)));
        output.extend(event.map(|event| (Ok(event), 1)));
    });
    let events = decided.clone().flat_map(|(_, decided)| decided.ok());
    let notes = decided.flat_map(|(_, decided)| {
        decided.map_or_else(Some, |event| Note::of_event(event.record()).map(Remark::Note))
    });

    let mut grouper = Grouper::new(&options.dimensions);
    let verdicts = rules::judge(events.clone(), policy(sources.revisions));
    let tallies = verdicts.explode(move |(event, invalid)| Some(grouper.event(event.record(), invalid)));
    let tallies = tallies.concat(sources.adjustments);

    let rankings = options.rankings.iter().cloned();
    let leaders = rankings.map(|ranking| top(tallies.clone(), sources.clock.clone(), ranking)).collect();

    let events = events.arrange_by_self();
    // The probe follows the notes, and must not pass a time before the events of that time are arranged.
    let notes = notes.concat(events.clone().flat_map_ref(|_, _| None));
    Products { counts: arrange(tallies), leaders, notes, state: Rc::new(RefCell::new(events.trace)) }
}

fn top<'scope>(
    tallies: Tallies<'scope>,
    clock: Collection<'scope, Minute>,
    ranking: Ranking,
) -> Collection<'scope, Leaders> {
    let Ranking { window, filter, depth } = ranking;
    tallies
        .filter(move |group| group.kind == Kind::Click && filter.passes(group.labels.parts()))
        .inner
        .map(|(group, time, tally)| {
            (((), (group.minute, Labels::new([group.labels.first()]))), time, tally.count)
        })
        .as_collection()
        .join(clock.map(|now| ((), now)))
        .flat_map(move |((), ((minute, ad), now))| window.at(now).contains(&minute).then_some(((), ad)))
        .reduce(move |(), ads, output| {
            output
                .push((leaders(ads.iter().map(|&(ad, clicks)| (ad.clone(), i128::from(clicks))), depth), 1));
        })
        .map(|((), list)| list)
}

/// One element, on worker 0: the policy in force.
fn policy(revisions: StreamVec<'_, Time, Revision>) -> Collection<'_, Arc<Policy>> {
    let is_first = revisions.scope().index() == 0;
    let updates = revisions.unary(Pipeline, "Policy", |start, _| {
        let (mut start, mut current) = (Some(start).filter(|_| is_first), Arc::<Policy>::default());
        move |input, output| {
            if let Some(start) = start.take() {
                output.session(&start).give((Arc::clone(&current), 0, 1));
            }
            input.for_each(|capability, revisions: &mut Vec<Revision>| {
                let time = *capability.least().expect("a message has a time");
                for Revision { policy, .. } in revisions.drain(..).filter(|_| is_first) {
                    let old = std::mem::replace(&mut current, Arc::clone(&policy));
                    output
                        .session(&capability)
                        .give_iterator([(old, time, -1), (policy, time, 1)].into_iter());
                }
            });
        }
    });
    updates.as_collection()
}

fn unpack(events: StreamVec<'_, Time, crate::Records>) -> Collection<'_, OwnedRecord> {
    let updates = events.unary(Pipeline, "Unpack", |_, _| {
        |input, output| {
            input.for_each(|capability, batches| {
                let time = *capability.least().expect("a message has a time");
                let records = batches.iter().flat_map(|records| records.iter());
                output.session(&capability).give_iterator(records.map(|record| (record.to_owned(), time, 1)));
            });
        }
    });
    updates.as_collection()
}

impl State for TraceAgent<KeySpine<OwnedRecord, Time, i64>> {
    fn scan(&mut self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()> {
        let (mut cursor, storage) =
            cursor_list(self.batches_through(AntichainRef::new(&[])).unwrap_or_default());
        while let Some(event) = cursor.get_key(&storage) {
            let mut weight = 0;
            cursor.map_times(&storage, |_, diff| weight += diff);
            if weight > 0 && scan.wants(event.record()) && !visit(event.record()) {
                break;
            }
            cursor.step_key(&storage);
        }
        Ok(())
    }

    fn complete(&mut self, time: Time) -> io::Result<()> {
        self.set_logical_compaction(AntichainRef::new(&[time + 1]));
        self.set_physical_compaction(AntichainRef::new(&[time + 1]));
        Ok(())
    }
}
