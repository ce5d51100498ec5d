//! Computes each campaign's spend and pacing against its budget.
//!
//! Only the budgets are logged. Spend is read from the counts once and then updated from each epoch's changes, so it is
//! cheap to poll.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;

use clicktally_dataflow::{
    ALL_TIME, Buckets, By, Counts, Dimension, Extra, Filter, Minute, Money, Query, QueryError, minute_of,
};
use clicktally_engine::CampaignBudget;
use clicktally_engine::service::Service;
use jiff::tz::TimeZone;

/// The number of past days that a projection of today's spend is based on.
pub(super) const PAST_DAYS: i64 = 7;

/// One campaign's spend, compared with its budget.
#[derive(Debug, Clone)]
pub struct Pace {
    /// The id of the campaign that the budget is for.
    pub campaign_id: String,
    /// The campaign's daily and total limits.
    pub limits: CampaignBudget,
    /// The currency of the limits and the spend. It is the one that the budget names, or else the one in which the
    /// campaign has spent the most, so that a stray event in another currency cannot reopen an exhausted budget.
    pub currency: String,
    /// The other currencies in which the campaign has spent, which do not count against the budget.
    pub other_currencies: Vec<String>,
    /// The spend in the current billing day.
    pub today: Money,
    /// The spend over all time.
    pub total: Money,
    /// The projected spend for the day: today's spend, plus the average spend in the rest of the day on past days.
    pub projected: Money,
}

impl Pace {
    /// Returns the amount left under the tighter of the two limits. It is negative if the campaign has overspent.
    pub fn remaining(&self) -> Money {
        let left = [(self.limits.daily, self.today), (self.limits.total, self.total)];
        Money::from_nanos(
            left.iter()
                .filter_map(|(limit, spent)| Some((*limit)?.nanos() - spent.nanos()))
                .min()
                .unwrap_or(0),
        )
    }

    /// Returns whether the campaign passes `filter`. A budget without an advertiser belongs to no advertiser.
    pub fn passes(&self, filter: &Filter) -> bool {
        filter.passes(
            ["", &self.campaign_id, self.limits.advertiser_id.as_deref().unwrap_or("")].map(str::as_bytes),
        )
    }

    /// Returns whether the campaign has reached one of its limits.
    pub fn is_exhausted(&self) -> bool {
        self.remaining().nanos() <= 0
    }

    /// Returns the fraction of the day's remaining projected spend that the budget can pay for, from 0 to 1.
    pub fn pacing(&self) -> f64 {
        let to_come = (self.projected.nanos() - self.today.nanos()).max(1);
        (self.remaining().nanos() as f64 / to_come as f64).clamp(0.0, 1.0)
    }
}

/// A cache of the spend of the campaigns that have a budget, as of one epoch.
#[derive(Default)]
pub struct Spend {
    pub(super) epoch: u64,
    /// What the cache was built for: the campaigns with their advertisers, the time zone of the hours, and the first
    /// minute of `hours`. The cache is rebuilt when any of these changes.
    pub(super) of: Option<(BTreeMap<String, Option<String>>, TimeZone, Minute)>,
    /// Each campaign's spend in each currency over all time.
    pub(super) totals: BTreeMap<String, BTreeMap<String, Money>>,
    /// The spend of each campaign and currency in each hour, keyed by the hour's first minute.
    pub(super) hours: BTreeMap<[String; 2], BTreeMap<Minute, Money>>,
}

