//! The files of closed billing days. A day's statement is logged and never changes, and each later change to the day's
//! counts is recorded as a restatement.
//!
//! Both are appended to one file per day, which a replay rewrites byte for byte. The service's state holds the file's
//! valid length.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{By, Counts, Dimension, Metrics, Minute, Query, QueryError, Row};

use crate::cluster::Snapshot;
use crate::env::{FileError, Format, PREAMBLE_BYTES, create_folder, sync_folder};
use crate::format::frame::{self, Frame, HEADER_BYTES};
use crate::format::{Day, Entry, Item, Lines, v1};
use crate::query::Rows;

pub(crate) const FORMAT: Format = Format {
    name: "statement",
    magic: b"clicktally-B",
    version: 1,
    cure: "delete the folder `state`, and the next start writes it anew from the archive and the log",
};

/// Why a statement cannot be made, written or read.
#[derive(Debug, thiserror::Error)]
pub enum BillingError {
    /// The day's counts cannot be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// The day's file is damaged.
    #[error(transparent)]
    File(#[from] FileError),
    /// The day's file, or a temporary one, cannot be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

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
    /// The valid length of the day's file in bytes, which is where the next page goes.
    pub(super) length: u64,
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

/// The writer of the day files in the data folder's `billing` folder.
pub(crate) struct Billing {
    pub(super) data_folder: PathBuf,
    pub(super) max_bytes: usize,
}

impl Billing {
    /// Writes the statements and restatements that an epoch causes, and returns the affected days in their new state.
    /// `kept_from` is the first minute whose counts are still kept by the minute.
    pub(super) fn enter(
        &self,
        days: &BTreeMap<String, ClosedDay>,
        entry: &Entry,
        after: &Snapshot,
        kept_from: Minute,
    ) -> Result<Vec<ClosedDay>, BillingError> {
        let lines = |counts, day: &Day| lines_of(counts, &day.minutes, self.max_bytes, &self.data_folder);
        let page = |cause, lines| Page { epoch: entry.epoch, arrival_ms: entry.arrival_ms, cause, lines };
        let is_moved = |minutes: &Range<Minute>| {
            after
                .minutes
                .get(after.minutes.partition_point(|it| *it < minutes.start))
                .is_some_and(|it| *it < minutes.end)
        };
        let mut changed = Vec::new();
        for mut closed in days.values().filter(|closed| is_moved(&closed.day.minutes)).cloned() {
            let restatement =
                page(entry.cause().or(Some("late events".into())), lines(&after.changes, &closed.day)?);
            self.append(&mut closed, &restatement)?;
            changed.push(closed);
        }
        for item in &entry.items {
            let Item::Close { day, statement } = item else { continue };
            let mut closed = ClosedDay {
                day: day.clone(),
                arrival_ms: entry.arrival_ms,
                restatements: 0,
                epoch: entry.epoch,
                length: 0,
            };
            self.append(&mut closed, &page(None, statement.clone()))?;
            // The statement was computed from an earlier snapshot, so restate whatever has changed since.
            if day.minutes.start >= kept_from {
                let cause = "what came while it was closed, or was mended since".to_owned();
                self.append(&mut closed, &page(Some(cause), lines(&after.counts, day)?.minus(statement)))?;
            }
            changed.push(closed);
        }
        Ok(changed)
    }

    /// Writes and syncs a page at the end of a day's file, unless it is an empty restatement.
    fn append(&self, closed: &mut ClosedDay, page: &Page) -> Result<(), BillingError> {
        if page.cause.is_some() && page.lines.0.is_empty() {
            return Ok(());
        }
        let (folder, mut bytes) = (self.data_folder.join("billing"), vec![0; HEADER_BYTES]);
        let Page { epoch, arrival_ms, .. } = *page;
        bytes.extend(encode(&v1::Page {
            epoch,
            arrival_ms,
            cause: page.cause.clone(),
            lines: &page.lines.0,
        }));
        frame::write_header(&mut bytes)?;
        if closed.length == 0 {
            create_folder(&folder)?;
            bytes.splice(..0, FORMAT.preamble());
        }
        let file =
            File::options().create(true).write(true).truncate(false).open(folder.join(&closed.day.date))?;
        file.write_all_at(&bytes, closed.length).and_then(|()| file.sync_data())?;
        if closed.length == 0 {
            sync_folder(&folder)?;
        }
        closed.length += bytes.len() as u64;
        closed.restatements += u64::from(page.cause.is_some());
        Ok(())
    }
}

/// Returns the lines of a statement for `minutes`. Rows beyond `max_bytes` spill to a temporary file in `folder`.
pub(crate) fn lines_of(
    counts: &Counts,
    minutes: &Range<Minute>,
    max_bytes: usize,
    folder: &Path,
) -> Result<Lines, BillingError> {
    let by = [Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId].map(By::Dimension).into();
    let (rows, mut lines) = (
        Rows::within(counts, &Query { minutes: minutes.clone(), by, ..Query::default() }, max_bytes, folder)?,
        Lines::default(),
    );
    for Row { labels, metrics: Metrics { clicks, invalid_clicks, cost, .. }, .. } in rows.iter() {
        let mut texts = labels.texts();
        lines.push(&crate::format::Line {
            labels: [(); 3].map(|()| texts.next().unwrap_or("")),
            clicks,
            invalid_clicks,
            cost,
        });
    }
    Ok(rows.finish().map(|()| lines)?)
}

/// Visits the pages of a closed day's file in order.
pub(crate) fn read_pages<E: From<BillingError>>(
    data_folder: &Path,
    closed: &ClosedDay,
    mut visit: impl FnMut(Page) -> Result<(), E>,
) -> Result<(), E> {
    let path = data_folder.join("billing").join(&closed.day.date);
    let mut file = BufReader::new(File::open(&path).map_err(BillingError::from)?.take(closed.length));
    FORMAT.check(&mut file, &path).map_err(BillingError::from)?;
    let (mut offset, mut payload) = (PREAMBLE_BYTES, Vec::new());
    while offset < closed.length {
        let is_whole =
            matches!(frame::read(&mut file, &mut payload).map_err(BillingError::from)?, Frame::Whole);
        let page = decode_prefix(&payload).and_then(|(v1::Page { epoch, arrival_ms, cause, lines }, _)| {
            Ok(Page { epoch, arrival_ms, cause, lines: Lines::decode(lines)? })
        });
        let corrupt = |why| BillingError::from(FORMAT.corrupt(&path, offset, why));
        match page {
            _ if !is_whole => Err(corrupt("a checksum does not match"))?,
            Err(_) => Err(corrupt("a page cannot be decoded"))?,
            Ok(page) => visit(page)?,
        }
        offset += (HEADER_BYTES + payload.len()) as u64;
    }
    Ok(())
}
