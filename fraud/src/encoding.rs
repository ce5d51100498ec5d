//! Turns a dimension's values into numbers: how much of each value's training clicks was fraud, and how common it was.

use std::collections::{BTreeMap, HashMap};

use clicktally_dataflow::{Dimension, FullEvent};
use serde::{Deserialize, Serialize};

/// The most values of one dimension that a model knows. The rarer ones count as unseen.
const MAX_VALUES: usize = 100_000;
/// A value's rate is drawn towards the overall one, as if it had this many more clicks.
const PRIOR_CLICKS: f64 = 20.0;

/// The numbers that stand for the values of one dimension.
#[derive(Serialize, Deserialize)]
pub(crate) struct Encoding {
    pub(crate) dimension: String,
    /// The share of fraud among all clicks, which is the rate of an unseen value.
    prior: f32,
    /// Each value's rate of fraud, and its share of the clicks.
    #[serde(serialize_with = "in_order")]
    values: HashMap<String, [f32; 2]>,
}

/// Writes the values in order, so that the same training gives the same file.
fn in_order<S: serde::Serializer>(values: &HashMap<String, [f32; 2]>, out: S) -> Result<S::Ok, S::Error> {
    BTreeMap::from_iter(values).serialize(out)
}

/// Returns a click's value of a built-in or a declared dimension.
pub(crate) fn value_of<'a>(click: &FullEvent<'a>, dimension: &str) -> &'a str {
    let built_in = Dimension::ALL.iter().position(|it| it.word() == dimension);
    built_in.map_or_else(|| click.extras.get(dimension), |index| click.dimensions[index])
}

impl Encoding {
    /// Learns the encoding from each click's value, and whether the click is fraud.
    pub(crate) fn fit<'a>(dimension: &str, examples: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let mut counts = HashMap::<&str, (u64, u64)>::new();
        for (value, is_fraud) in examples {
            let (clicks, frauds) = counts.entry(value).or_default();
            (*clicks, *frauds) = (*clicks + 1, *frauds + u64::from(is_fraud));
        }
        let mut counts = Vec::from_iter(counts);
        let (all, frauds) = counts.iter().fold((0, 0), |sum, (_, it)| (sum.0 + it.0, sum.1 + it.1));
        let prior = frauds as f64 / all.max(1) as f64;
        counts.sort_unstable_by_key(|&(value, (clicks, _))| (std::cmp::Reverse(clicks), value));
        let values = counts.into_iter().take(MAX_VALUES).map(|(value, (clicks, frauds))| {
            let rate = (frauds as f64 + prior * PRIOR_CLICKS) / (clicks as f64 + PRIOR_CLICKS);
            (value.to_owned(), [rate as f32, (clicks as f64 / all as f64) as f32])
        });
        Self { dimension: dimension.into(), prior: prior as f32, values: values.collect() }
    }

    pub(crate) fn encode(&self, click: &FullEvent<'_>) -> [f32; 2] {
        self.values.get(value_of(click, &self.dimension)).copied().unwrap_or([self.prior, 0.0])
    }

    /// Returns the names of the two features.
    pub(crate) fn features(&self) -> [String; 2] {
        ["rate of fraud", "share of clicks"].map(|name| format!("{}: {name}", self.dimension))
    }
}
