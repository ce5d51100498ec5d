//! The validity rules of the reference plan: each is a `reduce` over the clicks that it compares.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::graph::Collection;
use crate::policy::{Crowd, Policy};
use crate::{Kind, Minute, OwnedRecord, Reason, Rules};

/// Clicks that a rule looks at together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
enum Company {
    /// One event, for the rules that need no other.
    Alone(OwnedRecord, Option<Reason>),
    /// One ad, minute, and address or subnet; with its limit and reason.
    Crowd(Vec<u8>, Minute, String, u32, Reason),
    /// One ad and user.
    User(Vec<u8>, Vec<u8>),
}

/// Each event, with the reason that makes it invalid.
pub(crate) fn judge<'scope>(
    events: Collection<'scope, OwnedRecord>,
    policy: Collection<'scope, Arc<Policy>>,
) -> Collection<'scope, (OwnedRecord, Option<Reason>)> {
    events
        .map(|event| ((), event))
        .join_map(policy.map(|policy| ((), policy)), |(), event, policy| companies(event, policy))
        .flat_map(|memberships| memberships)
        .reduce(|company, members, output: &mut Vec<(_, i64)>| {
            let mut accuse = |event: &OwnedRecord, reason| output.push(((event.clone(), reason), 1));
            match company {
                Company::Alone(event, reason) => accuse(event, *reason),
                Company::Crowd(.., limit, reason) if members.len() >= *limit as usize => {
                    members.iter().for_each(|((click, _), _)| accuse(click, Some(*reason)));
                }
                Company::Crowd(..) => {}
                Company::User(..) => {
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
        // Reasons sort in the order they are tried.
        .reduce(|_, reasons, output| output.push((reasons.iter().find_map(|(reason, _)| **reason), 1)))
}

fn companies(event: &OwnedRecord, policy: &Policy) -> Vec<(Company, (OwnedRecord, Rules))> {
    let record = event.record();
    let rules =
        if record.kind() == Kind::Click { policy.schedule.at(record.minute()) } else { Rules::default() };
    let visitor = record.visitor();
    let mut companies =
        vec![Company::Alone(event.clone(), policy.own_reason(&rules, &visitor, record.ts_ms()))];
    for crowd in Crowd::BOTH {
        if let Some((key, limit)) = crowd.of(visitor.ip).zip(crowd.limit(&rules)) {
            companies.push(Company::Crowd(
                record.ad().to_vec(),
                record.minute(),
                format!("{key:?}"),
                limit,
                crowd.reason(),
            ));
        }
    }
    if policy.reads(record) && !visitor.user.is_empty() {
        companies.push(Company::User(record.ad().to_vec(), visitor.user.to_vec()));
    }
    companies.into_iter().map(|company| (company, (event.clone(), rules))).collect()
}
