//! A batch implementation that computes every answer from scratch, as simply as possible.
//!
//! This is the oracle that the dataflow is checked against. It takes only the value types from `clicktally-dataflow`:
//! it works on unpacked events, and has its own code for deduplication, corrections, the catalog, validity, summing and
//! ranking.

mod catalog;
mod validity;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use clicktally_dataflow::{
    Action, Adjustment, By, Catalog, Correction, Event, FullEvent, Id, Kind, Labels, MAX_CONFLICTS, Metric,
    Metrics, Minute, Money, Pairs, Pricing, Query, Reason, Row, Schedule, TopK,
};

use self::catalog::Filled;
pub use self::validity::is_blocked;

/// The expected state for a set of events, an ordered list of corrections and a schedule of rules.
#[derive(Debug)]
pub struct Truth<'a> {
    distinct: usize,
    /// The distinct copies of each id whose copies differ in a dimension or in price.
    versions: BTreeMap<(Kind, Id<'a>), BTreeSet<Version<'a>>>,
    /// The events that remain after deduplication and corrections, each with the reason that it is invalid, if any.
    events: Vec<(FullEvent<'a>, Option<Reason>)>,
    adjustments: Vec<&'a Adjustment>,
    catalog: Catalog,
}

/// The built-in dimensions, price and pricing of a copy, and its extra dimensions.
type Version<'a> = (([&'a str; 6], Option<u64>, Option<Pricing>), Pairs<'a>);

