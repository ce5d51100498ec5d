//! Credits each conversion to a click. Credits are computed on demand and never stored, so they reflect every late
//! event and void.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    Correction, Dimension, Filter, FullEvent, Key, Kind, Minute, Record, Records, Selection,
};
use clicktally_engine::service::{AuditError, Published, Scanner, Service};

/// A conversion, and the click that it is credited to.
pub(crate) struct Credit<'a> {
    pub(crate) conversion: FullEvent<'a>,
    /// The click that the conversion names or, failing that, the user's last valid click within the window.
    pub(crate) click: Option<FullEvent<'a>>,
}

impl Credit<'_> {
    /// Returns whether the credited click is the one that the conversion names by its `click_id`.
    pub(crate) fn is_named(&self) -> bool {
        self.click.is_some_and(|click| Some(click.id) == self.conversion.click_id)
    }
}

/// Visits the credit of each conversion in `minutes`, in time order, and returns the epoch that was read.
///
/// `window` is the attribution window in minutes. The call blocks.
pub(crate) fn attribute(
    service: &Service,
    minutes: Range<Minute>,
    window: Minute,
    max_events: usize,
    mut visit: impl FnMut(Credit<'_>),
) -> Result<Published, AuditError> {
    let scanner = service.scanner()?;
    let (found, at) = (gather(&scanner, minutes, window, max_events)?, scanner.at.clone());
    drop(scanner);
    let filled: Vec<_> = records(&found).map(|event| at.snapshot.catalog.fill(event)).collect();
    drop(found);
    let (schedule, has_blocks) = {
        let state = service.state();
        (state.schedule.clone(), state.corrections.iter().any(|listed| listed.contents.has_blocks()))
    };
    let corrections = if has_blocks {
        crate::model_scores::corrections_without_scores(&service.raw_events_at(at.clone())?)?
    } else {
        Vec::new()
    };
    let blocks = corrections.iter().flat_map(|it| it.rows.blocks.clone()).collect();
    let blocks = Correction { blocks, ..Correction::default() };
    let truth = Truth::new(filled.iter().map(|it| it.record().full()), [&blocks], &schedule);
    let mut events: Vec<_> = truth.events().collect();
    events.sort_by_key(|(event, _)| (event.ts_ms, event.kind, event.id));

    let clicks = events.iter().filter(|(event, _)| event.kind == Kind::Click);
    let (by_id, mut last): (HashMap<_, _>, _) =
        (clicks.map(|(click, _)| (click.id, *click)).collect(), HashMap::new());
    for &(event, invalid) in &events {
        if event.kind == Kind::Conversion {
            let is_recent = |click: &&FullEvent<'_>| event.ts_ms - click.ts_ms <= i64::from(window) * 60_000;
            let named = event.click_id.and_then(|id| by_id.get(&id)).copied();
            visit(Credit {
                conversion: *event,
                click: named.or(last.get(event.user_id).copied().filter(is_recent)).copied(),
            });
        } else if invalid.is_none() && !event.user_id.is_empty() {
            last.insert(event.user_id, event);
        }
    }
    Ok(at)
}

/// Returns the ads of the clicks named by those conversions in `minutes` that have no ad id. The call blocks.
pub(crate) fn named_ads(
    service: &Service,
    minutes: Range<Minute>,
    max_events: usize,
) -> Result<BTreeSet<String>, AuditError> {
    let mut filter = Filter::default();
    filter.require(Dimension::AdId, [String::new()]);
    let scanner = service.scanner()?;
    let minutes = minutes.start.max(scanner.at.snapshot.horizon)..minutes.end;
    let conversions = scanner.select(&Selection::Events(Kind::Conversion, minutes, filter), max_events)?;
    let clicks = scanner.select(&named(&conversions), max_events)?;
    Ok(records(&clicks).map(|click| click.event().dimensions[0].to_owned()).collect())
}

/// Selects the conversions in `minutes`, the clicks that they could be credited to, and the clicks needed to decide the
/// validity of those: all clicks of the same ad in the same minute and the minute before.
fn gather(
    scanner: &Scanner,
    minutes: Range<Minute>,
    window: Minute,
    max_events: usize,
) -> Result<Vec<Records>, AuditError> {
    let (select, horizon) = (|selection| scanner.select(&selection, max_events), scanner.at.snapshot.horizon);
    let mut found = select(Selection::Events(Kind::Conversion, minutes, Filter::default()))?;
    let users: BTreeSet<_> =
        records(&found).map(|it| it.event().user_id).filter(|it| !it.is_empty()).map(str::to_owned).collect();
    let times = || records(&found).map(Record::minute);
    let mut clicks = select(named(&found))?;
    if let Some((first, last)) = times().min().zip(times().max()).filter(|_| !users.is_empty()) {
        clicks
            .extend(select(Selection::ClicksBy(users, first.saturating_sub(window).max(horizon)..last + 1))?);
    }
    // Clicks are returned only through their cells (one ad in one minute). A voided click is in no cell, so it drops
    // out even if a conversion names it.
    let cells = records(&clicks).flat_map(|click| {
        [click.minute().saturating_sub(1), click.minute()]
            .map(|minute| (click.event().dimensions[0].to_owned(), minute))
    });
    found.extend(select(Selection::Cells(cells.filter(|(_, minute)| *minute >= horizon).collect()))?);
    Ok(found)
}

/// Returns a selection of the clicks that the conversions name by `click_id`.
fn named(conversions: &[Records]) -> Selection {
    Selection::Keys(
        records(conversions).filter_map(|it| Key::new(Kind::Click, it.event().click_id?).ok()).collect(),
    )
}

fn records(all: &[Records]) -> impl Iterator<Item = Record<'_>> {
    all.iter().flat_map(Records::iter)
}
