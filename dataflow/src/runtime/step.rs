//! What a dataflow is started with, what a step takes, and what it gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::network::ClusterNetwork;
use crate::counts::Counts;
use crate::model::findings::Diagnostic;
use crate::model::{Correction, Dimension, Minute, Ranking, Records, Rules, TopK, string_enum};

string_enum! {
    /// Which operators the graph is built from. Both give the same output at every step.
    #[derive(Default)]
    Plan, "plan" {
        #[default]
        Tuned = "tuned",
        Reference = "reference",
    }
}

/// What a dataflow computes, and on what.
#[derive(Debug, Clone)]
pub struct Options {
    /// The operators.
    pub plan: Plan,
    /// How many threads run them; at least one.
    pub workers: usize,
    /// Whether workers serialize what they exchange, as workers in different processes must.
    pub serialize: bool,
    /// The dimensions that counts are kept by. To a query, the others are empty.
    pub dimensions: Vec<Dimension>,
    /// The top lists to keep up to date.
    pub rankings: Vec<Ranking>,
    /// The other processes, if there are any. Each then has so many workers.
    pub mesh: Option<ClusterNetwork>,
    /// About how much of the sealed clicks, which the validity rules read, one step may bring back to stay in
    /// memory. The rest are read again when they are next needed.
    pub recalled_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        let dimensions = Dimension::ALL.to_vec();
        Self {
            plan: Plan::Tuned,
            workers: 1,
            serialize: false,
            dimensions,
            rankings: Vec::new(),
            mesh: None,
            recalled_bytes: usize::MAX,
        }
    }
}

/// What one step feeds to the dataflow. The order within it does not matter.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Input {
    /// Events, copies included.
    pub events: Vec<Records>,
    /// Corrections that come into force, each behind a number of its own; the higher number prevails.
    pub applied: Vec<(u64, Arc<Correction>)>,
    /// Corrections that leave force, exactly as they were applied.
    pub reverted: Vec<(u64, Arc<Correction>)>,
    /// The current minute, which sliding windows end with, if it changes. It starts at 0.
    pub clock: Option<Minute>,
    /// Changes of the validity rules, in order, each behind the minute that it applies from.
    pub rules: Vec<(Minute, Rules)>,
    /// The minute before which ids are forgotten and counts frozen, if it moves on. No event may be before
    /// it, though an adjustment may. Only the tuned plan has one.
    pub horizon: Option<Minute>,
}

impl Input {
    /// What the other processes of a [`ClusterNetwork`] are to be given for this step, when one is given all of it.
    pub fn for_others(&self) -> Self {
        let blocks = |corrections: &[(u64, Arc<Correction>)]| {
            let blocks = corrections.iter().map(|(number, it)| (*number, it.blocks.clone()));
            blocks
                .map(|(number, blocks)| (number, Arc::new(Correction { blocks, ..Correction::default() })))
                .collect()
        };
        Self {
            applied: blocks(&self.applied),
            reverted: blocks(&self.reverted),
            rules: self.rules.clone(),
            horizon: self.horizon,
            ..Self::default()
        }
    }
}

/// What a step left behind, in this process.
#[derive(Clone, Default)]
pub struct Output {
    /// All counts.
    pub counts: Counts,
    /// What this step changed in them.
    pub changes: Counts,
    /// The list of each of [`Options::rankings`].
    pub leaders: Vec<TopK>,
    /// By how much this step changed the count of each note.
    pub notes: BTreeMap<Diagnostic, i64>,
    /// About how much memory [sealing](crate::Dataflow::freeze) would free.
    pub unsealed_bytes: usize,
}