impl Spend {
    /// Updates the cache, blocking while it reads the counts. Returns the latest epoch, the minutes of that epoch's day
    /// in `zone`, and the pace of each campaign that has a budget.
    pub(crate) fn paces(
        &mut self,
        service: &Service,
        zone: &TimeZone,
        currency: Extra,
    ) -> Result<(u64, Range<Minute>, Vec<Pace>), QueryError> {
        let (spend, kept_from) = (self, service.storage().state.rollups[0]);
        let (at, budgets, named, trail) = {
            let state = service.state();
            (
                state.history.latest().snapshot.clone(),
                state.budgets.clone(),
                state.budget_currencies.clone(),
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
        // The cache is moved out first, so that a failed read leaves it empty rather than half updated.
        let (mut next, mut counts) = (std::mem::take(spend), Counts::default());
        match trail.filter(|_| next.of == of) {
            Some(trail) => trail.steps().iter().for_each(|step| counts.add(&step.changes, ALL_TIME)),
            None => (next, counts) = (Spend { of, ..Spend::default() }, at.counts.clone()),
        }
        next.add(&counts, currency)?;
        *spend = Spend { epoch: at.epoch, ..next };

        let pace = |(campaign_id, limits): (String, CampaignBudget)| {
            let mut totals = spend.totals.get(&campaign_id).cloned().unwrap_or_default();
            totals.retain(|_, total| total.nanos() != 0);
            let largest = || totals.iter().max_by_key(|(_, total)| total.nanos()).map(|(code, _)| code);
            let code = named
                .get(&campaign_id)
                .or_else(largest)
                .map_or(currency.default_value(), String::as_str)
                .to_owned();
            let key = [campaign_id, code];
            let within = |minutes: &Range<Minute>| spend.within(&key, minutes);
            let rests: Vec<_> = past
                .iter()
                .filter(|(_, day)| within(day) > 0)
                .map(|(then, day)| within(&(*then..day.end)))
                .collect();
            let spent = within(&today);
            let rest = match rests.len() as i128 {
                // Without past days, extrapolate today's rate. The first minutes are too noisy, so the rate is taken
                // over at least an hour.
                0 => spent * i128::from(today.end - at.now) / i128::from((at.now - today.start).max(60)),
                days => rests.iter().sum::<i128>() / days,
            };
            let [today, projected] = [spent, spent + rest.max(0) / 1000 * 1000].map(Money::from_nanos);
            let [campaign_id, currency] = key;
            Pace {
                total: totals.remove(&currency).unwrap_or_default(),
                other_currencies: totals.into_keys().collect(),
                campaign_id,
                currency,
                limits,
                today,
                projected,
            }
        };
        Ok((at.epoch, today.clone(), budgets.into_iter().map(pace).collect()))
    }

    /// Adds the cost in `counts` to the cache. A budget that names an advertiser counts only that advertiser's cost.
    pub(super) fn add(&mut self, counts: &Counts, currency: Extra) -> Result<(), QueryError> {
        let Some((owners, zone, from)) = self.of.as_ref().filter(|(owners, ..)| !owners.is_empty()) else {
            return Ok(());
        };
        let mut query = Query {
            by: vec![
                By::Dimension(Dimension::CampaignId),
                By::Dimension(Dimension::AdvertiserId),
                By::Extra(currency),
            ],
            ..Query::default()
        };
        query.filter.require(Dimension::CampaignId, owners.keys().cloned());
        let hourly = Query { minutes: *from..ALL_TIME.end, buckets: every(60, zone), ..query.clone() };
        for (query, is_hourly) in [(query, false), (hourly, true)] {
            for row in counts.table(&query, usize::MAX)?.rows() {
                let [campaign, currency] =
                    [0, 2].map(|index| row.labels.texts().nth(index).unwrap_or_default().to_owned());
                if owners[&campaign].as_deref().is_none_or(|owner| row.labels.texts().nth(1) == Some(owner)) {
                    let sum = if is_hourly {
                        self.hours.entry([campaign, currency]).or_default().entry(row.time).or_default()
                    } else {
                        self.totals.entry(campaign).or_default().entry(currency).or_default()
                    };
                    *sum += row.metrics.cost;
                }
            }
        }
        Ok(())
    }

    /// Returns a campaign's spend in `minutes`, in billionths of the currency unit. The hour in which the range starts
    /// is prorated.
    pub(super) fn within(&self, campaign: &[String; 2], minutes: &Range<Minute>) -> i128 {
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

/// Returns time buckets that are `minutes` long and aligned in `zone`.
pub(super) fn every(minutes: u32, zone: &TimeZone) -> Buckets {
    Buckets::Every(NonZeroU32::new(minutes).unwrap_or(NonZeroU32::MIN), zone.clone())
}
