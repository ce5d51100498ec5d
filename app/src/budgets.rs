//! How each campaign stands against its budget.
//!
//! Only the budgets are logged. Spend is read from the counts once, and then from each epoch's changes, so it is cheap to poll.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;

use clicktally_dataflow::{
    ALL_TIME, Buckets, By, Counts, Dimension, Filter, Minute, Money, Query, QueryError, minute_of,
};
use clicktally_engine::CampaignBudget;
use clicktally_engine::service::Service;
use jiff::tz::TimeZone;

/// How many past days a projection is made from.
pub(super) const PAST_DAYS: i64 = 7;

/// How a campaign stands.
#[derive(Debug, Clone)]
pub struct Pace {
    /// The campaign.
    pub campaign_id: String,
    /// Its budget.
    pub limits: CampaignBudget,
    /// What it has spent today,
    pub today: Money,
    /// and in all.
    pub total: Money,
    /// Today's spend, and what the rest of the day took on past days, on average.
    pub projected: Money,
}

impl Pace {
    /// What the tighter limit leaves, which may be below zero.
    pub fn remaining(&self) -> Money {
        let left = [(self.limits.daily, self.today), (self.limits.total, self.total)];
        Money::from_nanos(
            left.iter()
                .filter_map(|(limit, spent)| Some((*limit)?.nanos() - spent.nanos()))
                .min()
                .unwrap_or(0),
        )
    }

    /// Returns whether the campaign passes a filter. A budget without an advertiser is no advertiser's own.
    pub fn passes(&self, filter: &Filter) -> bool {
        filter.passes(
            ["", &self.campaign_id, self.limits.advertiser_id.as_deref().unwrap_or("")].map(str::as_bytes),
        )
    }

    /// Whether nothing is left.
    pub fn is_exhausted(&self) -> bool {
        self.remaining().nanos() <= 0
    }

    /// The share of the rest of the day's traffic that the remainder pays for.
    pub fn pacing(&self) -> f64 {
        let to_come = (self.projected.nanos() - self.today.nanos()).max(1);
        (self.remaining().nanos() as f64 / to_come as f64).clamp(0.0, 1.0)
    }
}

/// The spend of the campaigns that have a budget, as of an epoch.
#[derive(Default)]
pub struct Spend {
    pub(super) epoch: u64,
    /// Whose it is, by the hours of which zone, and from when.
    pub(super) of: Option<(BTreeMap<String, Option<String>>, TimeZone, Minute)>,
    pub(super) totals: BTreeMap<String, Money>,
    pub(super) hours: BTreeMap<String, BTreeMap<Minute, Money>>,
}

impl Spend {
    /// The latest epoch, its day in `zone`, and how each campaign with a budget stands then. It blocks.
    pub(crate) fn paces(
        &mut self,
        service: &Service,
        zone: &TimeZone,
    ) -> Result<(u64, Range<Minute>, Vec<Pace>), QueryError> {
        let (spend, kept_from) = (self, service.storage().state.rollups[0]);
        let (at, budgets, trail) = {
            let state = service.state();
            (
                state.history.latest().snapshot.clone(),
                state.budgets.clone(),
                state.history.since(spend.epoch).ok(),
            )
        };
        let (days, now) =
            (every(24 * 60, zone), clicktally_dataflow::minute_start(at.now).to_zoned_datetime(zone.clone()));
        let day_of = |minute| days.start(minute)..days.end(minute);
        let then = |days_ago| {
            minute_of(now.saturating_sub(jiff::Span::new().days(days_ago)).timestamp().as_millisecond())
        };
        let past: Vec<_> = (1..=PAST_DAYS)
            .map(then)
            .map(|then| (then, day_of(then)))
            .filter(|(_, day)| day.start >= kept_from)
            .collect();
        let today = day_of(at.now);

        let owners = budgets
            .iter()
            .map(|(campaign, limits)| (campaign.clone(), limits.advertiser_id.clone()))
            .collect();
        let of = Some((owners, zone.clone(), past.last().map_or(today.start, |(_, day)| day.start)));
        // Taken, so that a read that fails leaves nothing half added.
        let (mut next, mut counts) = (std::mem::take(spend), Counts::default());
        match trail.filter(|_| next.of == of) {
            Some(trail) => trail.steps().iter().for_each(|step| counts.add(&step.changes, ALL_TIME)),
            None => (next, counts) = (Spend { of, ..Spend::default() }, at.counts.clone()),
        }
        next.add(&counts)?;
        *spend = Spend { epoch: at.epoch, ..next };

        let pace = |(campaign_id, limits): (String, CampaignBudget)| {
            let within = |minutes: &Range<Minute>| spend.within(&campaign_id, minutes);
            let rests: Vec<_> = past
                .iter()
                .filter(|(_, day)| within(day) > 0)
                .map(|(then, day)| within(&(*then..day.end)))
                .collect();
            let spent = within(&today);
            let rest = match rests.len() as i128 {
                // Without a past, today's own rate goes on; but the first minutes say too little.
                0 => spent * i128::from(today.end - at.now) / i128::from((at.now - today.start).max(60)),
                days => rests.iter().sum::<i128>() / days,
            };
            let [today, projected] = [spent, spent + rest.max(0) / 1000 * 1000].map(Money::from_nanos);
            Pace {
                total: spend.totals.get(&campaign_id).copied().unwrap_or_default(),
                campaign_id,
                limits,
                today,
                projected,
            }
        };
        Ok((at.epoch, today.clone(), budgets.into_iter().map(pace).collect()))
    }

    pub(super) fn add(&mut self, counts: &Counts) -> Result<(), QueryError> {
        let Some((owners, zone, from)) = self.of.as_ref().filter(|(owners, ..)| !owners.is_empty()) else {
            return Ok(());
        };
        let mut query = Query {
            by: [Dimension::CampaignId, Dimension::AdvertiserId].map(By::Dimension).into(),
            ..Query::default()
        };
        query.filter.require(Dimension::CampaignId, owners.keys().cloned());
        let hourly = Query { minutes: *from..ALL_TIME.end, buckets: every(60, zone), ..query.clone() };
        for (query, is_hourly) in [(query, false), (hourly, true)] {
            for row in counts.table(&query, usize::MAX)?.rows() {
                let campaign = row.labels.first().to_owned();
                if owners[&campaign].as_deref().is_none_or(|owner| row.labels.texts().nth(1) == Some(owner)) {
                    let sum = if is_hourly {
                        self.hours.entry(campaign).or_default().entry(row.time).or_default()
                    } else {
                        self.totals.entry(campaign).or_default()
                    };
                    *sum += row.metrics.cost;
                }
            }
        }
        Ok(())
    }

    /// In billionths. An hour that is only partly in the range counts by that part.
    pub(super) fn within(&self, campaign: &str, minutes: &Range<Minute>) -> i128 {
        let hours = self
            .hours
            .get(campaign)
            .into_iter()
            .flat_map(|hours| hours.range(minutes.start.saturating_sub(59)..minutes.end));
        hours
            .map(|(hour, cost)| cost.nanos() * i128::from(60 - minutes.start.saturating_sub(*hour)) / 60)
            .sum()
    }
}

pub(super) fn every(minutes: u32, zone: &TimeZone) -> Buckets {
    Buckets::Every(NonZeroU32::new(minutes).unwrap_or(NonZeroU32::MIN), zone.clone())
}
