//! Checks both dataflow plans against the from-scratch batch oracle at every epoch of a scenario, and shrinks any input
//! on which they differ.

mod difference;
mod shrink;
mod subject;
mod wrong;

use std::io;
use std::path::Path;

use clicktally_dataflow::Plan;

pub use self::wrong::Wrong;

use self::subject::{Subject, questions};
use crate::scenario::{Prefix, Scenario, Script};

/// A small input on which a plan and the from-scratch computation differ.
#[derive(Debug, thiserror::Error)]
#[error("{scenario} failed with seed {seed}. Shrunk from {rows} rows to {}, it fails {difference}", script.rows())]
pub struct Failure {
    scenario: Scenario,
    seed: u64,
    rows: usize,
    script: Script,
    difference: String,
}

impl Failure {
    /// Writes the input as [`Scenario::write`] does.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        self.script.write(folder)
    }
}

/// Runs a scenario with a seed, and returns how many epochs were checked. With `wrong`, it should fail.
///
/// The seed also picks 1 to 4 workers, whether they serialize, the epochs' sizes and when state is sealed.
pub fn verify(scenario: Scenario, seed: u64, wrong: Option<Wrong>) -> Result<usize, Failure> {
    let script = Script { wrong, ..scenario.script(seed) };
    let Err(first) = check(&script, &script) else { return Ok(script.epochs.len()) };
    let (rows, script) = (script.rows(), shrink::shrink(script, |smaller| check(smaller, smaller).is_err()));
    Err(Failure { scenario, seed, rows, difference: check(&script, &script).err().unwrap_or(first), script })
}

