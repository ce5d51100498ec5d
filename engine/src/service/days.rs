//! Closes billing days, and reads their statements back.

use super::api::Service;
use super::audit_error::AuditError;
use super::receipt::Unavailable;
use crate::billing::{BillingError, ClosedDay, Page, lines_of, read_pages};
use crate::cluster::Snapshot;
use crate::format::Day;

impl Service {
    /// Closes a billing day, with a statement of its counts in the snapshot `at`. Blocks until that is logged and
    /// visible.
    pub fn close_day(&self, day: Day, at: &Snapshot, by: Option<String>) -> Result<(), AuditError> {
        if day.minutes.start < at.counts.kept_from() {
            return Err(AuditError::Forgotten {
                what: "retention has left counts",
                from: clicktally_dataflow::minute_start(at.counts.kept_from()),
            });
        }
        self.check_writable()?;
        let statement = lines_of(
            &at.counts,
            &day.minutes,
            &Default::default(),
            &day.currency,
            self.audit_bytes(),
            &self.raw.folder,
        )?;
        if statement.0.len() > self.budget.statement() {
            return Err(Unavailable::StatementTooLarge(self.budget.statement()).into());
        }
        Ok(self
            .write_as(by, 0, super::request::Work::CloseDay(Day { epoch: at.epoch, ..day }, statement))?
            .wait()
            .map(drop)?)
    }

    /// Visits a closed day's statement, and then its restatements in order. Blocks on file I/O.
    pub fn read_day<E: From<BillingError>>(
        &self,
        closed: &ClosedDay,
        visit: impl FnMut(Page) -> Result<(), E>,
    ) -> Result<(), E> {
        read_pages(&self.raw.folder, closed, visit)
    }
}
