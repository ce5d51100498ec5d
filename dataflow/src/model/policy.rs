//! The policy that decides which clicks are invalid: the validity rules in force at each minute, and the block lists.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::blocks::{Block, BlockList};
use super::catalog::Catalog;
use super::erasure::Eraser;
use super::event::{Ip, Kind, Reason, Score};
use super::extra_rules::ExtraRules;
use super::record::{Record, Visitor};
use super::time::{ALL_TIME, Minute, minute_of};

/// The validity rules. A rule that is `None` or `false` is off, as all are by default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rules {
    /// Whether clicks that match a block list are invalid.
    pub blocked: bool,
    /// Whether clicks from declared bots are invalid.
    pub bot: bool,
    /// The lowest `fraud_score` that makes a click invalid.
    pub score: Option<Score>,
    /// The rate limit for an address. If one address clicks one ad at least this often in one minute, all of those
    /// clicks are invalid.
    pub ip_rate: Option<u32>,
    /// The rate limit for a subnet, which works like `ip_rate` for one /24 of IPv4 or one /48 of IPv6.
    pub subnet_rate: Option<u32>,
    /// The repeat window in milliseconds, at most one minute. A click is invalid if the same user clicked the same ad
    /// at most this long before.
    pub repeat_ms: Option<u16>,
}

impl Rules {
    /// Every rule turned on, at its usual threshold.
    pub const ALL: Self = Self {
        blocked: true,
        bot: true,
        score: Some(Score(0.9f64.to_bits())),
        ip_rate: Some(100),
        subnet_rate: Some(500),
        repeat_ms: Some(10_000),
    };

    /// Returns whether any rule is on.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    /// Returns how far back the `repeat` rule looks. The cap of one minute keeps it from looking beyond the previous
    /// minute.
    pub(crate) fn repeat_window_ms(&self) -> Option<i64> {
        self.repeat_ms.map(|ms| i64::from(ms).min(60_000))
    }
}

/// Lists the rules that are on, as in `bot, ip_rate 100`.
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

/// The rules in force at each minute of event time. Before the first entry, all rules are off.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Schedule(Vec<(Minute, Rules)>, Vec<(Minute, ExtraRules)>);

impl Schedule {
    /// Puts `rules` in force from minute `from` onward, replacing everything that was scheduled from then on.
    pub fn set(&mut self, from: Minute, rules: Rules) {
        self.0.retain(|(start, _)| *start < from);
        if self.at(from) != rules {
            self.0.push((from, rules));
        }
    }

    /// Returns the rules in force at `minute`.
    #[inline]
    pub fn at(&self, minute: Minute) -> Rules {
        self.0
            .iter()
            .rev()
            .find(|(start, _)| *start <= minute)
            .map_or_else(Rules::default, |(_, rules)| *rules)
    }

    /// Works like [`Self::set`] for the extra rules, and leaves the others as they are.
    pub fn set_extra(&mut self, from: Minute, rules: ExtraRules) {
        self.1.retain(|(start, _)| *start < from);
        if *self.extra_at(from) != rules {
            self.1.push((from, rules));
        }
    }

    /// Returns the extra rules in force at `minute`.
    #[inline]
    pub fn extra_at(&self, minute: Minute) -> &ExtraRules {
        self.1.iter().rev().find(|(start, _)| *start <= minute).map_or(ExtraRules::NONE, |(_, rules)| rules)
    }

    /// Returns each change of the extra rules in time order, preceded by the minute that it applies from.
    pub fn extra_changes(&self) -> &[(Minute, ExtraRules)] {
        &self.1
    }

    /// Returns whether no rule is on in any minute.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    /// Returns each minute from which any rule changes.
    pub fn starts(&self) -> impl Iterator<Item = Minute> {
        self.0.iter().map(|(start, _)| *start).chain(self.1.iter().map(|(start, _)| *start))
    }

