//! Runs the real engine on a simulated disk, clock and object store, under faults that a seed decides.
//!
//! After each fault it checks that nothing acknowledged is lost or doubled and that the answers equal the batch oracle's.
//! Once the faults stop, the engine must make progress.

mod client;
mod failover;
mod model;
mod replica;
mod run;
mod work;

use std::collections::BTreeSet;
use std::time::Duration;

use clicktally_engine::simulated::Machine;

use self::model::Mismatch;
use self::run::Run;
use crate::scenario::FIRST_MINUTE;

/// The outcome of one seed.
#[derive(Debug, PartialEq, Eq)]
pub struct Simulated {
    /// What went wrong, if anything did.
    pub failure: Option<String>,
    /// A hash of everything that happened to the disk and the store. It is the same whenever the seed is run.
    pub trace: u64,
    /// The places in the engine's source, as `file:line`, that synced a file or a folder.
    pub sync_sites: BTreeSet<String>,
}

/// Runs one seed. The syncs at `skipped_sync` do nothing, which should make some seed fail.
pub fn simulate(seed: u64, skipped_sync: Option<&str>) -> Simulated {
    on_machine(seed, skipped_sync, |machine| Run::new(machine, seed).run())
}

/// Works like [`simulate`], with three servers on a shared log.
pub fn simulate_failover(seed: u64, skipped_sync: Option<&str>) -> Simulated {
    on_machine(seed, skipped_sync, |machine| failover::run(machine, seed))
}

fn on_machine(
    seed: u64,
    skipped_sync: Option<&str>,
    run: impl FnOnce(&Machine) -> Result<(), Mismatch>,
) -> Simulated {
    let start = Duration::from_secs(u64::from(FIRST_MINUTE + 10) * 60);
    let machine = Machine::new(seed, start, skipped_sync.map(String::from));
    let failure = run(&machine).err().map(|mismatch| match mismatch {
        Mismatch::Unreadable(it) | Mismatch::Wrong(it) => it,
        Mismatch::Forked => "a rebuilt folder is refused its own archive".into(),
    });
    Simulated { failure, trace: machine.trace(), sync_sites: machine.sync_sites() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_acknowledged_is_lost_or_doubled_under_faults() {
        // Seed 673 crashes while a restore replaces the log, and 5632 cuts the power just after a replay's
        // checkpoint. Seeds 858 and 9318 restore a backup of a log that was not all synced.
        for seed in (0..120).chain([673, 858, 5632, 9318]) {
            assert_eq!(
                simulate(seed, None).failure,
                None,
                "replay it with `clicktally simulate --seed {seed} --runs 1`"
            );
        }
    }

    #[test]
    fn servers_on_a_shared_log_keep_one_history_under_faults() {
        for seed in 0..40 {
            let how = format!("replay it with `clicktally simulate --failover --seed {seed} --runs 1`");
            assert_eq!(simulate_failover(seed, None).failure, None, "{how}");
        }
        assert_eq!(simulate_failover(0, None), simulate_failover(0, None));
    }

    #[test]
    fn a_seed_replays_exactly() {
        let runs = || Vec::from_iter((0..8).map(|seed| simulate(seed, None)));
        let first = runs();
        assert_eq!(runs(), first);
        assert_ne!(first[0].trace, first[1].trace);
    }

    /// `clicktally simulate --without-each-sync` does this for every sync, some of which take many seeds.
    #[test]
    fn a_missing_sync_of_an_sstable_or_of_a_closed_day_is_found() {
        let sites = simulate(0, None).sync_sites.into_iter().chain(simulate(1, None).sync_sites);
        let sites =
            BTreeSet::from_iter(sites.filter(|it| it.contains("lsm/writer.rs") || it.contains("billing/")));
        assert_eq!(sites.len(), 3);
        for site in sites {
            assert!((0..300).any(|seed| simulate(seed, Some(&site)).failure.is_some()), "{site}");
        }
    }
}
