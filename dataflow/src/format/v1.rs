//! Version 1 of the dataflow's stored values. These types are frozen, and the `tests` module pins their bytes.
//!
//! Each converts from a reference to its in-memory (`live`) type, and back by value. The two have the same name, except
//! that `Memo` stores `PolicyState`, `Kept` stores `RetentionBounds`, and `Known` stores `IdState`.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::model::{self as live, BlockList, Money, Policy};

/// The rows of a diff file. An unnamed correction's id is a hash of these bytes.
#[derive(Serialize, Deserialize)]
pub struct Correction {
    actions: Vec<(Key, Action)>,
    adjustments: Vec<Adjustment>,
    blocks: Vec<Block>,
}

/// An event's packed type and id.
#[derive(Serialize, Deserialize)]
pub struct Key(ByteBuf);

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    Void,
    /// Holds a packed record.
    Assert(ByteBuf),
    /// Holds the bits of an IEEE 754 double.
    Score(u64),
}

/// A signed adjustment to the clicks and the cost of one minute.
#[derive(Serialize, Deserialize)]
pub struct Adjustment {
    minute: u32,
    dimensions: [String; 6],
    clicks: i64,
    cost_nanos: i128,
}

#[derive(Serialize, Deserialize)]
struct Block {
    target: Target,
    from_ms: i64,
    to_ms: i64,
}

#[derive(Serialize, Deserialize)]
enum Target {
    Network { bits: u8, start: u128 },
    Opaque(String),
    User(String),
}

/// Packed records, each preceded by its 16-bit length. The bytes are borrowed to avoid a copy, since they make up most
/// of the WAL.
#[derive(Serialize, Deserialize)]
pub struct Records<'a> {
    #[serde(with = "serde_bytes")]
    bytes: &'a [u8],
    count: u64,
}

/// The validity rules.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    blocked: bool,
    bot: bool,
    score_bits: Option<u64>,
    ip_rate: Option<u32>,
    subnet_rate: Option<u32>,
    repeat_ms: Option<u16>,
}

/// Each change of the rules, preceded by the minute that it applies from.
#[derive(Serialize, Deserialize)]
pub struct Schedule(Vec<(u32, Rules)>);

/// The rules, the block lists and the horizon, as a checkpoint holds them.
#[derive(Serialize, Deserialize)]
pub struct Memo {
    schedule: Schedule,
    blocks: Vec<Block>,
    /// The prefix lengths of the blocked networks. A reader derives them from `blocks`.
    network_bits: BTreeSet<u8>,
    horizon: u32,
}

/// The partition of the store that an SSTable belongs to.
#[derive(Serialize, Deserialize)]
pub enum Partition {
    /// The state of each id.
    Ids,
    /// The day that starts at this minute.
    Day(u32),
    /// The rows of corrections.
    Corrections,
}

/// The retention bounds: the first minute that is kept of ids, and of the counts by the minute, the hour and the day.
#[derive(Serialize, Deserialize)]
pub struct Kept {
    pub(crate) horizon: u32,
    pub(crate) rollups: [u32; 3],
}

/// The winning copy of an id, and the actions in force on the id, each preceded by its correction's number.
#[derive(Serialize, Deserialize)]
pub(super) struct Known {
    pub(super) winner: Option<ByteBuf>,
    pub(super) rulings: Option<Vec<(u64, Action)>>,
}

impl From<&live::Correction> for Correction {
    fn from(live::Correction { actions, adjustments, blocks }: &live::Correction) -> Self {
        Self {
            actions: actions.iter().map(|(key, action)| (key.into(), action.into())).collect(),
            adjustments: adjustments.iter().map(Into::into).collect(),
            blocks: blocks.iter().map(Into::into).collect(),
        }
    }
}

