//! The `simulate` command, which runs the engine under simulated faults.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use clicktally_experiments::{Simulated, simulate, simulate_failover};

use crate::outcome::{Finished, Outcome};

/// How many seeds are run to find the places that sync.
const SURVEYED_SEEDS: u64 = 50;

#[derive(clap::Args)]
pub(crate) struct Simulate {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many consecutive seeds to run
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// Run three servers on a shared log, which are killed, frozen and cut off
    #[arg(long, conflicts_with = "without_each_sync")]
    failover: bool,
    /// Test the simulator: leave out each of the engine's syncs in turn, and report the first seed that notices
    #[arg(long)]
    without_each_sync: bool,
    /// Log every change to the simulated disk and store, and the engine's own messages; use it with --runs 1
    #[arg(long)]
    trace: bool,
}

impl Simulate {
    pub(crate) fn run(self) -> Outcome {
        if self.trace {
            crate::logging::start_logging(None, Some("debug".into()))?;
        }
        let (mut out, last) = (io::stdout(), self.seed.saturating_add(self.runs - 1));
        if !self.without_each_sync {
            let Some((seed, failure)) = self.first_failure(None) else {
                writeln!(out, "ok: seeds {} to {last}", self.seed)?;
                return Ok(Finished::Clean);
            };
            writeln!(out, "seed {seed} fails: {failure}\nreplay it with --seed {seed} --runs 1 --trace")?;
            return Ok(Finished::WithFindings);
        }
        let mut finished = Finished::Clean;
        for site in BTreeSet::from_iter((0..SURVEYED_SEEDS).flat_map(|seed| simulate(seed, None).sync_sites))
        {
            match self.first_failure(Some(&site)) {
                Some((seed, failure)) => {
                    writeln!(out, "{site}: without it, seed {seed} fails: {failure:.110}")?
                }
                None => {
                    writeln!(out, "{site}: NOT MISSED by seeds {} to {last}", self.seed)?;
                    finished = Finished::WithFindings;
                }
            }
        }
        Ok(finished)
    }

    /// Runs the seeds on all cores, and returns the lowest that fails, with its failure.
    fn first_failure(&self, skipped_sync: Option<&str>) -> Option<(u64, String)> {
        let simulate: fn(u64, Option<&str>) -> Simulated =
            if self.failover { simulate_failover } else { simulate };
        let taken = AtomicU64::new(0);
        let work = || {
            let offsets = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed));
            let mut seeds =
                offsets.take_while(|offset| *offset < self.runs).map(|it| self.seed.wrapping_add(it));
            let found = seeds.find_map(|seed| Some((seed, simulate(seed, skipped_sync).failure?)));
            found.inspect(|_| taken.store(self.runs, Ordering::Relaxed))
        };
        std::thread::scope(|scope| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .filter_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .min()
        })
    }
}