    /// Returns one range that spans all minutes in which the two schedules differ. It starts a minute early, because
    /// the `repeat` rule reads the previous minute.
    fn differences(&self, other: &Self) -> Range<Minute> {
        let mut edges: Vec<_> = self.starts().chain(other.starts()).chain([ALL_TIME.end]).collect();
        edges.sort_unstable();
        let differs = |at| self.at(at) != other.at(at) || self.extra_at(at) != other.extra_at(at);
        let spans = edges.windows(2).filter(|span| differs(span[0]));
        spans.map(|span| span[0].saturating_sub(1)..span[1]).reduce(|a, b| a.start..b.end).unwrap_or_default()
    }

    /// Returns each change of the rules in time order, preceded by the minute that it applies from.
    pub fn changes(&self) -> &[(Minute, Rules)] {
        &self.0
    }
}

/// Everything other than the clicks themselves that decides validity: the rules of each minute, and the block lists.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Policy {
    pub(crate) schedule: Schedule,
    pub(crate) blocks: BlockList,
}

impl Policy {
    /// Returns whether any rule needs this event: it is a click, and either a rule is on in its minute or `repeat` is
    /// on in the next.
    #[inline]
    pub(crate) fn reads(&self, event: Record<'_>) -> bool {
        !self.schedule.is_empty()
            && event.kind() == Kind::Click
            && (self.schedule.at(event.minute()).any()
                || self.schedule.extra_at(event.minute()).any()
                || self.schedule.at(event.minute() + 1).repeat_ms.is_some())
    }

    /// Returns whether this is an impression that the rules judge.
    #[inline]
    pub(crate) fn judges_impression(&self, event: Record<'_>) -> bool {
        !self.schedule.1.is_empty()
            && event.kind() == Kind::Impression
            && self.schedule.extra_at(event.minute()).impressions
    }

    /// Returns the first reason that makes an event invalid among the rules that need no other event.
    pub fn reason_alone(&self, event: Record<'_>) -> Option<Reason> {
        let visitor =
            (event.kind() == Kind::Click || self.judges_impression(event)).then(|| event.visitor())?;
        self.own_reason(&self.schedule.at(event.minute()), &visitor, event.ts_ms())
            .or_else(|| self.schedule.extra_at(event.minute()).reason(&visitor))
    }

    /// Returns the rules of each minute.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Returns the first reason that makes a click invalid regardless of other clicks: blocked, bot or score.
    #[inline]
    fn own_reason(&self, rules: &Rules, visitor: &Visitor<'_>, ts_ms: i64) -> Option<Reason> {
        if rules.blocked && self.blocks.covers(visitor, ts_ms) {
            Some(Reason::Blocked)
        } else if rules.bot && visitor.bot {
            Some(Reason::Bot)
        } else {
            rules.score.filter(|&least| visitor.fraud_score >= Some(least)).map(|_| Reason::Score)
        }
    }

    /// Returns the first reason that makes a click invalid. `rate_counts` has the number of clicks in its ad and minute
    /// that share its address and its subnet.
    #[inline]
    pub(crate) fn reason(
        &self,
        rules: &Rules,
        visitor: &Visitor<'_>,
        ts_ms: i64,
        rate_counts: [u32; 2],
        is_repeat: bool,
    ) -> Option<Reason> {
        let is_over =
            |key: &RateKey| key.limit(rules).is_some_and(|limit| rate_counts[*key as usize] >= limit.max(1));
        (self.own_reason(rules, visitor, ts_ms))
            .or_else(|| RateKey::BOTH.into_iter().find(is_over).map(RateKey::reason))
            .or(is_repeat.then_some(Reason::Repeat))
            .or_else(|| self.schedule.extra_at(minute_of(ts_ms)).reason(visitor))
    }
}

/// A new policy or a new catalog, with a description of the events whose counts it could change.
#[derive(Debug, Clone)]
pub struct Revision {
    pub(crate) policy: Arc<Policy>,
    /// The minutes whose clicks must be evaluated again.
    pub(crate) minutes: Range<Minute>,
    /// The blocks that were added or removed, if nothing else changed.
    pub(crate) blocks: Option<Arc<BlockList>>,
    /// The new catalog and the patch that made it, if the catalog is what changes.
    pub(crate) catalog: Option<(Catalog, Catalog)>,
    /// About how many clicks one worker may evaluate again in one step. Later steps continue with the rest.
    pub(crate) max_clicks: usize,
    /// Whether this revision was sent before, and now only asks for the next clicks.
    pub(crate) is_continued: bool,
    /// Whether users and addresses have been replaced in the store.
    pub(crate) is_erasure: bool,
}

