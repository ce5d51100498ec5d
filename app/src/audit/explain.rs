//! Lists the events behind a count, each with its copies, its first arrival and any correction to it.
//!
//! The counted events come from the dataflow's own state, so they match what is served. Their history comes from the
//! raw records.

use std::collections::HashMap;
use std::ops::Range;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    ALL_TIME, Action, Adjustment, Correction, Dimension, Filter, Key, Kind, Minute, Money, OwnedRecord,
    Reason, Record, Records, Selection,
};
use clicktally_engine::service::{AuditError, Published, Service};

use super::margin::MARGIN;
use crate::model_scores::{corrections_near, parse_scores_id};

/// The most conflicting copies that are listed for one event.
const MAX_LOST: usize = 100;

/// How many minutes after an event are searched for conflicting copies, when a single id is explained.
const CONFLICT_MARGIN: Minute = 24 * 60;

/// The selection of events to explain. An event must match every field.
#[derive(Debug, Clone)]
pub struct Subject {
    /// The range of event time.
    pub minutes: Range<Minute>,
    /// The type of the events.
    pub kind: Kind,
    /// The filter on the events' dimensions.
    pub filter: Filter,
    /// The key of a single event to explain, or `None` for all that match.
    pub key: Option<Key>,
}

/// One event, with how it is counted and how it arrived.
#[derive(Debug, Clone)]
pub struct Explained {
    /// The version of the event that counts or, if the event is voided, the version that would count. The catalog has filled
    /// in this and the copies in `lost`.
    pub record: OwnedRecord,
    /// Whether a correction has voided the event.
    pub is_voided: bool,
    /// The reason that the event is invalid, or `None` if it is valid or voided.
    pub invalid: Option<Reason>,
    /// The number of copies received, among those whose time is near the range (normally within an hour).
    pub copies: u64,
    /// The copies that lost deduplication and differ from `record` in a dimension or in price. Each distinct version is
    /// represented by its smallest record, and the list is capped.
    pub lost: Vec<OwnedRecord>,
    /// The epoch, arrival time in Unix milliseconds, and source of the first copy to arrive.
    pub first: Option<(u64, i64, String)>,
    /// The id of the latest correction in force that names the event, or whose block makes the event invalid.
    pub correction: Option<String>,
    /// The name of the model that gave the event its score.
    pub model: Option<String>,
}

impl Explained {
    /// Returns what the event adds to the cost, which is zero if it is voided or invalid.
    pub fn cost(&self) -> Money {
        if self.is_voided || self.invalid.is_some() {
            Money::default()
        } else {
            clicktally_batch::cost(&self.record.record().event())
        }
    }
}

/// The events and adjustments that make up a count.
pub struct Explanation {
    /// The epoch that the explanation was computed at.
    pub at: Published,
    /// The events, sorted by time and then by key.
    pub events: Vec<Explained>,
    /// The adjustments, each paired with the id of its correction.
    pub adjustments: Vec<(String, Adjustment)>,
}

