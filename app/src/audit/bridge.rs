//! Builds the funnel from a bidder's won auctions to the billed beacons, and accounts for every difference on the way.
//!
//! ```text
//! rows → by id: each beacon's fate → by auction: join → stages
//! ```

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::path::Path;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    Correction, Event, Filter, FullEvent, Kind, Minute, OwnedRecord, Reason, Record, Rules, Schedule,
    minute_of,
};
use clicktally_engine::service::{AuditError, RawEventReader};
use serde::{Deserialize, Serialize};

use super::margin::MARGIN;
use super::recount::BucketedCorrections;
use super::spool::{Spool, bucket};

/// One stage of the funnel from won auctions to billable beacons.
#[derive(Debug, Clone, Default, Serialize, utoipa::ToSchema)]
pub struct Stage {
    /// The name of the stage, such as `wins` or `billable`.
    pub step: &'static str,
    /// The count that remains at this stage.
    pub count: i64,
    /// This stage's count divided by the previous stage's. Null for the first stage, or after a count of zero.
    pub ratio: Option<f64>,
    /// The change from the previous stage's count to this one, by reason. The first stage starts from all win rows.
    pub differences: BTreeMap<&'static str, i64>,
}

/// The stages of a funnel in order, from wins to billable beacons.
pub type Funnel = Vec<Stage>;

/// An auction that has one of a win, a win notice and a beacon, but lacks another.
pub struct Unmatched<'a> {
    /// The kind of mismatch, such as `win_without_notice`.
    pub what: &'static str,
    /// The auction's earliest event, which carries the auction key.
    pub event: Event<'a>,
}

/// The role of a row in the join by auction.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Part {
    Win,
    Notice,
    /// The received copy of a beacon that wins deduplication.
    Winner,
    /// A further copy of a beacon, with the same auction as the winner.
    Duplicate,
    /// A beacon that has the winner's id but belongs to another auction.
    ReusedId,
    /// A beacon that remains after deduplication and corrections, with the reason if it is invalid.
    Left(Option<Reason>),
}

/// Builds a funnel from wins, win notices and beacons. It accepts rows in any order and uses bounded memory.
pub struct Bridge<'a> {
    beacons: Spool<()>,
    auctions: Spool<Part>,
    corrections: Vec<&'a Correction>,
    schedule: Schedule,
    kind: Kind,
    has_notices: bool,
    /// The numbers of win, notice and beacon rows that had neither an auction key nor an id.
    nameless: [i64; 3],
}

impl<'a> Bridge<'a> {
    /// Creates a bridge whose beacons are the events of `kind`. Their validity is decided only by the rules that look
    /// at a single click, so the rate and repeat rules are turned off.
    pub fn new(
        kind: Kind,
        corrections: Vec<&'a Correction>,
        rules: &Schedule,
        folder: &Path,
        max_bytes: usize,
    ) -> io::Result<Self> {
        let mut schedule = Schedule::default();
        rules.changes().iter().for_each(|(from, it)| {
            schedule.set(*from, Rules { ip_rate: None, subnet_rate: None, repeat_ms: None, ..*it })
        });
        rules.extra_changes().iter().for_each(|(from, it)| schedule.set_extra(*from, it.clone()));
        let (beacons, auctions) = (Spool::new(folder, max_bytes / 2)?, Spool::new(folder, max_bytes / 2)?);
        Ok(Self { beacons, auctions, corrections, schedule, kind, has_notices: false, nameless: [0; 3] })
    }

    /// Adds one copy of an event. Events other than wins, win notices and beacons are ignored.
    pub fn add(&mut self, record: Record<'_>) -> io::Result<()> {
        self.has_notices |= record.kind() == Kind::WinNotice;
        match record.kind() {
            Kind::Win => by_auction(&mut self.auctions, record, Part::Win),
            Kind::WinNotice => by_auction(&mut self.auctions, record, Part::Notice),
            kind if kind == self.kind => self.beacons.push(bucket(record.key()), record, ()),
            _ => Ok(()),
        }
    }

    /// Counts a row that has neither an auction key nor an id.
    pub fn add_nameless(&mut self, kind: Kind) {
        self.nameless[[Kind::Win, Kind::WinNotice].iter().position(|it| *it == kind).unwrap_or(2)] += 1;
    }

