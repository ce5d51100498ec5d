//! What makes a click invalid: the rules in force at its minute, and the block lists.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::blocks::{Block, BlockList};
use super::event::{Ip, Reason, Score};
use super::record::{Record, Visitor};
use super::time::{ALL_TIME, Minute};

/// The validity rules. A rule that is `None` or `false` is off, as all are by default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rules {
    /// Whether block lists act.
    pub blocked: bool,
    /// Whether declared bots are invalid.
    pub bot: bool,
    /// The least `fraud_score` that is invalid.
    pub score: Option<Score>,
    /// So many clicks from one address on one ad in one minute are all invalid.
    pub ip_rate: Option<u32>,
    /// Likewise from one /24, or one /48 of IPv6.
    pub subnet_rate: Option<u32>,
    /// A click is invalid if its user clicked its ad at most so long before; a minute at most.
    pub repeat_ms: Option<u16>,
}

impl Rules {
    /// Every rule, at its usual setting.
    pub const ALL: Self = Self {
        blocked: true,
        bot: true,
        score: Some(Score(0.9f64.to_bits())),
        ip_rate: Some(100),
        subnet_rate: Some(500),
        repeat_ms: Some(10_000),
    };

    /// Whether any rule is on.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    /// How far back the `repeat` rule looks, which is never past the minute before.
    pub(crate) fn repeat_window_ms(&self) -> Option<i64> {
        self.repeat_ms.map(|ms| i64::from(ms).min(60_000))
    }
}

/// The rules that are on, as in `bot, ip_rate 100`.
impl std::fmt::Display for Rules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rules = [
            self.blocked.then(|| "blocked".into()),
            self.bot.then(|| "bot".into()),
            self.score.map(|score| format!("score {}", score.value())),
            self.ip_rate.map(|limit| format!("ip_rate {limit}")),
            self.subnet_rate.map(|limit| format!("subnet_rate {limit}")),
            self.repeat_ms.map(|ms| format!("repeat {ms}ms")),
            (!self.any()).then(|| "none".into()),
        ];
        f.write_str(&rules.into_iter().flatten().collect::<Vec<String>>().join(", "))
    }
}

/// Which rules judge which minutes. Before its first entry, none do.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Schedule(Vec<(Minute, Rules)>);

impl Schedule {
    /// Puts `rules` in force from a minute on, in the place of whatever was.
    pub fn set(&mut self, from: Minute, rules: Rules) {
        self.0.retain(|(start, _)| *start < from);
        if self.at(from) != rules {
            self.0.push((from, rules));
        }
    }

    /// The rules of a minute.
    #[inline]
    pub fn at(&self, minute: Minute) -> Rules {
        self.0
            .iter()
            .rev()
            .find(|(start, _)| *start <= minute)
            .map_or_else(Rules::default, |(_, rules)| *rules)
    }

    /// Covers the minutes in which the other's rules differ, and the one before, which `repeat` reads.
    fn differences(&self, other: &Self) -> Range<Minute> {
        let mut edges: Vec<_> =
            self.0.iter().chain(&other.0).map(|(start, _)| *start).chain([ALL_TIME.end]).collect();
        edges.sort_unstable();
        let spans = edges.windows(2).filter(|span| self.at(span[0]) != other.at(span[0]));
        spans.map(|span| span[0].saturating_sub(1)..span[1]).reduce(|a, b| a.start..b.end).unwrap_or_default()
    }

    /// Each change of the rules, behind the minute it applies from.
    pub fn changes(&self) -> &[(Minute, Rules)] {
        &self.0
    }
}

/// All that decides a verdict beside the clicks: the rules of each minute, and the block lists.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Policy {
    pub(crate) schedule: Schedule,
    pub(crate) blocks: BlockList,
}

impl Policy {
    /// Whether the rules read this event: those of its minute, or `repeat` from the next.
    #[inline]
    pub(crate) fn reads(&self, event: Record<'_>) -> bool {
        !self.schedule.0.is_empty()
            && event.kind() == super::event::Kind::Click
            && (self.schedule.at(event.minute()).any()
                || self.schedule.at(event.minute() + 1).repeat_ms.is_some())
    }

