//! Joins clicktally's counts with a user's own collection, which maps ads to teams, using differential's operators.
//!
//! Run it with `cargo run -p clicktally-dataflow --example teams`.

use std::sync::mpsc;

use clicktally_dataflow::differential_dataflow::input::InputSession;
use clicktally_dataflow::operators::{count, dedup};
use clicktally_dataflow::{Action, Dimension, Event, Id, OwnedRecord, Time, timely};

fn main() {
    for (time, team, clicks, diff) in changes() {
        println!("time {time}: {team} has {clicks} clicks, {diff:+}");
    }
}

/// Returns every change to the teams' click totals, as the time, the team, its total, and a diff of +1 or −1.
fn changes() -> Vec<(Time, String, i64, isize)> {
    let (sender, changes) = mpsc::channel();
    timely::execute_directly(move |worker| {
        let (mut copies, mut rulings) = (InputSession::new(), InputSession::new());
        let mut teams = InputSession::<Time, (String, String), i64>::new();
        worker.dataflow(|scope| {
            let (events, _findings) = dedup(copies.to_collection(scope), rulings.to_collection(scope));
            let counts = count(events.map(|event| (event, None)), &[Dimension::AdId]);

            // From here on, the operators are differential's own.
            counts
                .map(|group| (group.labels.first().to_owned(), ()))
                .join_map(teams.to_collection(scope), |_ad, (), team| team.clone())
                .count()
                .inspect(move |((team, tally), time, diff)| {
                    sender.send((*time, team.clone(), tally.count, *diff)).expect("the receiver is alive");
                });
        });

        let click =
            |id, ad| OwnedRecord::new(&Event::click(Id::Text(id), ad, 1000)).expect("the click is valid");
        for (ad, team) in [("shoes", "outdoor"), ("tents", "outdoor"), ("lamps", "home")] {
            teams.update((ad.to_owned(), team.to_owned()), 1);
        }
        // At time 0 four copies arrive, one of which is a retry.
        for (id, ad) in [("c1", "shoes"), ("c1", "shoes"), ("c2", "tents"), ("c3", "lamps")] {
            copies.update(click(id, ad), 1);
        }
        // At time 1, correction number 1 voids a click. At time 2 it is reverted.
        let void = (click("c2", "tents").record().to_key(), (1, Action::Void));
        rulings.update_at(void.clone(), 1, 1);
        rulings.update_at(void, 2, -1);
    });
    let mut changes = Vec::from_iter(changes);
    changes.sort_by_key(|(time, team, _, diff)| (*time, team.clone(), *diff));
    changes
}

#[test]
fn a_correction_flows_through_the_join_as_a_retraction() {
    let expected = [
        (0, "home", 1, 1),
        (0, "outdoor", 2, 1),
        (1, "outdoor", 2, -1),
        (1, "outdoor", 1, 1),
        (2, "outdoor", 1, -1),
        (2, "outdoor", 2, 1),
    ];
    assert_eq!(changes(), expected.map(|(time, team, clicks, diff)| (time, team.to_owned(), clicks, diff)));
}
