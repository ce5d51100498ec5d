//! The four views that a scenario may ask an engine to keep. `adapters/semantics.sql` defines each.

use clicktally_batch::Truth;
use clicktally_connectors::QueryParams;
use clicktally_dataflow::{Labels, Metric, QueryRequest, Row, Rules, TopK};

use crate::state::State;

pub(crate) const TOP_DEPTH: usize = 10;
/// The rules of the view `validity`.
pub(crate) const RULES: Rules = Rules {
    blocked: false,
    bot: false,
    score: None,
    ip_rate: Some(8),
    subnet_rate: None,
    repeat_ms: Some(10_000),
};

/// What an engine is asked to keep up to date.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ViewKind {
    /// Clicks by ad, country and minute
    Counts,
    /// Cost in millionths, by ad and minute
    Cost,
    /// The ten ads with the most clicks, by rank
    Top,
    /// Clicks by ad, the reason for which they are invalid, and minute
    Validity,
}

impl ViewKind {
    pub(crate) fn request(self) -> QueryRequest {
        let (by, step, metric) = match self {
            Self::Counts => ("ad_id,country", "1m", "clicks"),
            Self::Cost => ("ad_id", "1m", "cost"),
            Self::Top => ("ad_id", "all", "clicks"),
            Self::Validity => ("ad_id,reason", "1m", "clicks"),
        };
        let params = QueryParams {
            by: Some(by.into()),
            step: Some(step.into()),
            metrics: Some(metric.into()),
            ..QueryParams::default()
        };
        params.parse().expect("the parameters are fixed")
    }

    /// Returns the feature that an adapter needs for this view.
    pub(crate) fn feature(self) -> Option<&'static str> {
        [None, Some("cost"), Some("top"), Some("validity")][self as usize]
    }

    /// Returns the number of parts in a key. The last is the minute's start, except in `top`.
    pub(crate) fn key_parts(self) -> usize {
        if matches!(self, Self::Cost | Self::Top) { 2 } else { 3 }
    }

    /// Returns the key and the value of a row of any view but `top`.
    pub(crate) fn entry(self, row: &Row) -> (Vec<String>, i128) {
        let labels = row.labels.texts().take(self.key_parts() - 1);
        let key = labels.map(String::from).chain([(u64::from(row.time) * 60_000).to_string()]).collect();
        (key, if self == Self::Cost { row.metrics.cost.nanos() / 1000 } else { row.metrics.clicks.into() })
    }

    /// Returns the keys and the values of the view `top`.
    pub(crate) fn ranked(top: &TopK) -> impl Iterator<Item = (Vec<String>, i128)> {
        top.iter()
            .zip(1u32..)
            .map(|((ad, clicks), rank)| (vec![rank.to_string(), ad.first().into()], *clicks))
    }

    pub(crate) fn state(self, truth: &Truth<'_>) -> State<Labels> {
        let (query, pack) = (self.request().at(0), |(key, value): (Vec<String>, i128)| {
            (Labels::new(key.iter().map(String::as_str)), value)
        });
        match self {
            Self::Top => Self::ranked(&truth.top(&query, Metric::Clicks, TOP_DEPTH)).map(pack).collect(),
            _ => truth.rows(&query).iter().map(|row| pack(self.entry(row))).collect(),
        }
    }
}
