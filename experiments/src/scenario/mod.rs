//! Seeded correctness scenarios. Each is a small, hostile input with so few ids, ads and minutes that copies,
//! corrections and rules keep colliding.

mod catalogs;
mod files;
mod prefix;
mod script;
mod writer;

use std::sync::Arc;

use clicktally_dataflow::{Catalog, Minute};
use clicktally_engine::MemoryBudget;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

pub(crate) use self::files::read;
pub(crate) use self::prefix::Prefix;
pub(crate) use self::script::{DIMENSIONS, Epoch, FIRST_MINUTE, Script, Then};

use self::script::Knobs;
use self::writer::Writer;
use crate::random::Random;

/// A kind of difficult input. A scenario and a seed together determine one input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Scenario {
    /// Every event arrives many times
    RetryStorm,
    /// Copies of one id differ in their time, dimensions and price
    ConflictingCopies,
    /// Events arrive out of time order
    LateTail,
    /// One ad has most of the traffic
    HotAd,
    /// Voids, replacements, scores, adjustments and reverts in most epochs
    CorrectionStorm,
    /// Many ads tie for the top while the window slides and leaders are voided
    TopNChurn,
    /// A few addresses and users trigger every validity rule, while the rules and block lists change
    InvalidTraffic,
    /// Days of history across a daylight saving change, with late events and corrections throughout
    LongHistory,
    /// The engine crashes after most epochs, and replays from its last checkpoint with a random number of workers
    Crash,
    /// All state leaves memory after each epoch, so every copy and correction finds its id on disk
    Eviction,
    /// Copies, conflicts, late events, a hot ad, corrections and rule changes, all at once
    Mixed,
    /// Copies differ in their declared dimensions and currency, and a second dimension is declared halfway
    DeclaredDimensions,
    /// Ads move and are repriced in the catalog, back in time, among copies, voids, seals and crashes
    CatalogChurn,
    /// Prefetches, data centers and invalid impressions, while those rules and the others change
    FilteredTraffic,
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(clap::ValueEnum::to_possible_value(self).unwrap_or_else(|| "".into()).get_name())
    }
}

impl Scenario {
    fn knobs(self) -> Knobs {
        let calm = Knobs {
            ids: 300,
            ads: 8,
            minutes: 12,
            max_copies: 2,
            conflicts: 0.0,
            late: 0.05,
            hot: 0.0,
            corrections: 0.0,
            rules: 0.0,
            extras: 0.0,
            catalog: 0.0,
            extra_rules: 0.0,
        };
        match self {
            Self::RetryStorm => Knobs { ids: 100, max_copies: 12, ..calm },
            Self::ConflictingCopies => Knobs { ids: 150, max_copies: 5, conflicts: 0.8, ..calm },
            Self::LateTail => Knobs { minutes: 90, late: 0.6, ..calm },
            Self::HotAd => Knobs { hot: 0.8, ..calm },
            Self::CorrectionStorm => {
                Knobs { ids: 60, max_copies: 4, conflicts: 0.3, corrections: 0.9, ..calm }
            }
            Self::TopNChurn => Knobs { ads: 60, corrections: 0.5, ..calm },
            Self::InvalidTraffic => Knobs {
                ads: 3,
                minutes: 3,
                conflicts: 0.3,
                late: 0.4,
                hot: 0.5,
                corrections: 0.5,
                rules: 0.15,
                ..calm
            },
            Self::LongHistory => {
                Knobs { minutes: 3 * 1440, ads: 4, conflicts: 0.3, late: 0.4, corrections: 0.5, ..calm }
            }
            Self::FilteredTraffic => {
                Knobs { ads: 6, extra_rules: 0.25, extras: 0.1, catalog: 0.1, ..Self::Mixed.knobs() }
            }
            Self::DeclaredDimensions => Knobs { ids: 150, max_copies: 4, extras: 0.7, ..Self::Mixed.knobs() },
            Self::CatalogChurn => Knobs { ads: 10, extras: 0.3, catalog: 0.6, ..Self::Mixed.knobs() },
            Self::Crash | Self::Eviction | Self::Mixed => Knobs {
                ads: 25,
                max_copies: 3,
                conflicts: 0.4,
                late: 0.3,
                hot: 0.3,
                corrections: 0.5,
                rules: 0.1,
                ..calm
            },
        }
    }

