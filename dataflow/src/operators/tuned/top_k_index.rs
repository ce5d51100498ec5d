//! The click total of each ad, with an ordered index of only the highest totals.
//!
//! Most changes are to ads far from the top, and cost one hash look-up. The index holds exactly the ads that rank above
//! a floor, up to three times as many as the list needs. It is rebuilt from all totals only when retractions leave it
//! with too few.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::model::{Labels, TopK};

/// An ad's total and the ad, ordered so that the highest total sorts first.
type Rank = (Reverse<i64>, Labels);

pub(super) struct TopKIndex {
    depth: usize,
    totals: HashMap<Labels, i64>,
    best: BTreeSet<Rank>,
    /// The cut-off: `best` holds exactly the ads that rank above it. `None` if `best` holds every ad with a positive
    /// total.
    floor: Option<Rank>,
}

impl TopKIndex {
    pub(super) fn new(depth: usize) -> Self {
        Self { depth, totals: HashMap::new(), best: BTreeSet::new(), floor: None }
    }

    /// Applies and drains a small batch of changes. It first reads all their totals, so that the cache misses overlap.
    pub(super) fn add_all(&mut self, changes: &mut Vec<(Labels, i64)>) {
        std::hint::black_box(changes.iter().filter(|(ad, _)| self.totals.contains_key(ad)).count());
        changes.drain(..).for_each(|(ad, clicks)| self.add(ad, clicks));
    }

    fn add(&mut self, ad: Labels, clicks: i64) {
        if clicks == 0 {
            return;
        }
        let old = match self.totals.entry(ad.clone()) {
            Entry::Occupied(total) if *total.get() + clicks == 0 => total.remove(),
            entry => {
                let total = entry.or_default();
                std::mem::replace(total, *total + clicks)
            }
        };
        let mut rank = (Reverse(old), ad);
        if self.is_indexed(&rank) {
            self.best.remove(&rank);
        }
        rank.0 = Reverse(old + clicks);
        if self.is_indexed(&rank) {
            self.best.insert(rank);
            if self.best.len() > self.capacity() {
                self.floor = self.best.pop_last();
            }
        }
    }

    /// Returns the top `depth` ads, after rebuilding the index if it holds too few.
    pub(super) fn leaders(&mut self) -> TopK {
        if self.best.len() < self.depth && self.floor.is_some() {
            let positive = self.totals.iter().filter(|(_, total)| **total > 0);
            let mut ranks: Vec<Rank> = positive.map(|(ad, &total)| (Reverse(total), ad.clone())).collect();
            let capacity = self.capacity();
            self.floor = (ranks.len() > capacity).then(|| ranks.select_nth_unstable(capacity).1.clone());
            self.best = ranks.into_iter().take(capacity).collect();
        }
        self.best
            .iter()
            .take(self.depth)
            .map(|(Reverse(total), ad)| (ad.clone(), i128::from(*total)))
            .collect()
    }

    fn capacity(&self) -> usize {
        self.depth.saturating_mul(3)
    }

    fn is_indexed(&self, rank: &Rank) -> bool {
        rank.0.0 > 0 && self.floor.as_ref().is_none_or(|floor| rank < floor)
    }
}
