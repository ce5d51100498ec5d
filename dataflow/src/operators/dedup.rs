//! Reduces the copies of each id, and the rulings on it (the actions of corrections), to at most one event.
//!
//! The result depends only on which copies and rulings exist, never on their arrival order or on how often each
//! arrived.

use differential_dataflow::lattice::Lattice;
use serde::{Deserialize, Serialize};
use timely::progress::Timestamp;

use super::packed::Collection;
use crate::model::findings::{Diagnostic, Finding};
use crate::model::{Key, OwnedRecord, Ruling, Versions, decide};

/// A copy of an id or a ruling on it. Copies sort first, led by the winner, and rulings follow in the order they apply.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Fact {
    Copy(OwnedRecord),
    Ruling(Ruling),
}

/// Returns the events that count, one for each id that is not voided, and the findings about those ids.
///
/// Among an id's copies the smallest record wins, which is the earliest. The id's rulings then apply in the order of
/// their correction numbers.
///
/// ```
/// # use clicktally_dataflow::{differential_dataflow, timely};
/// use clicktally_dataflow::operators::dedup;
/// use clicktally_dataflow::{Action, Event, Id, OwnedRecord};
/// use differential_dataflow::AsCollection;
/// use timely::dataflow::operators::ToStream;
///
/// timely::example(|scope| {
///     let click = |id, ts_ms| OwnedRecord::new(&Event::click(Id::Text(id), "shoes", ts_ms)).unwrap();
///     let copies = [click("c1", 2000), click("c1", 1000), click("c2", 3000)];
///     let void = (click("c2", 0).record().to_key(), (1, Action::Void));
///     let (events, _findings) = dedup(
///         copies.map(|copy| (copy, 0, 1)).to_stream(scope).as_collection(),
///         [(void, 0, 1)].to_stream(scope).as_collection(),
///     );
///     events.assert_eq([(click("c1", 1000), 0, 1)].to_stream(scope).as_collection());
/// });
/// ```
pub fn dedup<'scope, T: Timestamp + Lattice>(
    copies: Collection<'scope, OwnedRecord, T>,
    rulings: Collection<'scope, (Key, Ruling), T>,
) -> (Collection<'scope, OwnedRecord, T>, Collection<'scope, Finding, T>) {
    let copies = copies.map(|copy| (copy.record().to_key(), Fact::Copy(copy)));
    let rulings = rulings.map(|(key, ruling)| (key, Fact::Ruling(ruling)));
    // `reduce` has a single output, so events are tagged `Ok` and findings `Err`.
    let decided = copies.concat(rulings).reduce(|key, facts, output| {
        let (mut winner, mut versions, mut rulings) = (None, Versions::default(), Vec::new());
        for (fact, _) in facts {
            match fact {
                Fact::Copy(copy) => {
                    winner.get_or_insert(copy.record());
                    versions.insert(copy.record());
                }
                Fact::Ruling(ruling) => rulings.push(ruling),
            }
        }
        let mut report = |finding| output.push((Err(finding), 1i64));
        winner.into_iter().flat_map(Diagnostic::of_winner).map(Finding::Diagnostic).for_each(&mut report);
        if versions.conflicts() > 0 {
            report(Finding::Conflicts(key.clone(), versions.conflicts()));
        }
        let event = decide(key, winner, rulings, report);
        output.extend(event.map(|event| (Ok(event), 1)));
    });
    let findings = decided.clone().flat_map(|(_, decided)| {
        decided.map_or_else(Some, |event| Diagnostic::of_event(event.record()).map(Finding::Diagnostic))
    });
    (decided.flat_map(|(_, decided)| decided.ok()), findings)
}