    /// Returns the funnel of the auctions whose earliest event is in `minutes` and passes `filter`, and reports each
    /// mismatch to `unmatched`. The `win_notices` stage is omitted if no notice was added.
    pub fn finish(
        self,
        minutes: &Range<Minute>,
        filter: &Filter,
        mut unmatched: impl FnMut(Unmatched<'_>) -> io::Result<()>,
    ) -> io::Result<Funnel> {
        let Self { beacons, mut auctions, corrections, schedule, kind, has_notices, nameless } = self;
        let dealt = BucketedCorrections::new(corrections);
        beacons.drain(|lot| {
            let mut copies: Vec<_> = lot.iter().map(|(record, ())| record).collect();
            copies.sort_unstable();
            for copies in copies.chunk_by(|a, b| a.key() == b.key()) {
                let auction = copies[0].event().auction;
                for (index, copy) in copies.iter().enumerate() {
                    let other =
                        if copy.event().auction == auction { Part::Duplicate } else { Part::ReusedId };
                    by_auction(&mut auctions, *copy, if index == 0 { Part::Winner } else { other })?;
                }
            }
            let corrections = dealt.of(lot.buckets.clone());
            let left = Truth::new(copies.into_iter().map(Record::full), &corrections, &Schedule::default());
            let as_clicks = left
                .events()
                .filter(|(it, _)| it.kind == kind)
                .map(|(it, _)| FullEvent { event: Event { kind: Kind::Click, ..it.event }, ..*it });
            Truth::new(as_clicks, [&dealt.rest], &schedule).events().try_for_each(|(beacon, invalid)| {
                by_auction(
                    &mut auctions,
                    OwnedRecord::from_full(beacon).map_err(io::Error::other)?.record(),
                    Part::Left(invalid),
                )
            })
        })?;

        let mut tally = Tally { has_notices, ..Tally::default() };
        for (count, part) in
            nameless.into_iter().zip([&[Part::Win][..], &[Part::Notice], &[Part::Winner, Part::Left(None)]])
        {
            (0..count).for_each(|_| tally.unjoinable(part));
        }
        let is_wanted = |event: &FullEvent<'_>| {
            minutes.contains(&minute_of(event.ts_ms)) && filter.passes(event.labels())
        };
        auctions.drain(|lot| {
            let mut joined = HashMap::<_, (FullEvent<'_>, Vec<Part>)>::new();
            for (event, part) in lot.iter().map(|(record, part)| (record.full(), *part)) {
                match event.auction.map(|key| joined.entry(key).or_insert((event, Vec::new()))) {
                    Some((first, parts)) => {
                        (*first, _) = (
                            std::cmp::min_by_key(*first, event, |it| (it.ts_ms, it.dimensions)),
                            parts.push(part),
                        )
                    }
                    None if is_wanted(&event) => tally.unjoinable(&[part]),
                    None => {}
                }
            }
            let mut joined: Vec<_> = joined.into_values().filter(|(first, _)| is_wanted(first)).collect();
            joined.sort_unstable_by_key(|(first, _)| first.auction);
            joined.into_iter().try_for_each(|(event, parts)| {
                tally.auction(&parts).try_for_each(|what| unmatched(Unmatched { what, event: event.event }))
            })
        })?;
        Ok(tally.finish())
    }
}

/// Adds a record to the spool, bucketed by its whole auction key or, if it has none, by its id.
fn by_auction(auctions: &mut Spool<Part>, record: Record<'_>, part: Part) -> io::Result<()> {
    auctions.push(
        record.event().auction.map_or(bucket(record.key()), |key| bucket(key.join("\0").as_bytes())),
        record,
        part,
    )
}

const STEPS: [&str; 6] =
    ["wins", "win_notices", "beacons_received", "after_dedup", "after_invalid_traffic", "billable"];

/// The funnel's running totals. Counts and differences are summed separately, so a test can check that they agree.
#[derive(Default)]
struct Tally {
    stages: [Stage; 6],
    has_notices: bool,
}

impl Tally {
    /// Counts the rows of one auction, and returns the kinds of mismatch that it has.
    fn auction(&mut self, parts: &[Part]) -> impl Iterator<Item = &'static str> + use<> {
        let count = |wanted: &[Part]| parts.iter().filter(|part| wanted.contains(part)).count() as i64;
        let (wins, notices, valid) =
            (count(&[Part::Win]), count(&[Part::Notice]), count(&[Part::Left(None)]));
        let received = self.beacons(parts);
        let (is_won, is_noticed, is_seen) = (wins > 0, notices > 0, received > 0);
        let (is_expected, unexpected) =
            if self.has_notices { (is_noticed, "no_notice") } else { (is_won, "no_win") };
        self.add(0, is_won.into(), [("copies", i64::from(is_won) - wins)]);
        self.add(
            1,
            is_noticed.into(),
            [("no_notice", -i64::from(is_won && !is_noticed)), ("no_win", (is_noticed && !is_won).into())],
        );
        self.add(
            2,
            0,
            [
                ("no_beacon", -i64::from(is_expected && !is_seen)),
                (unexpected, (is_seen && !is_expected).into()),
                ("further_beacons", received - i64::from(is_seen)),
            ],
        );
        let billable = i64::from(is_won && valid > 0);
        self.add(5, billable, [(if is_won { "same_auction" } else { "no_win" }, billable - valid)]);
        let lacks = [
            ("win_without_notice", self.has_notices && is_won && !is_noticed),
            ("notice_without_win", is_noticed && !is_won),
            (
                if self.has_notices { "notice_without_beacon" } else { "win_without_beacon" },
                is_expected && !is_seen,
            ),
            ("beacon_without_notice", self.has_notices && is_seen && !is_noticed),
            ("beacon_without_win", is_seen && !is_won),
        ];
        lacks.into_iter().filter(|(_, is_so)| *is_so).map(|(what, _)| what)
    }