impl<'a> Truth<'a> {
    /// Computes the state from every copy received (in any order), the corrections in force (oldest first) and the
    /// schedule of rules.
    pub fn new(
        copies: impl IntoIterator<Item = impl Into<FullEvent<'a>>>,
        corrections: impl IntoIterator<Item = &'a Correction>,
        schedule: &Schedule,
    ) -> Self {
        let mut events: BTreeMap<(Kind, Id<'a>), FullEvent<'a>> = BTreeMap::new();
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        for copy in copies.into_iter().map(Into::into) {
            let winner = match events.entry((copy.kind, copy.id)) {
                Entry::Occupied(earlier) => earlier.into_mut(),
                Entry::Vacant(first) => {
                    first.insert(copy);
                    continue;
                }
            };
            let both = [*winner, copy].map(|it| ((it.dimensions, it.price_micros, it.pricing), it.extras));
            if both[0] != both[1] {
                versions.entry((copy.kind, copy.id)).or_default().extend(both);
            }
            *winner = copy.min(*winner);
        }
        let distinct = events.len();

        let mut scores = BTreeMap::new();
        let (mut adjustments, mut blocks) = (Vec::new(), Vec::new());
        for correction in corrections {
            for (key, action) in &correction.actions {
                let id = (key.kind(), key.id());
                match action {
                    Action::Void => drop(events.remove(&id)),
                    Action::Assert(version) => {
                        events.insert(id, version.record().full());
                        scores.remove(&id);
                    }
                    Action::Score(_) => {}
                }
            }
            for (key, action) in &correction.actions {
                if let Action::Score(score) = action {
                    scores.insert((key.kind(), key.id()), *score);
                }
            }
            adjustments.extend(&correction.adjustments);
            blocks.extend(&correction.blocks);
        }
        for (id, event) in &mut events {
            event.event.fraud_score = scores.get(id).copied().or(event.fraud_score);
        }
        Self {
            distinct,
            versions,
            events: validity::judge(events.into_values().collect(), schedule, &blocks),
            adjustments,
            catalog: Catalog::default(),
        }
    }

    /// Returns the state in which [`Self::rows`] counts each event and adjustment as the catalog fills it in.
    pub fn with_catalog(self, catalog: &Catalog) -> Self {
        Self { catalog: catalog.clone(), ..self }
    }

    /// Returns the number of distinct events received, regardless of corrections.
    pub fn distinct(&self) -> usize {
        self.distinct
    }

    /// Returns the ids whose copies differ in a dimension or in price, each with its number of versions beyond the
    /// first, up to [`MAX_CONFLICTS`].
    pub fn conflicts(&self) -> impl Iterator<Item = ((Kind, Id<'a>), u32)> {
        let conflicts = |versions: &BTreeSet<Version<'a>>| {
            let mut values = BTreeMap::<_, BTreeSet<_>>::new();
            for (name, value) in versions.iter().flat_map(|(_, extras)| extras.iter()) {
                values.entry(name).or_default().insert(value);
            }
            let built_in = BTreeSet::from_iter(versions.iter().map(|(built_in, _)| built_in));
            (values.values().map(BTreeSet::len).fold(built_in.len(), usize::max) as u32 - 1)
                .min(MAX_CONFLICTS)
        };
        self.versions
            .iter()
            .map(move |(id, versions)| (*id, conflicts(versions)))
            .filter(|(_, count)| *count > 0)
    }

    /// Returns the events that remain after deduplication and corrections, each with the reason that it is invalid, if
    /// any.
    pub fn events(&self) -> impl Iterator<Item = (&FullEvent<'a>, Option<Reason>)> {
        self.events.iter().map(|(event, invalid)| (event, *invalid))
    }

    /// Returns the rows of a query, sorted by labels and then time, without the rows that are zero in every metric.
    pub fn rows(&self, query: &Query) -> Vec<Row> {
        let mut rows: BTreeMap<RowKey<'_>, (Metrics, BTreeSet<&str>)> = BTreeMap::new();
        for &(ref event, invalid) in &self.events {
            let filled = Filled::event(event, &self.catalog);
            let Some(key) = row_of(query, &filled, invalid) else { continue };
            let (metrics, users) = rows.entry(key).or_default();
            if invalid.is_some() && event.kind == Kind::Impression {
                metrics.invalid_impressions += 1;
            } else if invalid.is_some() {
                metrics.invalid_clicks += 1;
            } else {
                metrics.cost += cost(&Event {
                    price_micros: filled.price_micros,
                    pricing: filled.pricing,
                    ..event.event
                });
            }
            match event.kind {
                Kind::Click => {
                    metrics.clicks += 1;
                    users.extend(Some(event.user_id).filter(|user| !user.is_empty()));
                    metrics.unique_users = users.len() as i64;
                }
                Kind::Impression => metrics.impressions += 1,
                Kind::Delivery => metrics.deliveries += 1,
                Kind::Conversion => metrics.conversions += 1,
                Kind::Win | Kind::WinNotice => {}
            }
        }
        for adjustment in &self.adjustments {
            let Some(key) = row_of(query, &Filled::adjustment(adjustment, &self.catalog), None) else {
                continue;
            };
            let (metrics, _) = rows.entry(key).or_default();
            metrics.clicks += adjustment.clicks;
            metrics.cost += adjustment.cost;
        }
        rows.into_iter()
            .filter(|(_, (metrics, _))| *metrics != Metrics::default())
            .map(|((labels, time), (metrics, _))| Row { labels: Labels::new(labels), time, metrics })
            .collect()
    }

    /// Returns at most `depth` rows of a query that are highest in `metric`, of those where it is above zero.
    pub fn top(&self, query: &Query, metric: Metric, depth: usize) -> TopK {
        let mut top: TopK =
            self.rows(query).into_iter().map(|row| (row.labels, row.metrics.get(metric))).collect();
        top.retain(|(_, value)| *value > 0);
        // The sort is stable, so ties stay in the order of their labels.
        top.sort_by_key(|(_, value)| -value);
        top.truncate(depth);
        top
    }
}

type RowKey<'a> = (Vec<&'a str>, Minute);

/// Returns the labels and bucket of the row that an event or adjustment counts in, or `None` if the query excludes it.
fn row_of<'a>(query: &Query, filled: &Filled<'a>, invalid: Option<Reason>) -> Option<RowKey<'a>> {
    let &Filled { minute, dimensions, ref extras, .. } = filled;
    let labels = dimensions.into_iter().chain(extras.iter().flat_map(|(name, value)| [*name, *value]));
    if !query.minutes.contains(&minute) || !query.filter.passes(labels.map(str::as_bytes)) {
        return None;
    }
    let labels = query.by.iter().map(|by| match by {
        By::Dimension(dimension) => dimensions[*dimension as usize],
        By::Reason => invalid.map_or("", Reason::word),
        By::Extra(extra) => extras.get(extra.name()).copied().unwrap_or(extra.default_value()),
    });
    Some((labels.collect(), query.buckets.start(minute)))
}

/// Returns what an event costs if it is valid.
pub fn cost(event: &Event<'_>) -> Money {
    let price_nanos = i128::from(event.price_micros.unwrap_or(0)) * 1000;
    Money::from_nanos(match (event.kind, event.pricing) {
        (Kind::Click, Some(Pricing::Cpc)) | (Kind::Conversion, Some(Pricing::Cpa)) => price_nanos,
        (Kind::Impression, Some(Pricing::Cpm)) => price_nanos / 1000,
        _ => 0,
    })
}
