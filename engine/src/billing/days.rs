//! Closed billing days. A day's statement is logged and never changes, and each later change to the day's counts is
//! recorded as a restatement. Both are pages of the day's file.

use std::collections::BTreeMap;
use std::path::Path;

use clicktally_dataflow::format::decode_prefix;
use clicktally_dataflow::{Filter, Minute};

use super::lines::Billing;
use super::pages::{BillingError, PageFile};
use crate::cluster::Snapshot;
use crate::format::{Day, Entry, Item, Lines, v1};

/// A billing day that has been closed.
#[derive(Debug, Clone)]
pub struct ClosedDay {
    /// The day's date, time zone, minutes and currency.
    pub day: Day,
    /// When the day was closed, in Unix milliseconds.
    pub arrival_ms: i64,
    /// How many epochs have restated the day.
    pub restatements: u64,
    /// The epoch that closed the day.
    pub epoch: u64,
    pub(crate) file: PageFile,
}

/// One record of a day's file: the statement, or one epoch's restatement of it.
#[derive(Debug)]
pub struct Page {
    /// The epoch that wrote the page.
    pub epoch: u64,
    /// When that epoch was logged, in Unix milliseconds.
    pub arrival_ms: i64,
    /// The cause of a restatement, or `None` for the statement.
    pub cause: Option<String>,
    /// The statement's lines, or for a restatement the differences to add to them.
    pub lines: Lines,
}

/// Returns the days that an epoch closes or restates, with their new pages still to be written. `kept_from` is the first
/// minute whose counts are still kept by the minute.
pub(crate) fn enter_days(
    billing: &Billing,
    days: &BTreeMap<String, ClosedDay>,
    entry: &Entry,
    after: &Snapshot,
    kept_from: Minute,
) -> Result<Vec<ClosedDay>, BillingError> {
    let lines = |counts, day: &Day| billing.lines(counts, &day.minutes, &Filter::default(), &day.currency);
    let append = |closed: &mut ClosedDay, cause: Option<String>, lines: &Lines| {
        if cause.is_some() && lines.0.is_empty() {
            return Ok(());
        }
        closed.restatements += u64::from(cause.is_some());
        closed.file.append(&v1::Page {
            epoch: entry.epoch,
            arrival_ms: entry.arrival_ms,
            cause,
            lines: &lines.0,
        })
    };
    let mut changed = Vec::new();
    for mut closed in days.values().filter(|closed| after.has_changed(&closed.day.minutes)).cloned() {
        let restatement = lines(&after.changes, &closed.day)?;
        append(&mut closed, Some(entry.cause_of_restatement()), &restatement)?;
        changed.push(closed);
    }
    for item in &entry.items {
        let Item::Close { day, statement } = item else { continue };
        let (arrival_ms, epoch, file) = (entry.arrival_ms, entry.epoch, PageFile::new(&day.date, 0));
        let mut closed = ClosedDay { day: day.clone(), arrival_ms, restatements: 0, epoch, file };
        append(&mut closed, None, statement)?;
        // The statement was computed from an earlier snapshot, so restate whatever has changed since.
        if day.minutes.start >= kept_from {
            let cause = "what came while it was closed, or was mended since".to_owned();
            append(&mut closed, Some(cause), &lines(&after.counts, day)?.minus(statement))?;
        }
        changed.push(closed);
    }
    Ok(changed)
}

/// Visits the pages of a closed day's file in order.
pub(crate) fn read_pages<E: From<BillingError>>(
    data_folder: &Path,
    closed: &ClosedDay,
    mut visit: impl FnMut(Page) -> Result<(), E>,
) -> Result<(), E> {
    let decode = |bytes: &[u8]| {
        let (v1::Page { epoch, arrival_ms, cause, lines }, _) = decode_prefix(bytes)?;
        Ok(Page { epoch, arrival_ms, cause, lines: Lines::decode(lines)? })
    };
    closed.file.read(data_folder, 0, decode, |page| visit(page).map(|()| true))
}