impl From<Correction> for live::Correction {
    fn from(Correction { actions, adjustments, blocks }: Correction) -> Self {
        let action = |(key, action): (Key, Action)| (key.into(), action.into());
        let adjustment = |Adjustment { minute, dimensions, clicks, cost_nanos }| live::Adjustment {
            minute,
            dimensions,
            clicks,
            cost: Money::from_nanos(cost_nanos),
        };
        Self {
            actions: actions.into_iter().map(action).collect(),
            adjustments: adjustments.into_iter().map(adjustment).collect(),
            blocks: blocks.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<&live::Key> for Key {
    fn from(key: &live::Key) -> Self {
        Self(ByteBuf::from(key.bytes()))
    }
}

impl From<Key> for live::Key {
    fn from(key: Key) -> Self {
        Self(key.0.into_vec().into())
    }
}

impl From<&live::Action> for Action {
    fn from(action: &live::Action) -> Self {
        match action {
            live::Action::Void => Self::Void,
            live::Action::Assert(record) => Self::Assert(ByteBuf::from(record.record().0)),
            live::Action::Score(score) => Self::Score(score.0),
        }
    }
}

impl From<Action> for live::Action {
    fn from(action: Action) -> Self {
        match action {
            Action::Void => Self::Void,
            Action::Assert(record) => Self::Assert(live::Record(&record).to_owned()),
            Action::Score(bits) => Self::Score(live::Score(bits)),
        }
    }
}

impl From<&live::Adjustment> for Adjustment {
    fn from(live::Adjustment { minute, dimensions, clicks, cost }: &live::Adjustment) -> Self {
        Self { minute: *minute, dimensions: dimensions.clone(), clicks: *clicks, cost_nanos: cost.nanos() }
    }
}

impl From<&live::Block> for Block {
    fn from(block: &live::Block) -> Self {
        let target = match block.target.clone() {
            live::Target::Network { bits, start } => Target::Network { bits, start },
            live::Target::Opaque(text) => Target::Opaque(text),
            live::Target::User(user) => Target::User(user),
        };
        Self { target, from_ms: block.from_ms, to_ms: block.to_ms }
    }
}

impl From<Block> for live::Block {
    fn from(Block { target, from_ms, to_ms }: Block) -> Self {
        let target = match target {
            Target::Network { bits, start } => live::Target::Network { bits, start },
            Target::Opaque(text) => live::Target::Opaque(text),
            Target::User(user) => live::Target::User(user),
        };
        Self { target, from_ms, to_ms }
    }
}

impl<'a> From<&'a live::Records> for Records<'a> {
    fn from(records: &'a live::Records) -> Self {
        Self { bytes: &records.bytes, count: records.count as u64 }
    }
}

impl From<Records<'_>> for live::Records {
    fn from(Records { bytes, count }: Records<'_>) -> Self {
        Self { bytes: bytes.to_vec(), count: count as usize }
    }
}

impl From<&live::Rules> for Rules {
    fn from(&live::Rules { blocked, bot, score, ip_rate, subnet_rate, repeat_ms }: &live::Rules) -> Self {
        Self { blocked, bot, score_bits: score.map(|score| score.0), ip_rate, subnet_rate, repeat_ms }
    }
}

impl From<Rules> for live::Rules {
    fn from(Rules { blocked, bot, score_bits, ip_rate, subnet_rate, repeat_ms }: Rules) -> Self {
        Self { blocked, bot, score: score_bits.map(live::Score), ip_rate, subnet_rate, repeat_ms }
    }
}

impl From<&live::Schedule> for Schedule {
    fn from(schedule: &live::Schedule) -> Self {
        Self(schedule.changes().iter().map(|(from, rules)| (*from, rules.into())).collect())
    }
}

impl From<Schedule> for live::Schedule {
    fn from(stored: Schedule) -> Self {
        let mut schedule = Self::default();
        stored.0.into_iter().for_each(|(from, rules)| schedule.set(from, rules.into()));
        schedule
    }
}

impl From<&live::PolicyState> for Memo {
    fn from(policy_state: &live::PolicyState) -> Self {
        let BlockList { blocks, network_bits } = &policy_state.policy.blocks;
        Self {
            schedule: (&policy_state.policy.schedule).into(),
            blocks: blocks.iter().map(Into::into).collect(),
            network_bits: network_bits.clone(),
            horizon: policy_state.horizon,
        }
    }
}

impl From<Memo> for live::PolicyState {
    fn from(Memo { schedule, blocks, horizon, .. }: Memo) -> Self {
        let blocks = BlockList::new(blocks.into_iter().map(Into::into).collect());
        Self { policy: Arc::new(Policy { schedule: schedule.into(), blocks }), horizon, ..Self::default() }
    }
}
