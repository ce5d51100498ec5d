//! Queries over the counts, with their filters, time windows, top-k lists, result rows and errors.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::str::FromStr;

use super::event::Dimension;
use super::extras::Extra;
use super::labels::Labels;
use super::metrics::Metrics;
use super::string_enum::UnknownWord;
use super::time::{ALL_TIME, Buckets, Minute};

/// A query that sums the counts in a time range into rows.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Query {
    /// The range of minutes to read.
    pub minutes: Range<Minute>,
    /// The dimension values that an event must have to be counted.
    pub filter: Filter,
    /// The columns to group by. Each combination of their values is one series of rows.
    pub by: Vec<By>,
    /// The time buckets that divide each series into rows.
    pub buckets: Buckets,
}

/// The default query sums all counts into one row.
impl Default for Query {
    fn default() -> Self {
        Self { minutes: ALL_TIME, filter: Filter::default(), by: Vec::new(), buckets: Buckets::All }
    }
}

/// A column that a query groups by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum By {
    /// One of the event's dimensions.
    Dimension(Dimension),
    /// The reason that a click is invalid. The column is empty for valid clicks and for other events.
    Reason,
    /// The currency, or a declared dimension.
    Extra(Extra),
}

impl By {
    /// Returns the column's name.
    pub fn word(self) -> &'static str {
        match self {
            Self::Dimension(dimension) => dimension.word(),
            Self::Reason => "reason",
            Self::Extra(extra) => extra.name(),
        }
    }

    /// Returns the column's value for a valid event or an adjustment with these labels.
    pub fn value<'a>(self, mut labels: impl Iterator<Item = &'a [u8]>) -> &'a str {
        super::bytes::utf8(match self {
            Self::Dimension(dimension) => labels.nth(dimension as usize).unwrap_or_default(),
            Self::Reason => &[],
            Self::Extra(extra) => extra.find(labels.skip(Dimension::ALL.len())),
        })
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

/// The allowed values of each dimension. The default filter allows all values.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Filter {
    built_in: [Option<BTreeSet<Vec<u8>>>; 6],
    /// The allowed values of the extra dimensions, by name. An empty value stands for a missing one.
    extras: BTreeMap<String, BTreeSet<Vec<u8>>>,
}

impl Filter {
    /// Narrows the filter to events whose `dimension` has one of `values`. Repeated calls intersect.
    pub fn require(&mut self, dimension: Dimension, values: impl IntoIterator<Item = String>) {
        let values = values.into_iter().map(String::into_bytes);
        let allowed = &mut self.built_in[dimension as usize];
        *allowed =
            Some(values.filter(|value| allowed.as_ref().is_none_or(|it| it.contains(value))).collect());
    }

    /// Works like [`Self::require`] for the currency or a declared dimension.
    pub fn require_extra(&mut self, extra: Extra, values: impl IntoIterator<Item = String>) {
        let mut values: BTreeSet<_> = values.into_iter().map(String::into_bytes).collect();
        if values.contains(extra.default_value().as_bytes()) {
            values.insert(Vec::new());
        }
        let allowed = self.extras.entry(extra.name().into());
        allowed.and_modify(|it| it.retain(|value| values.contains(value))).or_insert(values);
    }

    /// Returns a filter that has this one's restriction on `dimension`, and no other restriction.
    pub fn only(&self, dimension: Dimension) -> Self {
        let mut only = Self::default();
        only.built_in[dimension as usize].clone_from(&self.built_in[dimension as usize]);
        only
    }

    /// Returns whether the filter restricts the currency or a declared dimension.
    pub fn has_extras(&self) -> bool {
        !self.extras.is_empty()
    }

    /// Returns the built-in dimensions that the filter restricts.
    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> {
        Dimension::ALL.iter().copied().filter(|&dimension| self.built_in[dimension as usize].is_some())
    }

    /// Returns whether the filter allows these labels: the values of [`Dimension::ALL`] in that order, and then the name
    /// and the value of any extra dimensions, in the order of their names.
    #[inline]
    pub fn passes<'a>(&self, labels: impl IntoIterator<Item = &'a [u8]>) -> bool {
        if self.extras.is_empty() && self.built_in.iter().all(Option::is_none) {
            return true;
        }
        let mut labels = labels.into_iter();
        let mut built_in = self.built_in.iter().zip(labels.by_ref());
        if !built_in.all(|(set, value)| set.as_ref().is_none_or(|it| it.contains(value))) {
            return false;
        }
        let pairs = std::iter::from_fn(|| labels.next().filter(|name| !name.is_empty()).zip(labels.next()));
        let mut pairs = pairs.peekable();
        self.extras.iter().all(|(name, allowed)| {
            while pairs.next_if(|pair| pair.0 < name.as_bytes()).is_some() {}
            allowed.contains(pairs.next_if(|pair| pair.0 == name.as_bytes()).map_or(&[][..], |pair| pair.1))
        })
    }

    /// Returns the sorted ad ids that the filter allows, or `None` if it allows all.
    pub(crate) fn ads(&self) -> Option<&BTreeSet<Vec<u8>>> {
        self.built_in[Dimension::AdId as usize].as_ref()
    }
}

/// A range of time that may move with the clock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Window {
    /// The given number of most recent minutes, including the current one.
    Last(u32),
    /// A range of minutes that does not move.
    Fixed(Range<Minute>),
}

impl Window {
    /// Returns the minutes that the window covers when the current minute is `now`.
    pub fn at(&self, now: Minute) -> Range<Minute> {
        match self {
            Self::Last(minutes) => (now + 1).saturating_sub(*minutes)..now + 1,
            Self::Fixed(minutes) => minutes.clone(),
        }
    }
}

/// The definition of a list of the most clicked ads, which the dataflow keeps up to date.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ranking {
    /// The time window in which clicks are counted.
    pub window: Window,
    /// The filter that a click must pass to be counted.
    pub filter: Filter,
    /// The maximum number of ads in the list.
    pub depth: usize,
}

/// A top-k list: labels with their values, highest value first, and ties in the byte order of the labels.
pub type TopK = Vec<(Labels, i128)>;

/// Returns the `depth` highest totals as a top-k list, ignoring totals that are not above zero.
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

/// One row of a query's result.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Row {
    /// The values of the query's `by` columns.
    pub labels: Labels,
    /// The first minute of the row's time bucket.
    pub time: Minute,
    /// The metrics summed over the row's events.
    pub metrics: Metrics,
}

/// The reason that a query failed.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    /// The result has more rows than the caller's limit, which this variant holds.
    #[error(
        "the answer has over {0} rows; ask for a shorter range, a longer step, a filter or fewer dimensions"
    )]
    TooManyRows(usize),
    /// The query needs counts by the minute or the hour that retention has already dropped.
    #[error(
        "counts by the {} are kept only from {}; before that, the range and its steps must be whole {} of UTC",
        if *is_hours { "hour" } else { "minute" },
        jiff::Timestamp::from_second(i64::from(*from) * 60).unwrap_or_default(),
        if *is_hours { "days" } else { "hours or days" }
    )]
    TooFine {
        /// Whether the missing rollup is the hourly one, rather than the one by the minute.
        is_hours: bool,
        /// The first minute for which that rollup is still kept.
        from: Minute,
    },
    /// Reading the sealed counts from the store failed.
    #[error("the sealed counts cannot be read: {0}")]
    Store(#[from] io::Error),
}
