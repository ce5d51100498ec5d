//! The trait that each target system of a sink implements, with the rows, cursor and errors that it works with.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use clicktally_dataflow::{Dimension, Labels, Metric, Metrics, Minute, QueryError, TopK};
use serde::{Deserialize, Serialize};

use super::grouping::Grouping;
use crate::kafka::KafkaProblem;

/// The timeout for connecting to a target.
pub(super) const CONNECTING: Duration = Duration::from_secs(5);

/// The timeout for a target's response.
pub(super) const ANSWERING: Duration = Duration::from_secs(120);

/// The metrics of every row, in the order that `read_metrics` expects.
pub(super) const METRICS: [Metric; 7] = [
    Metric::Clicks,
    Metric::InvalidClicks,
    Metric::BillableClicks,
    Metric::Impressions,
    Metric::Deliveries,
    Metric::Conversions,
    Metric::Cost,
];

/// Which minutes a sink writes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// Every minute, whenever it changes.
    #[default]
    Live,
    /// Each minute once the watermark has passed it, and again whenever it is restated.
    Settled,
}

/// The reason that a target cannot be written. The message never contains a secret.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    /// The target's URL or settings are unusable.
    #[error("{0}")]
    Address(&'static str),
    /// The database refused a request or is unreachable.
    #[error("{0}")]
    Target(String),
    /// Kafka refused a request or is unreachable.
    #[error(transparent)]
    Kafka(#[from] KafkaProblem),
    /// The target holds the counts of another sink or data folder, which a write would overwrite.
    #[error(
        "its target has the counts of {0}; give it one of its own, or delete the target's record of its epoch to have them overwritten"
    )]
    Taken(String),
    /// The target no longer has some of what was written to it. The text says how that may have happened.
    #[error("its target has lost rows, which are written again; {0}")]
    Lost(&'static str),
    /// Another server may have become the writer of the shared log, and so of the target.
    #[error("this server may no longer be the writer")]
    Fenced,
    /// The service's own counts could not be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// A temporary file could not be written or read.
    #[error("a temporary file failed: {0}")]
    Io(#[from] std::io::Error),
}

/// The record of a target's progress. It is stored in the target, with the rows that it covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) epoch: u64,
    /// The incarnation that produced `epoch`. It distinguishes equal epoch numbers in histories that have diverged, as
    /// after a restore.
    pub(super) life: String,
    /// The id of the data folder. Backups and rebuilds of a folder share its id.
    pub(super) origin: String,
    pub(super) sink: String,
    pub(super) form: Form,
    pub(super) by: Vec<Dimension>,
    /// The names of the extra dimensions that the rows are grouped by too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) extras: Vec<String>,
    /// The minutes that the target covers: the unexpired ones, and for a settled sink only the settled ones.
    pub(super) minutes: std::ops::Range<Minute>,
}

/// The current value of one row. If all its metrics are zero, the row has ceased to exist.
pub(super) struct Update {
    pub(super) time: Minute,
    /// The values of all six dimensions, and the name and the value of each extra dimension that the row has.
    pub(super) labels: Labels,
    pub(super) metrics: Metrics,
    /// One of `live`, `settled` and `restated`.
    pub(super) status: &'static str,
}

/// The status of a settled row that changed after its minute was first written.
pub(super) const RESTATED: &str = "restated";

/// The data that a round writes last, when it commits.
pub(super) struct Ending<'a> {
    pub(super) cursor: &'a Cursor,
    pub(super) now: Minute,
    /// The top-K lists, each paired with the length of its window in minutes.
    pub(super) tops: &'a [(u32, &'a TopK)],
}

/// A connection to a system that stores a sink's rows. After any error, the sink drops it and connects again.
pub(super) trait Target {
    /// Prepares a new connection for a shared log, where an earlier writer may wake up in the middle of a round, and
    /// where this one may freeze. `name` is the same for all writers of that log.
    fn fence(&mut self, _name: &str) -> Result<(), SinkError> {
        Ok(())
    }

    /// Makes the target ready for rows with this grouping, as by adding columns. It is called before each round.
    fn prepare(&mut self, _: &Grouping) -> Result<(), SinkError> {
        Ok(())
    }

    /// Starts a round, and returns the cursor that the last committed round stored.
    fn begin(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// Returns whether the target may lack rows that its cursor covers, so that the next round must compare all minutes.
    fn may_lack_rows(&self) -> bool {
        false
    }

    /// Fails with [`SinkError::Lost`] if the target has lost rows since it was connected. It is called between rounds.
    fn check(&mut self) -> Result<(), SinkError> {
        Ok(())
    }

    /// Returns the pause between rounds.
    fn interval(&self) -> Duration {
        Duration::from_millis(250)
    }

    /// Returns whether a failed round leaves no visible writes behind.
    fn is_atomic(&self) -> bool;

    /// Returns the minutes that may have rows in the target, among `wanted` or, for `None`, among all minutes. `rows`
    /// is then called only for these minutes.
    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError>;

    /// Reads back the rows that the target has for one minute.
    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError>;

    /// Writes or deletes a batch of rows, which are sorted by minute.
    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError>;

    /// Ends the round by storing the top-K lists and the cursor.
    fn commit(&mut self, ending: &Ending<'_>) -> Result<(), SinkError>;
}

/// Parses the values of [`METRICS`], as [`Metric::spell`] wrote them. An unreadable value becomes a huge negative
/// number, so that its row compares as wrong and is written again.
pub(super) fn read_metrics<'a>(values: impl IntoIterator<Item = &'a str>) -> Metrics {
    let mut values = values.into_iter();
    let [clicks, invalid_clicks, billable_clicks, impressions, deliveries, conversions] =
        [(); 6].map(|()| values.next().and_then(|value| value.parse().ok()).unwrap_or(i64::MIN / 4));
    let nanos = |text: &str| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        format!("{whole}{fraction:0<9}").parse().ok()
    };
    let cost = clicktally_dataflow::Money::from_nanos(values.next().and_then(nanos).unwrap_or(i128::MIN / 4));
    let metrics =
        Metrics { clicks, invalid_clicks, impressions, deliveries, conversions, cost, ..Metrics::default() };
    // `Metrics` derives the billable clicks, so a stored value that differs must show in another metric.
    if metrics.get(Metric::BillableClicks) == i128::from(billable_clicks) {
        metrics
    } else {
        Metrics { clicks: i64::MIN / 4, ..metrics }
    }
}

/// Converts a driver's error, appending its causes, because the database's own message is among them.
pub(super) fn refused(error: impl std::error::Error) -> SinkError {
    let mut texts: Vec<_> =
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string).collect();
    texts.retain(|cause| !error.to_string().contains(cause));
    texts.insert(0, error.to_string());
    SinkError::Target(texts.join(": "))
}

/// Returns a top-K list as a JSON array of `{"ad_id", "clicks"}`.
pub(super) fn top_list(leaders: &TopK) -> serde_json::Value {
    leaders
        .iter()
        .map(|(ad, clicks)| serde_json::json!({"ad_id": ad.first(), "clicks": *clicks as i64}))
        .collect()
}
