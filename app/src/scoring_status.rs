//! What a server's model has scored since the start, and the scores of the latest clicks.

use std::collections::{HashMap, VecDeque};

use clicktally_dataflow::{Key, Minute, Record, Score};

/// How many scores are remembered: all in shadow, and otherwise those of late clicks, so that none is scored twice.
const REMEMBERED: usize = 500_000;

/// The progress of scoring.
#[derive(Default)]
pub struct ScoringStatus {
    /// The first minute that has not been scored.
    pub scored_until: Minute,
    /// The number of clicks in each tenth of the range of scores.
    pub tenths: [u64; 10],
    /// How many of the scores are at or over the threshold.
    pub flagged: u64,
    /// How many minutes were not scored, because they had too many clicks to scan.
    pub skipped_minutes: u64,
    /// How many addresses, users and the like were forgotten within the hour, because there were too many.
    pub forgotten_keys: u64,
    /// Why scoring cannot go on at present.
    pub problem: Option<String>,
    scores: HashMap<Key, Score>,
    /// The keys of `scores`, oldest first.
    order: VecDeque<Key>,
}

impl ScoringStatus {
    /// Returns the score of a click, if it is among those that are remembered.
    pub fn score_of(&self, click: Record<'_>) -> Option<Score> {
        self.scores.get(click.key()).copied()
    }

    pub(crate) fn has(&self, click: Record<'_>) -> bool {
        self.scores.contains_key(click.key())
    }

    pub(crate) fn add(
        &mut self,
        scored: &[(Record<'_>, Score)],
        threshold: f64,
        is_shadow: bool,
        forgotten_keys: u64,
    ) {
        self.forgotten_keys += forgotten_keys;
        for (click, score) in scored {
            self.tenths[((score.value() * 10.0) as usize).min(9)] += 1;
            self.flagged += u64::from(score.value() >= threshold);
            if (is_shadow || click.late()) && self.scores.insert(click.to_key(), *score).is_none() {
                self.order.push_back(click.to_key());
            }
            if self.order.len() > REMEMBERED {
                self.order.pop_front().iter().for_each(|key| _ = self.scores.remove(key));
            }
        }
    }
}
