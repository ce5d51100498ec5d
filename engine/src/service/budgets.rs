//! What campaigns may spend, and what they have.
//!
//! Only the limits are logged. Spend is read from the counts once, and after that from each epoch's changes, so
//! that it is cheap to poll.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_dataflow::{ALL_TIME, Counts, Minute, Money, QueryError, minute_of};
use jiff::tz::TimeZone;

use super::api::Service;
use super::receipt::{MAX_BUDGETS, Pending, Unavailable};
use super::request::Work;
use super::spend::{PAST_DAYS, Pace, Spend, every};
use crate::format::CampaignBudget;

impl Service {
    /// Sets a campaign's budget, or with `None` takes it away, as an epoch of its own.
    pub fn set_budget(
        &self,
        campaign_id: String,
        limits: Option<CampaignBudget>,
    ) -> Result<Pending, Unavailable> {
        let is_full =
            |budgets: &BTreeMap<_, _>| budgets.len() >= MAX_BUDGETS && !budgets.contains_key(&campaign_id);
        if is_full(&self.state().budgets) {
            return Err(Unavailable::TooManyBudgets);
        }
        self.submit(campaign_id.len(), true, Work::Budget(campaign_id, limits))
    }

    /// The latest epoch, its day in `zone`, and how each campaign with a budget stands then. It blocks.
    pub fn paces(&self, zone: &TimeZone) -> Result<(u64, Range<Minute>, Vec<Pace>), QueryError> {
        let (spend, kept_from) = (&mut *self.spend.lock(), self.storage().state.rollups[0]);
        let (at, budgets, trail) = {
            let state = self.state();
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
}
