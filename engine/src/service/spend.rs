use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;

use clicktally_dataflow::{ALL_TIME, Buckets, By, Counts, Dimension, Minute, Money, Query, QueryError};
use jiff::tz::TimeZone;

use crate::format::CampaignBudget;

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
pub(super) struct Spend {
    pub(super) epoch: u64,
    /// Whose it is, by the hours of which zone, and from when.
    pub(super) of: Option<(BTreeMap<String, Option<String>>, TimeZone, Minute)>,
    pub(super) totals: BTreeMap<String, Money>,
    pub(super) hours: BTreeMap<String, BTreeMap<Minute, Money>>,
}

impl Spend {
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