/// Explains the events that `subject` selects. The call blocks, and fails if a scan finds more than `max_events`.
pub(crate) fn explain(
    service: &Service,
    mut subject: Subject,
    max_events: usize,
) -> Result<Explanation, AuditError> {
    let scan = |selection| {
        let scanner = service.scanner()?;
        Ok::<_, AuditError>((scanner.at.clone(), scanner.select(&selection, max_events)?))
    };

    if let Some(key) = &subject.key {
        let (at, found) = scan(Selection::Keys([key.clone()].into()))?;
        let Some(event) =
            found.iter().flat_map(Records::iter).next().filter(|it| subject.minutes.contains(&it.minute()))
        else {
            return Ok(Explanation { at, events: Vec::new(), adjustments: Vec::new() });
        };
        subject.minutes = event.minute()..event.minute() + 1;
        subject.filter.require(Dimension::AdId, [event.event().dimensions[0].to_owned()]);
    }
    // A click's validity depends on the other clicks of its ad, including those in the previous minute.
    let Subject { minutes, kind, filter, key } = &subject;
    let horizon = service.state().history.latest().snapshot.horizon;
    let start = if minutes.start == horizon { horizon } else { minutes.start.saturating_sub(1) };
    let (at, counted) = scan(Selection::Events(*kind, start..minutes.end, filter.only(Dimension::AdId)))?;
    let raw_events = service.raw_events_at(at.clone())?;
    let corrections = corrections_near(&raw_events, minutes, MARGIN)?;
    let is_wanted = |event: Record<'_>| {
        event.kind() == *kind
            && minutes.contains(&event.minute())
            && filter.passes(at.snapshot.catalog.fill_into(event, &mut Vec::new()).labels())
            && key.as_ref().is_none_or(|key| key.bytes() == event.key())
    };

    let mut events = HashMap::new();
    let blocks = Correction {
        blocks: corrections.iter().flat_map(|it| it.rows.blocks.clone()).collect(),
        ..Correction::default()
    };
    let truth =
        Truth::new(counted.iter().flat_map(Records::iter).map(Record::full), [&blocks], &raw_events.schedule);
    for (event, invalid) in truth.events() {
        let record = OwnedRecord::from_full(event).map_err(std::io::Error::other)?;
        if is_wanted(record.record()) {
            let mut blockers = corrections.iter().rev().filter(|_| invalid == Some(Reason::Blocked));
            let blocker = blockers
                .find(|it| it.rows.blocks.iter().any(|block| clicktally_batch::is_blocked(event, block)));
            let correction = blocker.map(|it| it.id.clone());
            events.insert(
                record.record().to_key(),
                Explained {
                    record,
                    is_voided: false,
                    invalid,
                    copies: 0,
                    lost: Vec::new(),
                    first: None,
                    correction,
                    model: None,
                },
            );
        }
    }
    drop(truth);

    // Maps each id that a correction names to the latest such correction, and to whether the id ends up voided.
    let mut named = HashMap::<&[u8], (&str, bool)>::new();
    for correction in corrections.iter() {
        for (key, action) in &correction.rows.actions {
            let last = named.entry(key.bytes()).or_default();
            *last = match action {
                Action::Score(_) if last.1 => *last,
                action => (&correction.id, *action == Action::Void),
            };
        }
    }
    // Different events that share an id may be far apart in time. The earliest wins, so search further ahead.
    let ahead = if key.is_some() && at.snapshot.totals.conflicts > 0 { CONFLICT_MARGIN } else { MARGIN };
    let near = minutes.start.saturating_sub(MARGIN)..minutes.end.saturating_add(ahead).min(ALL_TIME.end);
    raw_events.scan(&near, |copy| {
        let id = copy.record.key();
        if named.get(id).is_some_and(|(_, is_voided)| *is_voided) && !events.contains_key(id) {
            let record = copy.record.to_owned();
            events.insert(
                copy.record.to_key(),
                Explained {
                    record,
                    is_voided: true,
                    invalid: None,
                    copies: 0,
                    lost: Vec::new(),
                    first: None,
                    correction: None,
                    model: None,
                },
            );
        }
        let Some(event) = events.get_mut(id) else { return Ok(()) };
        event.copies += 1;
        if event.first.as_ref().is_none_or(|(epoch, _, _)| copy.epoch < *epoch) {
            event.first = Some((copy.epoch, copy.arrival_ms, copy.source.to_owned()));
        }
        if event.is_voided && copy.record < event.record.record() {
            event.record = copy.record.to_owned();
        }
        let has_room = event.lost.len() < MAX_LOST;
        match event.lost.iter_mut().find(|it| !it.record().conflicts_with(copy.record)) {
            Some(known) if copy.record < known.record() => *known = copy.record.to_owned(),
            None if has_room && (event.is_voided || event.record.record().conflicts_with(copy.record)) => {
                event.lost.push(copy.record.to_owned());
            }
            _ => {}
        }
        Ok(())
    })?;
    let mut events: Vec<_> = events.into_values().filter(|event| is_wanted(event.record.record())).collect();
    for event in &mut events {
        let winner = event.record.record();
        event.lost.retain(|copy| copy.record().conflicts_with(winner));
        event.lost.sort_unstable();
        for copy in event.lost.iter_mut().chain([&mut event.record]) {
            *copy = at.snapshot.catalog.fill(copy.record());
        }
        let last = named.get(event.record.record().key());
        event.model = last.and_then(|(id, _)| parse_scores_id(id)).map(|(model, _)| model.into());
        event.correction =
            named.get(event.record.record().key()).map(|(id, _)| id.to_string()).or(event.correction.take());
    }
    events.sort_unstable_by(|a, b| {
        (a.record.record().ts_ms(), &a.record).cmp(&(b.record.record().ts_ms(), &b.record))
    });

    let adjusting = corrections.iter().filter(|_| *kind == Kind::Click && key.is_none());
    let adjustments = adjusting.flat_map(|of| {
        let in_range = of.rows.adjustments.iter().filter(|it| minutes.contains(&it.minute));
        in_range.map(|it| (of.id.clone(), at.snapshot.catalog.fill_adjustment(it)))
    });
    let adjustments = adjustments.filter(|(_, it)| filter.passes(it.labels())).collect();
    Ok(Explanation { at, events, adjustments })
}
