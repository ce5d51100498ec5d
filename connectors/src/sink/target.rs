//! What every target system must do for a sink, and the rows that it is given.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use clicktally_dataflow::{Dimension, Labels, Metric, Metrics, Minute, QueryError, TopK};
use serde::{Deserialize, Serialize};

use crate::kafka::KafkaProblem;

/// How long a target has to take a connection, and to answer.
pub(super) const CONNECTING: Duration = Duration::from_secs(5);

pub(super) const ANSWERING: Duration = Duration::from_secs(120);

/// What every row has.
pub(super) const METRICS: [Metric; 7] = [
    Metric::Clicks,
    Metric::InvalidClicks,
    Metric::BillableClicks,
    Metric::Impressions,
    Metric::Deliveries,
    Metric::Conversions,
    Metric::Cost,
];

/// Which minutes a sink is given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// All, as they change.
    #[default]
    Live,
    /// Each once it has settled, and after that any restatement of it.
    Settled,
}

/// Why a target cannot be written. It never holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    /// Its URL or settings.
    #[error("{0}")]
    Address(&'static str),
    /// It refused, or is not there.
    #[error("{0}")]
    Target(String),
    /// Likewise.
    #[error(transparent)]
    Kafka(#[from] KafkaProblem),
    /// Writing would overwrite what is not its own.
    #[error(
        "its target has the counts of {0}; give it one of its own, or delete the target's record of its epoch to have them overwritten"
    )]
    Taken(String),
    /// The counts cannot be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// A temporary file failed.
    #[error("a temporary file failed: {0}")]
    Io(#[from] std::io::Error),
}

/// How far a target has come. It is kept in the target, with the rows that it covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) epoch: u64,
    /// Tells that epoch from one of the same number in another history, as after a restore.
    pub(super) life: String,
    /// Tells the data folder, with its backups and rebuilds, from any other.
    pub(super) origin: String,
    pub(super) sink: String,
    pub(super) form: Form,
    pub(super) by: Vec<Dimension>,
    /// The minutes that the target has: from the first that has not expired, to the last that has settled.
    pub(super) minutes: std::ops::Range<Minute>,
}

/// A row as it is now. With no metric above or below zero, it is gone.
pub(super) struct Update {
    pub(super) time: Minute,
    /// The values of all six dimensions.
    pub(super) labels: Labels,
    pub(super) metrics: Metrics,
    pub(super) status: &'static str,
}

pub(super) const RESTATED: &str = "restated";

/// What a round ends with.
pub(super) struct Ending<'a> {
    pub(super) cursor: &'a Cursor,
    pub(super) now: Minute,
    /// The top lists, each behind its window's minutes.
    pub(super) tops: &'a [(u32, &'a TopK)],
}

/// A system that holds rows. After any error it is dropped, and another connects.
pub(super) trait Target {
    /// Starts a round, and gives the cursor that the last one left.
    fn begin(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// Whether a round that fails leaves nothing that anybody could see.
    fn is_atomic(&self) -> bool;

    /// Which of the `wanted` minutes, or of all, it may have rows of. Only those are then asked for.
    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError>;

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError>;

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError>;

    fn commit(&mut self, ending: &Ending<'_>) -> Result<(), SinkError>;
}

/// Reads back the values of [`METRICS`], as [`Metric::spell`] wrote them. What cannot be read is taken as wrong.
pub(super) fn read_metrics<'a>(values: impl IntoIterator<Item = &'a str>) -> Metrics {
    let mut values = values.into_iter();
    let [clicks, invalid_clicks, _, impressions, deliveries, conversions] =
        [(); 6].map(|()| values.next().and_then(|value| value.parse().ok()).unwrap_or(i64::MIN / 4));
    let nanos = |text: &str| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        format!("{whole}{fraction:0<9}").parse().ok()
    };
    let cost = clicktally_dataflow::Money::from_nanos(values.next().and_then(nanos).unwrap_or(i128::MIN / 4));
    Metrics { clicks, invalid_clicks, impressions, deliveries, conversions, cost, unique_users: 0 }
}

/// An error with its causes, which is where a database's own words are.
pub(super) fn refused(error: impl std::error::Error) -> SinkError {
    let mut texts: Vec<_> =
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string).collect();
    texts.retain(|cause| !error.to_string().contains(cause));
    texts.insert(0, error.to_string());
    SinkError::Target(texts.join(": "))
}
