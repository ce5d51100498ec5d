//! Closed days. A statement is logged and never changes; whatever moves its day later is a restatement beside it.
//!
//! Both are appended to the day's file, which a replay writes again byte for byte. The books hold its length.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bincode::Options as _;
use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{By, Counts, Dimension, Metrics, Minute, Money, Query, Row, Warnings};
use serde::Deserialize;

use super::Service;
use crate::audit::AuditError;
use crate::engine::Snapshot;
use crate::files::{Format, PREAMBLE_BYTES, create_folder, sync_folder};
use crate::format::v1;
use crate::log::frame::{self, Frame, HEADER_BYTES};
use crate::log::{Entry, Item};
use crate::rows::Rows;

const FORMAT: Format = Format {
    name: "statement",
    magic: b"clicktally-B",
    version: 1,
    cure: "delete the folder `state`, and the next start writes it anew from the archive and the log",
};

/// A day of billing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Day {
    /// Such as `2026-05-28`.
    pub date: String,
    /// Its time zone's name.
    pub tz: String,
    /// Its minutes.
    pub minutes: Range<Minute>,
    /// What its costs are in.
    pub currency: String,
    /// The epoch that its statement is of.
    pub epoch: u64,
    /// Whether it was closed without a passed watermark and a clean reconciliation being asked for.
    pub is_forced: bool,
    /// What made it doubtful when it was closed.
    pub doubts: Warnings,
}

/// A day that is closed.
#[derive(Debug, Clone)]
pub struct Closed {
    /// The day.
    pub day: Day,
    /// When it was closed, in Unix milliseconds.
    pub arrival_ms: i64,
    /// How many epochs have restated it.
    pub restatements: u64,
    /// The epoch that closed it.
    pub epoch: u64,
    pub(super) length: u64,
}

/// A row of a statement, or by how much one is restated.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line<'a> {
    /// The advertiser, the campaign and the ad.
    pub labels: [&'a str; 3],
    /// Clicks, invalid ones included.
    pub clicks: i64,
    /// Invalid clicks.
    pub invalid_clicks: i64,
    /// The cost of events of every type.
    pub cost: Money,
}

/// Lines in the order of their labels, packed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lines(pub(crate) Vec<u8>);

impl Lines {
    /// Unpacks them.
    pub fn iter(&self) -> impl Iterator<Item = Line<'_>> {
        let mut reader = bincode::Deserializer::from_slice(&self.0, bincode::options());
        std::iter::from_fn(move || {
            let v1::Line { labels, clicks, invalid_clicks, cost } =
                v1::Line::deserialize(&mut reader).ok()?;
            Some(Line { labels, clicks, invalid_clicks, cost: Money::from_nanos(cost) })
        })
    }

    fn push(&mut self, line: &Line<'_>) {
        if (line.clicks, line.invalid_clicks, line.cost) != Default::default() {
            let Line { labels, clicks, invalid_clicks, cost } = *line;
            let line = v1::Line { labels, clicks, invalid_clicks, cost: cost.nanos() };
            bincode::options().serialize_into(&mut self.0, &line).expect("a Vec takes any bytes");
        }
    }

    /// Those of some minutes.
    fn of(
        counts: &Counts,
        minutes: &Range<Minute>,
        max_bytes: usize,
        folder: &Path,
    ) -> Result<Self, AuditError> {
        let by = [Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId].map(By::Dimension).into();
        let (rows, mut lines) = (
            Rows::within(
                counts,
                &Query { minutes: minutes.clone(), by, ..Query::default() },
                max_bytes,
                folder,
            )?,
            Self::default(),
        );
        for Row { labels, metrics: Metrics { clicks, invalid_clicks, cost, .. }, .. } in rows.iter() {
            let mut texts = labels.texts();
            lines.push(&Line {
                labels: [(); 3].map(|()| texts.next().unwrap_or("")),
                clicks,
                invalid_clicks,
                cost,
            });
        }
        Ok(rows.finish().map(|()| lines)?)
    }

    /// What takes `before` to these.
    fn less(&self, before: &Self) -> Self {
        let (mut ours, mut theirs, mut rest) =
            (self.iter().peekable(), before.iter().peekable(), Self::default());
        while let Some(labels) = ours.peek().into_iter().chain(theirs.peek()).map(|line| line.labels).min() {
            let mut line = ours.next_if(|it| it.labels == labels).unwrap_or(Line {
                labels,
                clicks: 0,
                invalid_clicks: 0,
                cost: Money::default(),
            });
            if let Some(before) = theirs.next_if(|it| it.labels == labels) {
                (line.clicks, line.invalid_clicks) =
                    (line.clicks - before.clicks, line.invalid_clicks - before.invalid_clicks);
                line.cost += before.cost * -1;
            }
            rest.push(&line);
        }
        rest
    }
}

