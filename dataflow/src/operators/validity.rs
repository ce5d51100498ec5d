//! Gives each event its verdict: the first reason that makes it invalid, or none.
//!
//! A verdict depends only on the events and the policy, so a late click or a void revises the verdicts around it.

use std::sync::Arc;

use differential_dataflow::lattice::Lattice;
use serde::{Deserialize, Serialize};
use timely::progress::Timestamp;

use super::packed::Collection;
use crate::model::{Kind, Minute, OwnedRecord, Policy, RateKey, Reason, Rules};

/// The key of a set of events that a rule evaluates together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum RuleGroup {
    /// A single event, with its verdict under the rules that do not depend on other events.
    Alone(OwnedRecord, Option<Reason>),
    /// The clicks on one ad in one minute from one address or subnet, with the rate limit and the reason for reaching
    /// it.
    RateGroup(Vec<u8>, Minute, String, u32, Reason),
    /// The clicks on one ad by one user, for the `repeat` rule.
    User(Vec<u8>, Vec<u8>),
}

/// Pairs each event with the reason that makes it invalid, if there is one. `policy` must have exactly one element.
///
/// ```
/// # use clicktally_dataflow::{differential_dataflow, timely};
/// use clicktally_dataflow::operators::validity;
/// use clicktally_dataflow::{Event, Id, OwnedRecord, Policy, Reason, Rules};
/// use differential_dataflow::AsCollection;
/// use timely::dataflow::operators::ToStream;
///
/// timely::example(|scope| {
///     let click = |id, ts_ms| {
///         OwnedRecord::new(&Event { user_id: "ann", ..Event::click(Id::Text(id), "shoes", ts_ms) }).unwrap()
///     };
///     let policy = std::sync::Arc::new(Policy::from(Rules::ALL));
///     let verdicts = validity(
///         [(click("c1", 1000), 0, 1), (click("c2", 3000), 0, 1)].to_stream(scope).as_collection(),
///         [(policy, 0, 1)].to_stream(scope).as_collection(),
///     );
///     // The second click came two seconds after the same user's first.
///     let expected = [(click("c1", 1000), None), (click("c2", 3000), Some(Reason::Repeat))];
///     verdicts.assert_eq(expected.map(|verdict| (verdict, 0, 1)).to_stream(scope).as_collection());
/// });
/// ```
pub fn validity<'scope, T: Timestamp + Lattice>(
    events: Collection<'scope, OwnedRecord, T>,
    policy: Collection<'scope, Arc<Policy>, T>,
) -> Collection<'scope, (OwnedRecord, Option<Reason>), T> {
    events
        .map(|event| ((), event))
        .join_map(policy.map(|policy| ((), policy)), |(), event, policy| companies(event, policy))
        .flat_map(|memberships| memberships)
        .reduce(|group, members, output: &mut Vec<(_, i64)>| {
            let mut accuse = |event: &OwnedRecord, reason| output.push(((event.clone(), reason), 1));
            match group {
                RuleGroup::Alone(event, reason) => accuse(event, *reason),
                RuleGroup::RateGroup(.., limit, reason) if members.len() >= *limit as usize => {
                    members.iter().for_each(|((click, _), _)| accuse(click, Some(*reason)));
                }
                RuleGroup::RateGroup(..) => {}
                RuleGroup::User(..) => {
                    let mut clicks: Vec<&(OwnedRecord, Rules)> =
                        members.iter().map(|(member, _)| *member).collect();
                    clicks.sort_by_cached_key(|(click, _)| {
                        (click.record().minute(), click.record().order_in_minute())
                    });
                    for [(previous, _), (click, rules)] in clicks.array_windows() {
                        if rules.repeat_window_ms()
                            >= Some(click.record().ts_ms() - previous.record().ts_ms())
                        {
                            accuse(click, Some(Reason::Repeat));
                        }
                    }
                }
            }
        })
        .map(|(_, accusation)| accusation)
        // Reasons sort in order of precedence, so the first one is the verdict.
        .reduce(|_, reasons, output| output.push((reasons.iter().find_map(|(reason, _)| **reason), 1)))
}

/// Returns one entry for each set that `event` belongs to: the set's key, the event, and the rules of its minute.
fn companies(event: &OwnedRecord, policy: &Policy) -> Vec<(RuleGroup, (OwnedRecord, Rules))> {
    let record = event.record();
    let rules =
        if record.kind() == Kind::Click { policy.schedule.at(record.minute()) } else { Rules::default() };
    let visitor = record.visitor();
    let mut companies = vec![RuleGroup::Alone(event.clone(), policy.reason_alone(record))];
    for rate_key in RateKey::BOTH {
        if let Some((key, limit)) = rate_key.of(visitor.ip).zip(rate_key.limit(&rules)) {
            companies.push(RuleGroup::RateGroup(
                record.ad().to_vec(),
                record.minute(),
                format!("{key:?}"),
                limit,
                rate_key.reason(),
            ));
        }
    }
    if policy.reads(record) && !visitor.user.is_empty() {
        companies.push(RuleGroup::User(record.ad().to_vec(), visitor.user.to_vec()));
    }
    companies.into_iter().map(|group| (group, (event.clone(), rules))).collect()
}
