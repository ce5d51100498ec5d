//! The types that describe a scenario: its parameters, and the script of epochs that is generated from them.

use std::sync::Arc;

use clicktally_dataflow::{Catalog, Correction, ExtraRules, Minute, Records, Rules};
use clicktally_engine::MemoryBudget;

use crate::verify::Wrong;

/// 2026-03-08T06:55Z, five minutes before New York's clocks go forward.
pub(crate) const FIRST_MINUTE: Minute = 29_549_215;

/// The dimensions that scenarios declare, in the order of their names.
pub(crate) const DIMENSIONS: [&str; 2] = ["creative", "placement"];

/// One generated input, and the engine configuration to run it with.
#[derive(Debug, Clone)]
pub(crate) struct Script {
    pub(crate) wrong: Option<Wrong>,
    pub(crate) workers: usize,
    pub(crate) serialize: bool,
    /// The tuned plan's memory budget, which decides how much sealed state stays in memory. `None` runs without a disk.
    pub(crate) budget: Option<MemoryBudget>,
    pub(crate) epochs: Vec<Epoch>,
}

/// The input of one epoch, and what happens to the engine after it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Epoch {
    pub(crate) events: Vec<Records>,
    pub(crate) applied: Option<(String, Arc<Correction>)>,
    pub(crate) reverted: Option<String>,
    pub(crate) rules: Option<(Minute, Rules)>,
    pub(crate) extra_rules: Option<(Minute, ExtraRules)>,
    /// The catalog that replaces the one before.
    pub(crate) catalog: Option<Catalog>,
    pub(crate) now: Minute,
    pub(crate) then: Then,
}

/// What the tuned plan does with its state after an epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Then {
    #[default]
    Nothing,
    /// The state is frozen, so the next epochs find it in immutable memtables.
    Freeze,
    /// The state is sealed, so the next epochs find it on disk.
    Seal,
    /// The state is sealed, and a new engine with this many workers starts from that checkpoint.
    Restart(usize),
    /// A new engine with this many workers starts from the last checkpoint, if any, and replays the epochs since.
    Crash(usize),
}

/// The parameters that distinguish the scenarios. Each `f64` is a probability.
#[derive(Clone, Copy)]
pub(super) struct Knobs {
    pub(super) ids: u32,
    pub(super) ads: u32,
    pub(super) minutes: u32,
    pub(super) max_copies: u32,
    pub(super) conflicts: f64,
    pub(super) late: f64,
    pub(super) hot: f64,
    pub(super) corrections: f64,
    /// The probability that the validity rules change in an epoch. Above zero, the first epoch always sets rules.
    pub(super) rules: f64,
    /// The probability that an event has declared dimensions and a currency.
    pub(super) extras: f64,
    /// The probability that the catalog changes in an epoch.
    pub(super) catalog: f64,
    /// The probability that the extra rules change in an epoch, and that an event is a prefetch.
    pub(super) extra_rules: f64,
}
