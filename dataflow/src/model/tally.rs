//! What the arrangement holds: a [`Tally`], in the place of the diff, for each [`Group`].

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use differential_dataflow::difference::{Abelian, IsZero, Monoid, Multiply, Semigroup};
use serde::{Deserialize, Serialize};

use super::correction::Adjustment;
use super::event::{Dimension, Kind, Pricing, Reason};
use super::labels::Labels;
use super::money::Money;
use super::record::Record;
use super::time::Minute;

/// Events that no query tells apart. Minute first, so that a range of time is a range of keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// The minute that the events happened in.
    pub minute: Minute,
    /// The values of their six dimensions, in the order of [`Dimension::ALL`].
    pub labels: Labels,
    /// Their type.
    pub kind: Kind,
    /// Why they are invalid, if they are.
    pub invalid: Option<Reason>,
}

impl Ord for Group {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // One wide comparison decides nearly always, without a branch for a sort to mispredict.
        let prefix = |group: &Self| u128::from(group.minute) << 96 | group.labels.prefix() >> 32;
        match (prefix(self), prefix(other)) {
            (ours, theirs) if ours != theirs => {
                if ours < theirs {
                    Ordering::Less
                } else {
                    Ordering::Greater
                }
            }
            _ => (&self.labels, self.kind, self.invalid).cmp(&(&other.labels, other.kind, other.invalid)),
        }
    }
}

impl PartialOrd for Group {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Group {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let class = (self.kind as u64) << 8 | self.invalid.map_or(0, |reason| reason as u64 + 1);
        state.write_u64(u64::from(self.minute) << 16 | class);
        self.labels.hash(state);
    }
}

/// How many events, and what they cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// The number of events.
    pub count: i64,
    /// What they cost together.
    pub cost: Money,
}

impl IsZero for Tally {
    #[inline]
    fn is_zero(&self) -> bool {
        *self == Self::default()
    }
}

impl Semigroup for Tally {
    #[inline]
    fn plus_equals(&mut self, other: &Self) {
        self.count = self.count.strict_add(other.count);
        self.cost += other.cost;
    }
}

impl Monoid for Tally {
    fn zero() -> Self {
        Self::default()
    }
}

impl Abelian for Tally {
    fn negate(&mut self) {
        *self = self.multiply(&-1);
    }
}

impl Multiply<i64> for Tally {
    type Output = Self;

    #[inline]
    fn multiply(self, times: &i64) -> Self {
        // Nearly always 1, and a checked multiplication of 128 bits is a call.
        if *times == 1 {
            self
        } else {
            Self { count: self.count.strict_mul(*times), cost: self.cost * *times }
        }
    }
}

pub(crate) type Entry = (Group, Tally);

/// Sums neighbours of one group, and drops what comes to zero.
pub(crate) fn consolidate(entries: &mut Vec<Entry>) {
    entries.dedup_by(|(group, tally), (kept, sum)| {
        group == kept && {
            sum.plus_equals(&*tally);
            true
        }
    });
    entries.retain(|(_, tally)| !tally.is_zero());
}

/// Turns events and adjustments into tallies, blanking the dimensions that nobody will ask for.
#[derive(Clone)]
pub(crate) struct Grouper {
    /// A bit for each dimension.
    kept: u8,
    scratch: Vec<u8>,
}

impl Grouper {
    pub(crate) fn new(kept: &[Dimension]) -> Self {
        Self {
            kept: kept.iter().fold(0, |bits, &dimension| bits | 1 << dimension as u8),
            scratch: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn event(&mut self, record: Record<'_>, invalid: Option<Reason>) -> (Group, Tally) {
        let labels = self.blank(record.dimensions_and_rest().0);
        let kind = record.kind();
        let nanos = match (kind, record.price(), invalid) {
            (Kind::Click, (Some(micros), Some(Pricing::Cpc)), None)
            | (Kind::Conversion, (Some(micros), Some(Pricing::Cpa)), _) => i128::from(micros) * 1000,
            (Kind::Impression, (Some(micros), Some(Pricing::Cpm)), _) => i128::from(micros),
            _ => 0,
        };
        (
            Group { minute: record.minute(), labels, kind, invalid },
            Tally { count: 1, cost: Money::from_nanos(nanos) },
        )
    }

    pub(crate) fn adjustment(&mut self, adjustment: &Adjustment) -> (Group, Tally) {
        let labels = self.blank(adjustment.dimensions.join("\0").as_bytes());
        let group = Group { minute: adjustment.minute, labels, kind: Kind::Click, invalid: None };
        (group, Tally { count: adjustment.clicks, cost: adjustment.cost })
    }

    #[inline]
    fn blank(&mut self, joined: &[u8]) -> Labels {
        if self.kept == (1 << Dimension::ALL.len()) - 1 {
            return Labels::from_joined(joined);
        }
        self.scratch.resize(self.scratch.len().max(joined.len()), 0);
        // Without branches: where one text ends cannot be predicted.
        let (mut kept, mut length, scratch) = (self.kept, 0usize, &mut self.scratch[..]);
        for &byte in joined {
            scratch[length] = byte;
            length = length.wrapping_add(usize::from(kept & 1 | u8::from(byte == 0)));
            kept >>= u8::from(byte == 0);
        }
        Labels::from_joined(&scratch[..length])
    }
}
