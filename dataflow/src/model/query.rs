//! What can be asked of the counts.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::str::FromStr;

use super::event::Dimension;
use super::labels::Labels;
use super::metrics::Metrics;
use super::string_enum::UnknownWord;
use super::time::{ALL_TIME, Buckets, Minute};

/// Sums the counts in a range of time into rows.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Query {
    /// Only these minutes.
    pub minutes: Range<Minute>,
    /// Only these values of the dimensions.
    pub filter: Filter,
    /// A row for each combination of these,
    pub by: Vec<By>,
    /// and each of these.
    pub buckets: Buckets,
}

/// Everything, in one row.
impl Default for Query {
    fn default() -> Self {
        Self { minutes: ALL_TIME, filter: Filter::default(), by: Vec::new(), buckets: Buckets::All }
    }
}

/// A column that rows are told apart by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum By {
    /// A dimension.
    Dimension(Dimension),
    /// Why a click is invalid; empty for everything else.
    Reason,
}

impl By {
    /// The column's name.
    pub fn word(self) -> &'static str {
        match self {
            Self::Dimension(dimension) => dimension.word(),
            Self::Reason => "reason",
        }
    }
}

impl FromStr for By {
    type Err = UnknownWord;

    fn from_str(word: &str) -> Result<Self, UnknownWord> {
        match word.parse() {
            Ok(dimension) => Ok(Self::Dimension(dimension)),
            Err(_) if word.eq_ignore_ascii_case("reason") => Ok(Self::Reason),
            Err(error) => Err(UnknownWord { choices: error.choices + ", reason", ..error }),
        }
    }
}

/// For each dimension, the values that pass. By default, all do.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Filter([Option<BTreeSet<Vec<u8>>>; 6]);

impl Filter {
    /// Narrows the filter to events with one of these values.
    pub fn require(&mut self, dimension: Dimension, values: impl IntoIterator<Item = String>) {
        let values = values.into_iter().map(String::into_bytes);
        let allowed = &mut self.0[dimension as usize];
        *allowed =
            Some(values.filter(|value| allowed.as_ref().is_none_or(|it| it.contains(value))).collect());
    }

    /// The same in one dimension, and open in the others.
    pub fn only(&self, dimension: Dimension) -> Self {
        Self(std::array::from_fn(|index| self.0[index].clone().filter(|_| index == dimension as usize)))
    }

    /// The dimensions that are narrowed.
    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> {
        Dimension::ALL.iter().copied().filter(|&dimension| self.0[dimension as usize].is_some())
    }

    /// Whether these values of the dimensions, in their order, pass.
    #[inline]
    pub fn passes<'a>(&self, dimensions: impl IntoIterator<Item = &'a [u8]>) -> bool {
        self.0.iter().all(Option::is_none)
            || self
                .0
                .iter()
                .zip(dimensions)
                .all(|(set, value)| set.as_ref().is_none_or(|it| it.contains(value)))
    }

    /// The only ads that pass, in order, if not all do.
    pub(crate) fn ads(&self) -> Option<&BTreeSet<Vec<u8>>> {
        self.0[Dimension::AdId as usize].as_ref()
    }
}

/// A range of time that may move with the clock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Window {
    /// So many minutes, ending with the current one.
    Last(u32),
    /// These minutes.
    Fixed(Range<Minute>),
}

impl Window {
    /// The minutes it covers while the current one is `now`.
    pub fn at(&self, now: Minute) -> Range<Minute> {
        match self {
            Self::Last(minutes) => (now + 1).saturating_sub(*minutes)..now + 1,
            Self::Fixed(minutes) => minutes.clone(),
        }
    }
}

/// A list of the most clicked ads that the dataflow keeps up to date.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ranking {
    /// Only clicks in this window,
    pub window: Window,
    /// that pass this filter.
    pub filter: Filter,
    /// How many ads are listed at most.
    pub depth: usize,
}

/// Labels and their values, highest first, ties in byte order.
pub type TopK = Vec<(Labels, i128)>;

/// The `depth` highest of the totals that are above zero.
pub fn leaders(totals: impl IntoIterator<Item = (Labels, i128)>, depth: usize) -> TopK {
    let mut ranks = Vec::new();
    for (labels, total) in totals.into_iter().filter(|(_, total)| *total > 0) {
        ranks.push((Reverse(total), labels));
        if ranks.len() > depth.saturating_mul(2).max(1024) {
            ranks.select_nth_unstable(depth);
            ranks.truncate(depth);
        }
    }
    ranks.sort_unstable();
    ranks.truncate(depth);
    ranks.into_iter().map(|(Reverse(total), labels)| (labels, total)).collect()
}

/// One row of an answer.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Row {
    /// The values of the query's `by` columns.
    pub labels: Labels,
    /// The start of the row's bucket.
    pub time: Minute,
    /// Its numbers.
    pub metrics: Metrics,
}

/// Why a query has no answer.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    /// It has more rows than the caller allowed.
    #[error(
        "the answer has over {0} rows; ask for a shorter range, a longer step, a filter or fewer dimensions"
    )]
    TooManyRows(usize),
    /// It needs a rollup that retention has given up.
    #[error(
        "counts by the {} are kept only from {}; before that, the range and its steps must be whole {} of UTC",
        if *is_hours { "hour" } else { "minute" },
        jiff::Timestamp::from_second(i64::from(*from) * 60).unwrap_or_default(),
        if *is_hours { "days" } else { "hours or days" }
    )]
    TooFine {
        /// Whether that is the hours, and not the minutes.
        is_hours: bool,
        /// The first minute that it still has.
        from: Minute,
    },
    /// The store failed.
    #[error("the sealed counts cannot be read: {0}")]
    Store(#[from] io::Error),
}