    /// The first of the reasons that a click has by itself, whatever other clicks there are.
    #[inline]
    pub(crate) fn own_reason(&self, rules: &Rules, visitor: &Visitor<'_>, ts_ms: i64) -> Option<Reason> {
        if rules.blocked && self.blocks.covers(visitor, ts_ms) {
            Some(Reason::Blocked)
        } else if rules.bot && visitor.bot {
            Some(Reason::Bot)
        } else {
            rules.score.filter(|&least| visitor.fraud_score >= Some(least)).map(|_| Reason::Score)
        }
    }
}

/// A new policy, and the clicks whose verdicts it could change.
#[derive(Debug, Clone)]
pub struct Revision {
    pub(crate) policy: Arc<Policy>,
    pub(crate) minutes: Range<Minute>,
    /// The blocks that were added or removed, if nothing else changed.
    pub(crate) blocks: Option<Arc<BlockList>>,
}

/// A policy with these rules for all time, and no blocks.
impl From<Rules> for Policy {
    fn from(rules: Rules) -> Self {
        let mut schedule = Schedule::default();
        schedule.set(ALL_TIME.start, rules);
        Self::new(schedule, Vec::new())
    }
}

/// A revision that has every click judged again by this policy.
impl From<Policy> for Revision {
    fn from(policy: Policy) -> Self {
        Self { policy: Arc::new(policy), minutes: ALL_TIME, blocks: None }
    }
}

impl Policy {
    /// Returns a policy with these rules and blocks.
    pub fn new(schedule: Schedule, blocks: Vec<Block>) -> Self {
        Self { schedule, blocks: BlockList::new(blocks) }
    }

    /// Returns the revision that adds and removes these blocks and changes the rules, unless all three are empty.
    pub(crate) fn revised(
        &self,
        added: Vec<Block>,
        removed: Vec<Block>,
        rules: &[(Minute, Rules)],
    ) -> Option<Revision> {
        if added.is_empty() && removed.is_empty() && rules.is_empty() {
            return None;
        }
        let mut policy =
            Self { schedule: self.schedule.clone(), blocks: self.blocks.changed(&added, &removed) };
        rules.iter().for_each(|(from, rules)| policy.schedule.set(*from, *rules));
        let (policy, changed) = (Arc::new(policy), BlockList::new([added, removed].concat()));
        if rules.is_empty() {
            return Some(Revision { policy, minutes: changed.minutes(), blocks: Some(changed.into()) });
        }
        let spans = [self.schedule.differences(&policy.schedule), changed.minutes()];
        let minutes = spans
            .into_iter()
            .filter(|it| !it.is_empty())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        Some(Revision { policy, minutes: minutes.unwrap_or_default(), blocks: None })
    }
}

/// The two crowds that a rate rule counts a click in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RateKey {
    Address,
    Subnet,
}

impl RateKey {
    pub(crate) const BOTH: [Self; 2] = [Self::Address, Self::Subnet];

    /// What the crowd's members have in common, if a click from `ip` is in one.
    #[inline]
    pub(crate) fn of(self, ip: Option<Ip<'_>>) -> Option<Ip<'_>> {
        match (self, ip?) {
            (Self::Address, Ip::Masked(_)) | (Self::Subnet, Ip::Opaque(_)) => None,
            (Self::Subnet, Ip::V4([a, b, c, _])) => Some(Ip::Masked([a, b, c])),
            (Self::Subnet, Ip::V6(octets)) => {
                Some(Ip::V6((u128::from_be_bytes(octets) >> 80 << 80).to_be_bytes()))
            }
            (_, ip) => Some(ip),
        }
    }

    #[inline]
    pub(crate) fn limit(self, rules: &Rules) -> Option<u32> {
        if self == Self::Address { rules.ip_rate } else { rules.subnet_rate }
    }

    pub(crate) fn reason(self) -> Reason {
        if self == Self::Address { Reason::IpRate } else { Reason::SubnetRate }
    }
}

/// What a dataflow holds beside its state and its counts: the rules, the block lists and the horizon.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct PolicyState {
    pub(crate) policy: Arc<Policy>,
    pub(crate) horizon: Minute,
}
