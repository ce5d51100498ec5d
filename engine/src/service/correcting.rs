//! Decides whether a correction or a revert may be logged, and logs it as an epoch of its own.

use std::sync::Arc;

use clicktally_dataflow::{Minute, WarningKind, minute_start};

use super::job::{Job, Waiter};
use super::receipt::{Status, Unavailable};
use super::registry::{CorrectionStatus, Refusal, Verdict};
use super::request::CorrectionRequest;
use super::sequencer::Sequencer;
use super::state::reach;
use crate::cluster::Command;
use crate::format::{Item, Mark, erased};

impl Sequencer {
    /// Checks a correction, and then logs it, previews it, or answers that it was applied before.
    pub(super) fn correct(&mut self, request: CorrectionRequest, mut waiter: Waiter) {
        let Verdict { id, standing, same_as, shares_with } = match self.check(&request) {
            Ok(verdict) => verdict,
            Err(cause) => return waiter.fail(cause),
        };
        let CorrectionRequest { correction, replaces, dry_run, source, mut warnings, mark, .. } = request;
        let (kind, others) = match same_as.is_empty() {
            true => (WarningKind::SharedAdjustments, &shares_with),
            false => (WarningKind::SameRows, &same_as),
        };
        if standing == CorrectionStatus::New {
            warnings.add_many(kind, "", others.len() as u64, others);
        }
        if let Some(Mark::File(mark)) = mark.as_ref().filter(|_| standing == CorrectionStatus::New) {
            for (id, _) in self.state.read().watched.iter().filter(|(_, file)| **file == mark.name) {
                if self.registry.standing_of(id) == CorrectionStatus::Applied {
                    warnings.add(WarningKind::RewrittenFile, "", &format!("{id} from {}", mark.name));
                }
            }
        }
        (waiter.receipt.id, waiter.receipt.same_as, waiter.receipt.warnings) =
            (id.clone(), same_as, warnings.clone());
        let (correction, mut items) = (Arc::new(correction), Vec::new());
        match standing {
            CorrectionStatus::New if dry_run => {
                let correction = erased(&self.eraser, &correction).map_or(correction, Arc::new);
                let mut commands = vec![Command::Apply(self.registry.next_number(), correction)];
                commands.extend(replaces.and_then(|id| self.registry.number(&id)).map(Command::Revert));
                return self.send(Job::Preview(commands, waiter));
            }
            CorrectionStatus::New => {
                items.extend(replaces.map(|id| Item::Revert { id }));
                items.push(Item::Correct { id, correction });
                items.extend(mark.map(Item::from));
                items.push(Item::Warnings { source, warnings });
            }
            CorrectionStatus::Applied | CorrectionStatus::Reverted => {
                waiter = waiter.with(if standing == CorrectionStatus::Applied {
                    Status::AlreadyApplied
                } else {
                    Status::Reverted
                });
                if let Some(Mark::File(mark)) = &mark {
                    items.push(Item::Watched { id, file: mark.name.clone() });
                }
                items.extend(mark.map(Item::from));
            }
        }
        if items.is_empty() {
            // The answer goes through the state machine, so that it comes only once the earlier request is visible.
            self.send(Job::Answer(waiter));
        } else {
            self.commit(items, vec![waiter]);
        }
    }

    pub(super) fn revert(&mut self, id: String, mut waiter: Waiter) {
        waiter.receipt.id.clone_from(&id);
        match self.registry.standing_of(&id) {
            CorrectionStatus::New => waiter.fail(Unavailable::NoSuchCorrection(id)),
            CorrectionStatus::Applied if let Err(refusal) = self.check_revert(&id) => {
                waiter.fail(refusal.into())
            }
            CorrectionStatus::Applied => {
                _ = self.commit(vec![Item::Revert { id }], vec![waiter.with(Status::Reverted)])
            }
            CorrectionStatus::Reverted => self.send(Job::Answer(waiter.with(Status::Reverted))),
        }
    }

    fn check(&self, request: &CorrectionRequest) -> Result<Verdict, Unavailable> {
        let CorrectionRequest { id, correction, replaces, mark, .. } = request;
        if let Some(unknown) =
            replaces.as_ref().filter(|id| self.registry.standing_of(id) == CorrectionStatus::New)
        {
            return Err(Unavailable::NoSuchCorrection(unknown.clone()));
        }
        let verdict = self.registry.check(id.as_deref(), correction, replaces.as_deref(), &self.eraser)?;
        if verdict.standing != CorrectionStatus::New {
            return Ok(verdict);
        }
        self.check_reach(reach(correction), correction.adjustments.iter().map(|it| it.minute).min())?;
        replaces.iter().try_for_each(|id| self.check_revert(id))?;
        // The folder watcher waits for each receipt, so the published state includes all of its earlier files.
        if let Some(Mark::File(mark)) = mark {
            let state = self.state.read();
            if let Some((id, file)) =
                verdict.shares_with.iter().find_map(|id| state.watched.get_key_value(id))
            {
                let (file, id, other_file) = (mark.name.clone(), id.clone(), file.clone());
                return Err(Refusal::SharedAdjustment { file, id, other_file }.into());
            }
        }
        Ok(verdict)
    }

    fn check_revert(&self, id: &str) -> Result<(), Refusal> {
        let reaches = self.state.read().corrections.iter().find(|it| it.id == id).and_then(|it| it.reaches);
        self.check_reach(reaches, self.registry.adjusts_from(id))
    }

    /// Refuses a change to events behind the horizon, or an adjustment to a minute whose counts retention deletes.
    /// Adjustments need no events, so they may reach behind the horizon.
    fn check_reach(&self, events_from: Option<Minute>, adjusts_from: Option<Minute>) -> Result<(), Refusal> {
        if let Some(minute) = events_from.filter(|&minute| minute < self.horizon) {
            return Err(Refusal::Expired {
                reaches: minute_start(minute),
                horizon: minute_start(self.horizon),
            });
        }
        let due = self.settings.retention.rollups_at(&self.state.read().history.latest().snapshot)[0];
        let kept = due.max(self.status.lock().health.rollups[0]);
        match adjusts_from.filter(|&minute| minute < kept) {
            Some(minute) => Err(Refusal::Deleted { reaches: minute_start(minute), kept: minute_start(kept) }),
            None => Ok(()),
        }
    }
}
