//! The contents of the counts arrangement: a [`Group`] is the key, and a [`Tally`] is differential's diff type.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use differential_dataflow::difference::{Abelian, IsZero, Monoid, Multiply, Semigroup};
use serde::{Deserialize, Serialize};

use super::correction::Adjustment;
use super::event::{Dimension, Kind, Pricing, Reason};
use super::extras::Pairs;
use super::labels::Labels;
use super::money::Money;
use super::packing::TS_BYTES;
use super::record::Record;
use super::time::Minute;

/// The key of a count, shared by all events that no query can tell apart. Groups sort by minute first, so that a time
/// range is a key range.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// The minute that the events happened in.
    pub minute: Minute,
    /// The values of the events' six dimensions, in the order of [`Dimension::ALL`], and then the name and the value of
    /// each extra dimension that they have.
    pub labels: Labels,
    /// The type of the events.
    pub kind: Kind,
    /// The reason that the events are invalid, or `None` if they are valid.
    pub invalid: Option<Reason>,
}

impl Ord for Group {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // One 128-bit comparison nearly always decides, which leaves a sort no branch to mispredict.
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

/// A number of events and their total cost. Arithmetic on tallies panics on overflow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// The number of events.
    pub count: i64,
    /// The total cost of the events.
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
        // The factor is nearly always 1, and a checked 128-bit multiplication costs a function call.
        if *times == 1 {
            self
        } else {
            Self { count: self.count.strict_mul(*times), cost: self.cost * *times }
        }
    }
}

pub(crate) type Entry = (Group, Tally);

/// Merges adjacent entries of the same group, and drops the entries that sum to zero. It does not sort.
pub(crate) fn consolidate(entries: &mut Vec<Entry>) {
    entries.dedup_by(|(group, tally), (kept, sum)| {
        group == kept && {
            sum.plus_equals(&*tally);
            true
        }
    });
    entries.retain(|(_, tally)| !tally.is_zero());
}

/// Converts events and adjustments into groups and tallies, blanking the dimensions that no query will read.
#[derive(Clone)]
pub(crate) struct Grouper {
    /// A bit mask of the dimensions to keep, indexed by position in `Dimension::ALL`.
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

    /// Returns the group and tally of one event. The event costs something only if its pricing matches its type, and an
    /// invalid event costs nothing.
    #[inline]
    pub(crate) fn event(&mut self, record: Record<'_>, invalid: Option<Reason>) -> (Group, Tally) {
        Self::entry(self.labels(record.dimensions_and_rest().0, record.extras()), record, invalid)
    }

    /// Works like [`Self::event`], but faster, and only for an event with short labels.
    #[inline(always)]
    pub(crate) fn short_event(&self, record: Record<'_>, invalid: Option<Reason>) -> Option<(Group, Tally)> {
        let dimensions = (!record.has_pairs()).then(|| &record.0[record.key().len() + TS_BYTES..])?;
        Some(Self::entry(Labels::pick_short(dimensions, self.kept, true)?, record, invalid))
    }

    #[inline(always)]
    fn entry(labels: Labels, record: Record<'_>, invalid: Option<Reason>) -> (Group, Tally) {
        let kind = record.kind();
        let nanos = match (kind, record.price(), invalid) {
            (Kind::Click, (Some(micros), Some(Pricing::Cpc)), None)
            | (Kind::Conversion, (Some(micros), Some(Pricing::Cpa)), _) => i128::from(micros) * 1000,
            (Kind::Impression, (Some(micros), Some(Pricing::Cpm)), None) => i128::from(micros),
            _ => 0,
        };
        (
            Group { minute: record.minute(), labels, kind, invalid },
            Tally { count: 1, cost: Money::from_nanos(nanos) },
        )
    }

    /// Returns the group and tally of an adjustment, which counts as valid clicks.
    pub(crate) fn adjustment(&mut self, adjustment: &Adjustment) -> (Group, Tally) {
        let labels = self.labels((adjustment.values().join("\0") + "\0").as_bytes(), adjustment.extras());
        let group = Group { minute: adjustment.minute, labels, kind: Kind::Click, invalid: None };
        (group, Tally { count: adjustment.clicks, cost: adjustment.cost })
    }

    /// Builds labels from the six NUL-terminated values and the extra dimensions. It leaves empty the built-in
    /// dimensions that are not kept.
    #[inline]
    fn labels(&mut self, joined: &[u8], extras: Pairs<'_>) -> Labels {
        let keeps_all = self.kept == (1 << Dimension::ALL.len()) - 1;
        if keeps_all {
            self.scratch.clear();
            [joined, extras.0].iter().for_each(|bytes| self.scratch.extend_from_slice(bytes));
            return Labels::from_joined(&self.scratch);
        }
        self.scratch.resize(self.scratch.len().max(joined.len() + extras.0.len()), 0);
        // The loop body is branch-free, because the CPU cannot predict where each value ends.
        let (mut kept, mut length, scratch) = (self.kept, 0usize, &mut self.scratch[..]);
        for &byte in joined {
            scratch[length] = byte;
            length = length.wrapping_add(usize::from(kept & 1 | u8::from(byte == 0)));
            kept >>= u8::from(byte == 0);
        }
        if !extras.is_empty() {
            scratch[length..][..extras.0.len()].copy_from_slice(extras.0);
        }
        Labels::from_joined(&scratch[..length + extras.0.len()])
    }
}