/// A part of a day's file: the statement, or one epoch's restatement of it.
#[derive(Debug)]
pub struct Page {
    /// The epoch that logged it,
    pub epoch: u64,
    /// and when, in Unix milliseconds.
    pub arrival_ms: i64,
    /// Why; `None` for the statement.
    pub cause: Option<String>,
    /// Its rows.
    pub lines: Lines,
}

/// The folder of closed days.
pub(super) struct Billing {
    pub(super) data_folder: PathBuf,
    pub(super) max_bytes: usize,
}

impl Billing {
    /// Writes what an epoch closes and restates, and gives those days as they now are. Counts by the minute are
    /// known from `kept_from`.
    pub(super) fn enter(
        &self,
        days: &BTreeMap<String, Closed>,
        entry: &Entry,
        after: &Snapshot,
        kept_from: Minute,
    ) -> Result<Vec<Closed>, AuditError> {
        let lines = |counts, day: &Day| Lines::of(counts, &day.minutes, self.max_bytes, &self.data_folder);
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
            let mut closed = Closed {
                day: day.clone(),
                arrival_ms: entry.arrival_ms,
                restatements: 0,
                epoch: entry.epoch,
                length: 0,
            };
            self.append(&mut closed, &page(None, statement.clone()))?;
            if day.minutes.start >= kept_from {
                let cause = "what came while it was closed, or was mended since".to_owned();
                self.append(&mut closed, &page(Some(cause), lines(&after.counts, day)?.less(statement)))?;
            }
            changed.push(closed);
        }
        Ok(changed)
    }

    fn append(&self, closed: &mut Closed, page: &Page) -> Result<(), AuditError> {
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
        frame::seal(&mut bytes)?;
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

impl Service {
    /// Freezes a day as it is in a snapshot. It blocks.
    pub fn close_day(&self, day: Day, at: &Snapshot) -> Result<(), AuditError> {
        if day.minutes.start < at.counts.kept_from() {
            return Err(AuditError::Forgotten {
                what: "retention has left counts",
                from: clicktally_dataflow::minute_start(at.counts.kept_from()),
            });
        }
        let statement = Lines::of(&at.counts, &day.minutes, self.raw.max_bytes, &self.raw.folder)?;
        Ok(self
            .submit(0, true, super::sequencer::Work::Close(Day { epoch: at.epoch, ..day }, statement))?
            .wait()
            .map(drop)?)
    }

    /// Visits a closed day's statement, and then its restatements. It blocks.
    pub fn read_day<E: From<AuditError>>(
        &self,
        closed: &Closed,
        mut visit: impl FnMut(Page) -> Result<(), E>,
    ) -> Result<(), E> {
        let path = self.raw.folder.join("billing").join(&closed.day.date);
        let mut file = BufReader::new(File::open(&path).map_err(AuditError::from)?.take(closed.length));
        FORMAT.check(&mut file, &path).map_err(AuditError::from)?;
        let (mut offset, mut payload) = (PREAMBLE_BYTES, Vec::new());
        while offset < closed.length {
            let is_whole =
                matches!(frame::read(&mut file, &mut payload).map_err(AuditError::from)?, Frame::Whole);
            let page = decode_prefix(&payload).ok().filter(|_| is_whole);
            let page = page.map(|(v1::Page { epoch, arrival_ms, cause, lines }, _)| Page {
                epoch,
                arrival_ms,
                cause,
                lines: Lines(lines.to_vec()),
            });
            visit(page.ok_or_else(|| {
                AuditError::from(FORMAT.corrupt(&path, offset, "a checksum does not match"))
            })?)?;
            offset += (HEADER_BYTES + payload.len()) as u64;
        }
        Ok(())
    }
}
