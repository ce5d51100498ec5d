//! What a scenario is made of: its settings, and the script of epochs that they give.

use std::sync::Arc;

use clicktally_dataflow::{Correction, Minute, Records, Rules};
use clicktally_engine::MemoryBudget;

use crate::verify::Wrong;

/// 2026-03-08T06:55Z, five minutes before New York's clocks go forward.
pub(crate) const FIRST_MINUTE: Minute = 29_549_215;

/// One input, and the machine to run it on.
#[derive(Debug, Clone)]
pub(crate) struct Script {
    pub(crate) wrong: Option<Wrong>,
    pub(crate) workers: usize,
    pub(crate) serialize: bool,
    /// The memory of the tuned plan, if it has a disk. It decides how much of what is sealed stays in memory.
    pub(crate) budget: Option<MemoryBudget>,
    pub(crate) epochs: Vec<Epoch>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Epoch {
    pub(crate) events: Vec<Records>,
    pub(crate) applied: Option<(String, Arc<Correction>)>,
    pub(crate) reverted: Option<String>,
    pub(crate) rules: Option<(Minute, Rules)>,
    pub(crate) now: Minute,
    pub(crate) then: Then,
}

/// What the tuned plan does with its state after an epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Then {
    #[default]
    Nothing,
    /// The next epochs find it frozen in memory.
    Freeze,
    /// They find it on disk.
    Seal,
    /// They run in another engine, which starts from the checkpoint with so many workers.
    Restart(usize),
    /// The same, but from whichever checkpoint there is, and the epochs since are replayed.
    Crash(usize),
}

/// The knobs that tell the scenarios apart. Shares are probabilities.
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
    /// That the rules change in an epoch. If so, they are on from the first.
    pub(super) rules: f64,
}