    /// Counts rows that cannot be joined because they have no auction key.
    fn unjoinable(&mut self, parts: &[Part]) {
        let received = self.beacons(parts);
        self.add(0, 0, [("unjoinable", -i64::from(parts.contains(&Part::Win)))]);
        self.add(2, 0, [("unjoinable", received)]);
        self.add(5, 0, [("unjoinable", -i64::from(parts.contains(&Part::Left(None))))]);
    }

    /// Counts the stages that need no join, and returns how many beacons were received.
    fn beacons(&mut self, parts: &[Part]) -> i64 {
        let before = self.stages[2].count;
        for part in parts {
            match part {
                Part::Win | Part::Notice => continue,
                // Each winner subtracts one from `corrections` and each `Part::Left` adds one, which leaves the net
                // change that the corrections made.
                Part::Winner => (self.add(3, 1, []), self.add(4, 0, [("corrections", -1)])).0,
                Part::Duplicate => self.add(3, 0, [("duplicate", -1)]),
                Part::ReusedId => self.add(3, 0, [("reused_id", -1)]),
                Part::Left(invalid) => {
                    self.add(
                        4,
                        invalid.is_none().into(),
                        [("corrections", 1)].into_iter().chain(invalid.map(|it| (it.word(), -1))),
                    );
                    continue;
                }
            }
            self.add(2, 1, []);
        }
        self.stages[2].count - before
    }

    fn add(&mut self, stage: usize, count: i64, differences: impl IntoIterator<Item = (&'static str, i64)>) {
        let stage = &mut self.stages[stage];
        stage.count += count;
        differences
            .into_iter()
            .filter(|(_, by)| *by != 0)
            .for_each(|(reason, by)| *stage.differences.entry(reason).or_default() += by);
    }

    fn finish(self) -> Funnel {
        let stages =
            self.stages.into_iter().zip(STEPS).filter(|(_, step)| self.has_notices || *step != STEPS[1]);
        let mut before = 0;
        let finish = |(mut stage, step): (Stage, _)| {
            stage.differences.retain(|_, by| *by != 0);
            let before = std::mem::replace(&mut before, stage.count);
            Stage { step, ratio: (before > 0).then(|| stage.count as f64 / before as f64), ..stage }
        };
        stages.map(finish).collect()
    }
}

/// Runs a [`Bridge`] over the raw records. It assumes that an auction's events lie within an hour of each other.
pub fn bridge(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    kind: Kind,
    filter: &Filter,
    unmatched: impl FnMut(Unmatched<'_>) -> io::Result<()>,
) -> Result<Funnel, AuditError> {
    raw.check_retention(&minutes)?;
    let corrections = crate::model_scores::corrections_near(raw, &minutes, MARGIN)?;
    let mut bridge = Bridge::new(
        kind,
        corrections.iter().map(|it| &*it.rows).collect(),
        &raw.schedule,
        raw.folder,
        raw.max_bytes,
    )?;
    raw.scan(&(minutes.start.saturating_sub(MARGIN)..minutes.end.saturating_add(MARGIN)), |copy| {
        bridge.add(raw.at.snapshot.catalog.fill_into(copy.record, &mut Vec::new()))
    })?;
    Ok(bridge.finish(&minutes, filter, unmatched)?)
}
