//! Every answer, computed from scratch, as plainly as possible.
//!
//! This is the oracle that the dataflow is held to. It takes only the vocabulary from
//! `clicktally-dataflow`: it works on unpacked events and shares no code that decides, groups or ranks.

mod validity;

use std::collections::{BTreeMap, BTreeSet};

use clicktally_dataflow::{
    Action, Adjustment, By, Correction, Event, Id, Kind, Labels, MAX_CONFLICTS, Metric, Metrics, Minute,
    Money, Pricing, Query, Reason, Row, Schedule, TopK,
};

pub use self::validity::is_blocked;

/// What counts, given a set of events, an ordered list of corrections and the rules.
#[derive(Debug)]
pub struct Truth<'a> {
    distinct: usize,
    /// The ids whose copies differ in a dimension or in price, each with its distinct versions.
    versions: BTreeMap<(Kind, Id<'a>), BTreeSet<Version<'a>>>,
    /// Each with the reason that makes it invalid.
    events: Vec<(Event<'a>, Option<Reason>)>,
    adjustments: Vec<&'a Adjustment>,
}

/// The dimensions, price and pricing of a copy.
type Version<'a> = ([&'a str; 6], Option<u64>, Option<Pricing>);

impl<'a> Truth<'a> {
    /// Takes every copy received, in any order, the corrections in force, oldest first, and the rules.
    pub fn new(
        copies: impl IntoIterator<Item = Event<'a>>,
        corrections: impl IntoIterator<Item = &'a Correction>,
        schedule: &Schedule,
    ) -> Self {
        let mut events: BTreeMap<(Kind, Id<'a>), Event<'a>> = BTreeMap::new();
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        for copy in copies {
            let winner = events.entry((copy.kind, copy.id)).or_insert(copy);
            let both = [*winner, copy].map(|it| (it.dimensions, it.price_micros, it.pricing));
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
                        events.insert(id, version.record().event());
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
            event.fraud_score = scores.get(id).copied().or(event.fraud_score);
        }
        Self {
            distinct,
            versions,
            events: validity::judge(events.into_values().collect(), schedule, &blocks),
            adjustments,
        }
    }

    /// How many distinct events were received, whatever the corrections say.
    pub fn distinct(&self) -> usize {
        self.distinct
    }

    /// The ids whose copies differ in a dimension or in price, each with how many versions it has beyond the first.
    pub fn conflicts(&self) -> impl Iterator<Item = ((Kind, Id<'a>), u32)> {
        self.versions.iter().map(|(id, versions)| (*id, (versions.len() as u32 - 1).min(MAX_CONFLICTS)))
    }

    /// The events that are left after dedup and corrections, each with the reason that makes it invalid.
    pub fn events(&self) -> impl Iterator<Item = (&Event<'a>, Option<Reason>)> {
        self.events.iter().map(|(event, invalid)| (event, *invalid))
    }

    /// The rows of a query, in order, without those that are zero in every metric.
    pub fn rows(&self, query: &Query) -> Vec<Row> {
        let mut rows: BTreeMap<RowKey<'_>, (Metrics, BTreeSet<&str>)> = BTreeMap::new();
        for &(ref event, invalid) in &self.events {
            let Some(key) = row_of(query, (event.ts_ms / 60_000) as Minute, event.dimensions, invalid) else {
                continue;
            };
            let (metrics, users) = rows.entry(key).or_default();
            if invalid.is_some() {
                metrics.invalid_clicks += 1;
            } else {
                metrics.cost += cost(event);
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
            let dimensions = adjustment.dimensions.each_ref().map(String::as_str);
            let Some(key) = row_of(query, adjustment.minute, dimensions, None) else { continue };
            let (metrics, _) = rows.entry(key).or_default();
            metrics.clicks += adjustment.clicks;
            metrics.cost += adjustment.cost;
        }
        rows.into_iter()
            .filter(|(_, (metrics, _))| *metrics != Metrics::default())
            .map(|((labels, time), (metrics, _))| Row { labels: Labels::new(labels), time, metrics })
            .collect()
    }

    /// The `depth` rows of a query that are highest in `metric`, of those above zero.
    pub fn top(&self, query: &Query, metric: Metric, depth: usize) -> TopK {
        let mut top: TopK =
            self.rows(query).into_iter().map(|row| (row.labels, row.metrics.get(metric))).collect();
        top.retain(|(_, value)| *value > 0);
        // Stable, so ties stay in the order of their labels.
        top.sort_by_key(|(_, value)| -value);
        top.truncate(depth);
        top
    }
}

type RowKey<'a> = (Vec<&'a str>, Minute);

fn row_of<'a>(
    query: &Query,
    minute: Minute,
    dimensions: [&'a str; 6],
    invalid: Option<Reason>,
) -> Option<RowKey<'a>> {
    if !query.minutes.contains(&minute) || !query.filter.passes(dimensions.map(str::as_bytes)) {
        return None;
    }
    let labels = query.by.iter().map(|by| match by {
        By::Dimension(dimension) => dimensions[*dimension as usize],
        By::Reason => invalid.map_or("", Reason::word),
    });
    Some((labels.collect(), query.buckets.start(minute)))
}

/// What a valid event costs.
pub fn cost(event: &Event<'_>) -> Money {
    let price_nanos = i128::from(event.price_micros.unwrap_or(0)) * 1000;
    Money::from_nanos(match (event.kind, event.pricing) {
        (Kind::Click, Some(Pricing::Cpc)) | (Kind::Conversion, Some(Pricing::Cpa)) => price_nanos,
        (Kind::Impression, Some(Pricing::Cpm)) => price_nanos / 1000,
        _ => 0,
    })
}
