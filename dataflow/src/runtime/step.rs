//! The options of a dataflow, and the input and output of one step.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::network::ClusterNetwork;
use crate::counts::Counts;
use crate::model::findings::Diagnostic;
use crate::model::{Correction, Dimension, Minute, Ranking, Records, Rules, TopK, string_enum};

string_enum! {
    /// The set of operators that the graph is built from. Both plans give the same output at every step.
    #[derive(Default)]
    Plan, "plan" {
        #[default]
        Tuned = "tuned",
        Reference = "reference",
    }
}

/// The configuration of a dataflow: what it computes, and on which workers.
#[derive(Debug, Clone)]
pub struct Options {
    /// The set of operators to build the graph from.
    pub plan: Plan,
    /// The number of worker threads in this process. Zero is treated as one.
    pub workers: usize,
    /// Whether workers serialize what they exchange, as workers in different processes must.
    pub serialize: bool,
    /// The dimensions that counts are grouped by. A query sees the other dimensions as empty.
    pub dimensions: Vec<Dimension>,
    /// The top-k lists to maintain.
    pub rankings: Vec<Ranking>,
    /// The connections to the other processes, if this is a cluster. Every process then runs `workers` workers.
    pub mesh: Option<ClusterNetwork>,
    /// The approximate limit on the sealed clicks that one step may load for the validity rules and keep in memory.
    /// Clicks beyond the limit are read from the store again when they are next needed.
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

/// The input of one step. The order of its events and corrections does not matter.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Input {
    /// The new events, which may include duplicates.
    pub events: Vec<Records>,
    /// The corrections to apply, each with its unique number. Where two disagree, the higher number prevails.
    pub applied: Vec<(u64, Arc<Correction>)>,
    /// The corrections to revert, each with exactly the number and contents that it was applied with.
    pub reverted: Vec<(u64, Arc<Correction>)>,
    /// The new current minute, if it changes. Sliding windows end with this minute, which starts at 0.
    pub clock: Option<Minute>,
    /// Changes of the validity rules, in order, each with the minute that it applies from.
    pub rules: Vec<(Minute, Rules)>,
    /// The new horizon, if it advances: the minute before which ids are forgotten and their counts are final. No event
    /// may be older than the horizon, though an adjustment may. Only the tuned plan has a horizon.
    pub horizon: Option<Minute>,
}

impl Input {
    /// Returns whether there are events, or corrections of single events.
    pub(super) fn has_rows(&self) -> bool {
        !self.events.is_empty()
            || self.applied.iter().chain(&self.reverted).any(|(_, it)| !it.actions.is_empty())
    }

    /// Returns the input for the other processes of a [`ClusterNetwork`] when one process is given all of `self`. It
    /// holds only what every worker must know: blocks, rules and the horizon.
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

/// The result of one step in this process.
#[derive(Clone, Default)]
pub struct Output {
    /// All counts as of the end of the step.
    pub counts: Counts,
    /// The changes that this step made to the counts.
    pub changes: Counts,
    /// The top-k list for each of [`Options::rankings`], in the same order.
    pub leaders: Vec<TopK>,
    /// The change that this step made to the count of each diagnostic.
    pub notes: BTreeMap<Diagnostic, i64>,
    /// An estimate of the memory that [freezing](crate::Dataflow::freeze) and then sealing the state would free.
    pub unsealed_bytes: usize,
}
