//! Adds an operator of its own after clicktally's dedup: it finds the users who clicked on several ads.
//!
//! Run it with `cargo run -p clicktally-dataflow --example roaming`.

use std::sync::mpsc;

use clicktally_dataflow::differential_dataflow::input::InputSession;
use clicktally_dataflow::operators::{Collection, dedup};
use clicktally_dataflow::{Action, Dimension, Event, Id, OwnedRecord, Time, timely};

/// Returns the users who have events on at least `least_ads` different ads.
fn roaming_users(events: Collection<'_, OwnedRecord>, least_ads: i64) -> Collection<'_, String> {
    events
        .map(|event| {
            let event = event.record().event();
            (event.user_id.to_owned(), event.dimensions[Dimension::AdId as usize].to_owned())
        })
        .filter(|(user, _ad)| !user.is_empty())
        .threshold(|_, _| 1i64)
        .map(|(user, _ad)| user)
        .threshold(move |_, ads| i64::from(*ads >= least_ads))
}

fn main() {
    for (user, time, diff) in changes() {
        println!("time {time}: {user} {diff:+}");
    }
}

/// Returns every change to the set of roaming users: the user, the time, and +1 or −1.
fn changes() -> Vec<(String, Time, i64)> {
    let (sender, changes) = mpsc::channel();
    timely::execute_directly(move |worker| {
        let (mut copies, mut rulings) = (InputSession::new(), InputSession::new());
        worker.dataflow(|scope| {
            let (events, _findings) = dedup(copies.to_collection(scope), rulings.to_collection(scope));
            roaming_users(events, 2)
                .inspect(move |change| sender.send(change.clone()).expect("the receiver is alive"));
        });

        let click = |id, user_id, ad| {
            OwnedRecord::new(&Event { user_id, ..Event::click(Id::Text(id), ad, 1000) })
                .expect("the click is valid")
        };
        // At time 0, u1 has clicked one ad twice, and u2 has clicked once.
        for (id, user, ad) in [("c1", "u1", "shoes"), ("c2", "u1", "shoes"), ("c3", "u2", "tents")] {
            copies.update(click(id, user, ad), 1);
        }
        // At time 1, u1 clicks a second ad. At time 2, correction number 1 voids that click.
        let second = click("c4", "u1", "tents");
        rulings.update_at((second.record().to_key(), (1, Action::Void)), 2, 1);
        copies.update_at(second, 1, 1);
    });
    Vec::from_iter(changes)
}

#[test]
fn a_void_retracts_the_user() {
    assert_eq!(changes(), [("u1".to_owned(), 1, 1), ("u1".to_owned(), 2, -1)]);
}