/// Runs both plans on `fed` and the oracle on `known`, and returns the first difference. The two scripts are the same
/// except in tests that show that the check can fail.
fn check(fed: &Script, known: &Script) -> Result<(), String> {
    let questions = questions();
    let mut subjects = Vec::new();
    for &plan in Plan::ALL {
        subjects.push((plan, Subject::start(plan, fed, &questions).map_err(|error| error.to_string())?));
    }
    let mut prefix = Prefix::default();
    for ((number, epoch), known) in (1..).zip(&fed.epochs).zip(&known.epochs) {
        prefix.add(known);
        let (truth, received) = (prefix.truth(), prefix.copies.len());
        for (plan, subject) in &mut subjects {
            let outcome = subject.advance(number, epoch).map_err(|error| error.to_string());
            let outcome = outcome.and_then(|()| subject.compare(&truth, received, &questions));
            outcome.and_then(|()| subject.then(epoch.then).map_err(|error| error.to_string())).map_err(
                |difference| {
                    format!("at epoch {number} (plan {plan}, workers {}), in {difference}", fed.workers)
                },
            )?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use std::sync::Arc;

    use clicktally_dataflow::{Metrics, Query, Records, Row, Schedule};
    use clicktally_engine::{Command, MemoryBudget};

    use super::*;
    use crate::scenario::Epoch;
    use clicktally_batch::Truth;
    use clicktally_dataflow::By;

    #[test]
    fn each_wrong_plan_is_caught_and_shrunk_to_a_few_rows() {
        let cases = [
            (Wrong::FirstCopyWins, Scenario::ConflictingCopies, 2),
            (Wrong::LateRowsDropped, Scenario::LateTail, 1),
            (Wrong::IdsForgotten, Scenario::RetryStorm, 2),
            (Wrong::ApproximateTop, Scenario::TopNChurn, 6),
        ];
        for (wrong, scenario, most) in cases {
            let failure = (0..8)
                .find_map(|seed| verify(scenario, seed, Some(wrong)).err())
                .unwrap_or_else(|| panic!("{wrong:?} passes"));
            assert!(failure.rows > 200 && (1..=most).contains(&failure.script.rows()), "{failure}");
            let right = Script { wrong: None, ..failure.script };
            assert_eq!(check(&right, &right), Ok(()));
        }
    }

    #[test]
    fn every_scenario_reads_back_from_its_files_with_the_same_truth() {
        for &scenario in Scenario::value_variants() {
            let (folder, script, everything) =
                (tempfile::tempdir().unwrap(), scenario.script(5), questions()[0].at(0));
            scenario.write(5, folder.path()).unwrap();
            let read = crate::scenario::read(folder.path()).unwrap();
            let (mut written, mut back) = (Prefix::default(), Prefix::default());
            for (number, epoch) in (1..).zip(&script.epochs) {
                written.add(epoch);
                read.get(&number).into_iter().for_each(|epoch| back.add(epoch));
                assert_eq!(
                    back.truth().rows(&everything),
                    written.truth().rows(&everything),
                    "{scenario} at {number}"
                );
            }
        }
    }

    /// Any eight seeds in a row cover 1 to 4 workers, with and without serialized exchange.
    #[test]
    fn both_plans_equal_batch_at_every_epoch() {
        for (&scenario, first) in Scenario::value_variants().iter().zip((0..).step_by(8)) {
            for seed in first..first + 8 {
                verify(scenario, seed, None).unwrap_or_else(|failure| panic!("{failure}"));
            }
        }
    }

    #[test]
    fn the_scenario_of_invalid_traffic_meets_every_reason_and_can_fail() {
        let (mut reasons, mut caught) = (std::collections::BTreeSet::new(), 0);
        for seed in 0..8 {
            let script = Scenario::InvalidTraffic.script(seed);
            let mut schedule = Schedule::default();
            script
                .epochs
                .iter()
                .filter_map(|epoch| epoch.rules)
                .for_each(|(from, rules)| schedule.set(from, rules));
            let copies = script
                .epochs
                .iter()
                .flat_map(|epoch| &epoch.events)
                .flat_map(Records::iter)
                .map(|it| it.event());
            let truth = Truth::new(
                copies,
                script.epochs.iter().filter_map(|it| it.applied.as_ref()).map(|(_, it)| &**it),
                &schedule,
            );
            reasons.extend(
                truth
                    .rows(&Query { by: vec![By::Reason], ..Query::default() })
                    .into_iter()
                    .map(|row| row.labels),
            );
            let mut fed = Scenario::InvalidTraffic.script(seed);
            fed.epochs.iter_mut().for_each(|epoch| epoch.rules = None);
            caught += usize::from(check(&fed, &script).is_err());
        }
        assert_eq!((reasons.len(), caught), (7, 8));
    }

    #[test]
    fn the_scenario_of_filtered_traffic_meets_the_extra_rules_and_can_fail() {
        let mut verdicts = std::collections::BTreeSet::new();
        for seed in 0..8 {
            let (script, mut prefix) = (Scenario::FilteredTraffic.script(seed), Prefix::default());
            script.epochs.iter().for_each(|epoch| prefix.add(epoch));
            verdicts.extend(
                prefix
                    .truth()
                    .events()
                    .filter_map(|(event, reason)| Some(format!("{} {}", event.kind, reason?))),
            );
            let mut fed = script.clone();
            fed.epochs.iter_mut().for_each(|epoch| epoch.extra_rules = None);
            assert!(check(&fed, &script).is_err());
        }
        for verdict in [
            "click prefetch",
            "click data_center",
            "impression prefetch",
            "impression data_center",
            "impression blocked",
        ] {
            assert!(verdicts.contains(verdict), "{verdict}");
        }
    }

    /// The oracle has no horizon, so this test compares an engine that seals to disk with one that stays in memory.
    #[test]
    fn behind_a_horizon_nothing_moves_and_hot_equals_cold() {
        let everything = questions()[0].at(0);
        let rows = |subject: &Subject| -> Vec<Row> {
            let table = subject.engine.latest().counts.table(&everything, usize::MAX).unwrap();
            table.rows().filter(|row| row.metrics != Metrics::default()).collect()
        };
        let mut forgotten = 0;
        for seed in 0..12 {
            let mut script = Script { budget: Some(MemoryBudget(0)), ..Scenario::Mixed.script(seed) };
            let mut cold = Subject::start(Plan::Tuned, &script, &[]).unwrap();
            script.budget = None;
            let mut hot = Subject::start(Plan::Tuned, &script, &[]).unwrap();
            let (mut horizon, mut ids) = (0, std::collections::BTreeSet::new());
            for (number, epoch) in (1..).zip(&mut script.epochs) {
                horizon = epoch.now.saturating_sub(6).max(horizon);
                // Drop or clamp what lies behind the horizon, as the service does before it logs an epoch.
                for records in &mut epoch.events {
                    *records = records.iter().filter(|it| it.minute() >= horizon).collect();
                    ids.extend(records.iter().map(|it| it.to_key()));
                }
                epoch.applied.iter_mut().for_each(|(_, it)| Arc::make_mut(it).adjustments.clear());
                epoch.rules.iter_mut().for_each(|(from, _)| *from = (*from).max(horizon + 1));
                let frozen = |rows: Vec<Row>| Vec::from_iter(rows.into_iter().filter(|it| it.time < horizon));
                let before = frozen(rows(&hot));
                for subject in [&mut hot, &mut cold] {
                    subject.engine.advance(number, vec![Command::Horizon(horizon)]).unwrap();
                    subject.advance(number, epoch).unwrap();
                    subject.then(epoch.then).unwrap();
                }
                assert_eq!(rows(&hot), rows(&cold), "seed {seed}, epoch {number}");
                assert_eq!(hot.engine.latest().totals, cold.engine.latest().totals, "seed {seed}");
                assert_eq!(frozen(rows(&hot)), before, "seed {seed}, epoch {number}");
            }
            forgotten += hot.engine.latest().totals.counted - ids.len() as u64;
        }
        assert!(forgotten > 50, "only {forgotten} ids came back after they were forgotten");
    }

    #[test]
    fn a_lost_catalog_or_declared_dimension_is_caught() {
        let known = Scenario::CatalogChurn.script(1);
        let faults: [fn(&mut Epoch); 2] = [
            |epoch| epoch.catalog = None,
            |epoch| {
                for records in &mut epoch.events {
                    let mut bare = Records::default();
                    records.iter().for_each(|it| bare.push(&it.event()).unwrap());
                    *records = bare;
                }
            },
        ];
        for fault in faults {
            let mut fed = known.clone();
            fed.epochs.iter_mut().skip(1).for_each(fault);
            assert!(check(&fed, &known).unwrap_err().contains("expected"));
        }
    }

    #[test]
    fn a_lost_batch_or_correction_is_caught() {
        let known = Scenario::CorrectionStorm.script(1);
        let faults: [fn(&mut Epoch); 3] =
            [|epoch| epoch.events.clear(), |epoch| epoch.applied = None, |epoch| epoch.reverted = None];
        for fault in faults {
            let mut fed = Scenario::CorrectionStorm.script(1);
            fed.epochs.iter_mut().skip(1).for_each(fault);
            assert!(check(&fed, &known).unwrap_err().contains("expected"));
        }
    }
}
