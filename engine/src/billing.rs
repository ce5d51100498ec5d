//! The files of closed billing days. A day's statement is logged and never changes, and each later change to the day's
//! counts is recorded as a restatement.
//!
//! Both are appended to one file per day, which a replay rewrites byte for byte. The service's state holds the file's
//! valid length. While the disk refuses a page, the page stays in memory, where readers find it too.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{By, Counts, Dimension, Metrics, Minute, Query, QueryError, Row};

use crate::cluster::Snapshot;
use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, Format, PREAMBLE_BYTES, create_folder};
use crate::format::frame::{self, Frame, HEADER_BYTES};
use crate::format::{Day, Entry, Item, Lines, v1};
use crate::query::Rows;

pub(crate) const FORMAT: Format = Format {
    name: "statement",
    magic: b"clicktally-B",
    version: 1,
    cure: "move the folder `state` aside, and the next start writes this file anew if the archive and the log are whole; under raw retention they are not, so restore a backup instead",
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
    /// The last bytes of that length, which are not durable yet.
    pub(super) unwritten: Arc<Vec<u8>>,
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
    /// Returns the days that an epoch closes or restates, with their new pages still to be [written](Self::write).
    /// `kept_from` is the first minute whose counts are still kept by the minute.
    pub(super) fn enter(
        &self,
        days: &BTreeMap<String, ClosedDay>,
        entry: &Entry,
        after: &Snapshot,
        kept_from: Minute,
    ) -> Result<Vec<ClosedDay>, BillingError> {
        // The epoch is logged and must be applied, so rows stay in memory if the disk has no room for them.
        let within =
            |counts, day: &Day, max_bytes| lines_of(counts, &day.minutes, max_bytes, &self.data_folder);
        let lines = |counts, day: &Day| {
            within(counts, day, self.max_bytes).or_else(|_| within(counts, day, usize::MAX))
        };
        let append = |closed: &mut ClosedDay, cause: Option<String>, lines: &Lines| {
            if cause.is_some() && lines.0.is_empty() {
                return Ok(());
            }
            closed.restatements += u64::from(cause.is_some());
            closed.append(&v1::Page {
                epoch: entry.epoch,
                arrival_ms: entry.arrival_ms,
                cause,
                lines: &lines.0,
            })
        };

        let is_moved = |minutes: &Range<Minute>| {
            after
                .minutes
                .get(after.minutes.partition_point(|it| *it < minutes.start))
                .is_some_and(|it| *it < minutes.end)
        };
        let mut changed = Vec::new();
        for mut closed in days.values().filter(|closed| is_moved(&closed.day.minutes)).cloned() {
            let restatement = lines(&after.changes, &closed.day)?;
            append(&mut closed, entry.cause().or(Some("late events".into())), &restatement)?;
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
                unwritten: Arc::default(),
            };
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

    /// Makes a day's unwritten pages durable. This may be called again after an error.
    pub(super) fn write(&self, closed: &mut ClosedDay) -> Result<(), FileError> {
        let (folder, offset) =
            (self.data_folder.join("billing"), closed.length - closed.unwritten.len() as u64);
        let path = folder.join(&closed.day.date);
        if offset == 0 {
            create_folder(&folder)?;
        }
        let file = File::open(&path, Mode::Update).map_err(FileError::at(&path))?;
        file.write_at(&closed.unwritten, offset).and_then(|()| file.sync()).map_err(FileError::at(&path))?;
        if offset == 0 {
            fs::sync_folder(&folder).map_err(FileError::at(&folder))?;
        }
        closed.unwritten = Arc::default();
        Ok(())
    }
}

impl ClosedDay {
    fn append(&mut self, page: &v1::Page<'_>) -> io::Result<()> {
        let (bytes, preamble) = (Arc::make_mut(&mut self.unwritten), FORMAT.preamble());
        let before = bytes.len();
        bytes.extend(preamble.iter().filter(|_| self.length == 0));
        let start = bytes.len();
        bytes.extend([0; HEADER_BYTES]);
        bytes.append(&mut encode(page));
        self.length += (bytes.len() - before) as u64;
        frame::write_header(&mut bytes[start..])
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
    let written_bytes = closed.length - closed.unwritten.len() as u64;
    let opened = (written_bytes > 0).then(|| File::open(&path, Mode::Read)).transpose();
    let opened = opened.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => BillingError::from(FORMAT.corrupt(&path, 0, "it is missing")),
        _ => FileError::at(&path)(error).into(),
    })?;
    let written: Box<dyn Read> = match &opened {
        Some(file) => Box::new(file.reader(0).take(written_bytes)),
        None => Box::new(io::empty()),
    };
    let mut file = BufReader::new(written.chain(&closed.unwritten[..]));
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
