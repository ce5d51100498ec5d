//! From the auctions that a bidder won to the beacons that are billed, with every difference accounted for.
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
    Correction, Event, Filter, Kind, Minute, OwnedRecord, Reason, Record, Rules, Schedule, minute_of,
};
use clicktally_engine::service::{AuditError, RawEventReader};
use serde::{Deserialize, Serialize};

use super::margin::MARGIN;
use super::recount::Dealt;
use super::spool::{Spool, bucket};

/// One step down the funnel.
#[derive(Debug, Clone, Default, Serialize, utoipa::ToSchema)]
pub struct Stage {
    /// Its name.
    pub step: &'static str,
    /// How many are left.
    pub count: i64,
    /// That over the count before; `None` at the top, or if that is zero.
    pub ratio: Option<f64>,
    /// By reason, what takes the count before to this one. At the top, that is the rows of wins.
    pub differences: BTreeMap<&'static str, i64>,
}

/// All the stages.
pub type Funnel = Vec<Stage>;

/// An auction that one side has and the other lacks.
pub struct Unmatched<'a> {
    /// Such as `win_without_notice`.
    pub what: &'static str,
    /// Its earliest event, which has the key.
    pub event: Event<'a>,
}

/// What a row is to the bridge.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Part {
    Win,
    Notice,
    /// A beacon that was received: one that is counted, a copy of one, or another auction's with the same id.
    Winner,
    Duplicate,
    ReusedId,
    /// A beacon as the corrections leave it.
    Left(Option<Reason>),
}

/// Takes rows in any order, in bounded memory.
pub struct Bridge<'a> {
    beacons: Spool<()>,
    auctions: Spool<Part>,
    corrections: Vec<&'a Correction>,
    schedule: Schedule,
    kind: Kind,
    has_notices: bool,
    /// How many rows of wins, notices and beacons had not even an id.
    nameless: [i64; 3],
}

impl<'a> Bridge<'a> {
    /// Beacons are the events of `kind`. Of the rules, those that judge a click by itself judge them.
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
        let (beacons, auctions) = (Spool::new(folder, max_bytes / 2)?, Spool::new(folder, max_bytes / 2)?);
        Ok(Self { beacons, auctions, corrections, schedule, kind, has_notices: false, nameless: [0; 3] })
    }

    /// Adds a copy of an event. Other types than its three are passed over.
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

    /// The funnel of the auctions whose earliest event is in `minutes` and passes the filter. Without any notice,
    /// it has no such stage.
    pub fn finish(
        self,
        minutes: &Range<Minute>,
        filter: &Filter,
        mut unmatched: impl FnMut(Unmatched<'_>) -> io::Result<()>,
    ) -> io::Result<Funnel> {
        let Self { beacons, mut auctions, corrections, schedule, kind, has_notices, nameless } = self;
        let dealt = Dealt::new(corrections);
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
            let left = Truth::new(copies.into_iter().map(Record::event), &corrections, &Schedule::default());
            let as_clicks = left
                .events()
                .filter(|(it, _)| it.kind == kind)
                .map(|(it, _)| Event { kind: Kind::Click, ..*it });
            Truth::new(as_clicks, [&dealt.rest], &schedule).events().try_for_each(|(beacon, invalid)| {
                by_auction(
                    &mut auctions,
                    OwnedRecord::new(beacon).map_err(io::Error::other)?.record(),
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
        let is_wanted = |event: &Event<'_>| {
            minutes.contains(&minute_of(event.ts_ms)) && filter.passes(event.dimensions.map(str::as_bytes))
        };
        auctions.drain(|lot| {
            let mut joined = HashMap::<_, (Event<'_>, Vec<Part>)>::new();
            for (event, part) in lot.iter().map(|(record, part)| (record.event(), *part)) {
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
                tally.auction(&parts).try_for_each(|what| unmatched(Unmatched { what, event }))
            })
        })?;
        Ok(tally.finish())
    }
}

/// The whole key places it, or for one without, its id.
fn by_auction(auctions: &mut Spool<Part>, record: Record<'_>, part: Part) -> io::Result<()> {
    auctions.push(
        record.event().auction.map_or(bucket(record.key()), |key| bucket(key.join("\0").as_bytes())),
        record,
        part,
    )
}

const STEPS: [&str; 6] =
    ["wins", "win_notices", "beacons_received", "after_dedup", "after_invalid_traffic", "billable"];

/// Each stage's count is kept apart from its differences, so that a test can hold the one to the other.
#[derive(Default)]
struct Tally {
    stages: [Stage; 6],
    has_notices: bool,
}

impl Tally {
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

    fn unjoinable(&mut self, parts: &[Part]) {
        let received = self.beacons(parts);
        self.add(0, 0, [("unjoinable", -i64::from(parts.contains(&Part::Win)))]);
        self.add(2, 0, [("unjoinable", received)]);
        self.add(5, 0, [("unjoinable", -i64::from(parts.contains(&Part::Left(None))))]);
    }

    /// Counts the stages that need no join, and says how many beacons were received.
    fn beacons(&mut self, parts: &[Part]) -> i64 {
        let before = self.stages[2].count;
        for part in parts {
            match part {
                Part::Win | Part::Notice => continue,
                // Taken away here and given back as what is left, so that only what corrections change remains.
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

/// The [`Bridge`] of the raw records, where an auction's events lie within an hour of each other.
pub fn bridge(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    kind: Kind,
    filter: &Filter,
    unmatched: impl FnMut(Unmatched<'_>) -> io::Result<()>,
) -> Result<Funnel, AuditError> {
    raw.check_retention(&minutes)?;
    let corrections = raw.corrections()?;
    let mut bridge = Bridge::new(
        kind,
        corrections.iter().map(|it| &*it.rows).collect(),
        &raw.schedule,
        raw.folder,
        raw.max_bytes,
    )?;
    raw.scan(&(minutes.start.saturating_sub(MARGIN)..minutes.end.saturating_add(MARGIN)), |copy| {
        bridge.add(copy.record)
    })?;
    Ok(bridge.finish(&minutes, filter, unmatched)?)
}