    /// Writes the scenario's input for a seed: `events.jsonl`, `diffs.jsonl`, `commands.jsonl` with the reverts and
    /// rule changes, and `catalog-EPOCH.jsonl` for each epoch that replaces the catalog.
    pub fn write(self, seed: u64, folder: &std::path::Path) -> std::io::Result<()> {
        self.script(seed).write(folder)
    }

    pub(crate) fn script(self, seed: u64) -> Script {
        let mut writer = Writer { knobs: self.knobs(), random: Random::seed_from_u64(seed) };
        let mut arrivals = writer.arrivals().into_iter().peekable();
        let max_epoch_rows = *[15, 40, 150].choose(&mut writer.random).unwrap_or(&1);
        let sealing = *[0.0, 0.3, 0.6, 1.0].choose(&mut writer.random).unwrap_or(&0.0);
        let (mut epochs, mut now) = (Vec::<Epoch>::new(), FIRST_MINUTE);
        let mut catalog = Catalog::default();
        while arrivals.peek().is_some() {
            let random = &mut writer.random;
            let rows: Vec<_> = arrivals.by_ref().take(random.random_range(0..=max_epoch_rows)).collect();
            now = rows
                .last()
                .map_or(now + random.random_range(0..2), |(arrival_ms, _)| (arrival_ms / 60_000) as Minute);
            let mut rows: Vec<_> = rows.iter().map(|(_, record)| record.record()).collect();
            rows.shuffle(random);
            let events = rows
                .chunks(random.random_range(1..30))
                .map(|chunk| chunk.iter().copied().collect())
                .collect();
            let then = match (self, random.random_range(0..8)) {
                (Self::Eviction, _) | (Self::Crash, 0) => Then::Seal,
                (Self::Crash, 1..3) => Then::Freeze,
                (Self::Crash, _)
                | (Self::DeclaredDimensions | Self::CatalogChurn | Self::FilteredTraffic, 6..) => {
                    Then::Crash(random.random_range(1..=4))
                }
                _ if !random.random_bool(sealing) => Then::Nothing,
                (_, 0) => Then::Restart(random.random_range(1..=4)),
                (_, 1..4) => Then::Freeze,
                _ => Then::Seal,
            };
            let reverted = random
                .random_bool(writer.knobs.corrections / 2.0)
                .then(|| format!("fix-{}", random.random_range(0..=epochs.len())));
            let is_corrected = random.random_bool(writer.knobs.corrections);
            let applied =
                is_corrected.then(|| (format!("fix-{}", epochs.len()), Arc::new(writer.correction())));
            let is_revised =
                (writer.knobs.rules > 0.0 && epochs.is_empty()) || writer.chance(writer.knobs.rules);
            let rules = is_revised.then(|| writer.rules(epochs.is_empty()));
            let catalog = writer.chance(writer.knobs.catalog).then(|| {
                catalog = writer.catalog_after(&catalog);
                catalog.clone()
            });
            let is_revised = (writer.knobs.extra_rules > 0.0 && epochs.is_empty())
                || writer.chance(writer.knobs.extra_rules);
            let extra_rules = is_revised.then(|| writer.extra_rules(epochs.is_empty()));
            epochs.push(Epoch { events, applied, reverted, rules, extra_rules, catalog, now, then });
        }
        // Add empty epochs, so that the windows keep sliding after the traffic stops.
        epochs.extend([1, 3, 200].map(|later| Epoch { now: now + later, ..Epoch::default() }));
        let budget = [0, 40_000, 1 << 30]
            .choose(&mut writer.random)
            .filter(|_| sealing > 0.0)
            .copied()
            .map(MemoryBudget);
        let budget =
            if matches!(self, Self::Crash | Self::Eviction) { Some(MemoryBudget(0)) } else { budget };
        Script { wrong: None, budget, workers: 1 + (seed % 4) as usize, serialize: seed / 4 % 2 == 1, epochs }
    }
}