impl Revision {
    fn new(policy: Arc<Policy>, minutes: Range<Minute>, blocks: Option<Arc<BlockList>>) -> Self {
        Self {
            policy,
            minutes,
            blocks,
            catalog: None,
            max_clicks: usize::MAX,
            is_continued: false,
            is_erasure: false,
        }
    }

    /// Returns the revision that applies `patch` to the catalog.
    pub(crate) fn of_catalog(state: &PolicyState, patch: &Catalog) -> Self {
        let catalog = Some((state.catalog.patched(patch), patch.clone()));
        Self { catalog, ..Self::new(Arc::clone(&state.policy), state.catalog.reach_of(patch), None) }
    }

    /// Returns the revision that puts extra rules in force from a minute on.
    pub(crate) fn of_extra_rules(state: &PolicyState, from: Minute, rules: ExtraRules) -> Self {
        let mut policy = Policy::clone(&state.policy);
        policy.schedule.set_extra(from, rules);
        let minutes = state.policy.schedule.differences(&policy.schedule);
        Self::new(Arc::new(policy), minutes, None)
    }

    /// Returns the revision that replaces the erased values among the blocks, which changes no verdict.
    pub(crate) fn of_erasure(state: &PolicyState, eraser: &Eraser) -> Self {
        let mut blocks = state.policy.blocks.blocks.clone();
        blocks.iter_mut().for_each(|block| _ = eraser.block(block));
        Self {
            is_erasure: true,
            ..Self::new(Arc::new(Policy::new(state.policy.schedule.clone(), blocks)), 0..0, None)
        }
    }
}

/// Builds a policy with these rules for all time, and no blocks.
impl From<Rules> for Policy {
    fn from(rules: Rules) -> Self {
        let mut schedule = Schedule::default();
        schedule.set(ALL_TIME.start, rules);
        Self::new(schedule, Vec::new())
    }
}

/// Builds a revision that evaluates every click again under this policy.
impl From<Policy> for Revision {
    fn from(policy: Policy) -> Self {
        Self::new(Arc::new(policy), ALL_TIME, None)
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
            return Some(Revision::new(policy, changed.minutes(), Some(changed.into())));
        }
        let spans = [self.schedule.differences(&policy.schedule), changed.minutes()];
        let minutes = spans
            .into_iter()
            .filter(|it| !it.is_empty())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        Some(Revision::new(policy, minutes.unwrap_or_default(), None))
    }
}

/// The two ways in which the rate rules group clicks: by IP address and by subnet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RateKey {
    Address,
    Subnet,
}

impl RateKey {
    pub(crate) const BOTH: [Self; 2] = [Self::Address, Self::Subnet];

    /// Returns the address or subnet under which a click from `ip` is counted, or `None` if `ip` does not identify one.
    #[inline]
    pub(crate) fn of(self, ip: Option<Ip<'_>>) -> Option<Ip<'_>> {
        match (self, ip?) {
            (Self::Address, Ip::Masked(_)) => None,
            (Self::Subnet, ip @ Ip::Opaque(_)) => {
                match Ipv6Addr::from_bits(ip.erased_network()?.0).to_canonical() {
                    IpAddr::V4(start) => self.of(Some(Ip::V4(start.octets()))),
                    IpAddr::V6(start) => self.of(Some(Ip::V6(start.octets()))),
                }
            }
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

/// What a dataflow holds apart from its operator state and its counts: the rules, the block lists, the horizon and the
/// catalog.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct PolicyState {
    pub(crate) policy: Arc<Policy>,
    /// The minute before which ids are forgotten and new events are rejected as expired.
    pub(crate) horizon: Minute,
    /// The catalog may be large, so it is stored apart.
    #[serde(skip)]
    pub(crate) catalog: Catalog,
}

impl PolicyState {
    /// Returns the catalog, which is no part of this state's stored form.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// Returns the rules and the block lists.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// Returns this state with the catalog that it had when it was stored.
    pub fn with_catalog(self, catalog: Catalog) -> Self {
        Self { catalog, ..self }
    }
}
