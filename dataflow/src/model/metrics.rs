//! The metrics that a query can ask for, and their values in one result row.

use super::money::Money;
use super::string_enum::string_enum;

string_enum! {
    /// The name of a metric, whose value [`Metrics::get`] returns.
    Metric, "metric" {
        Clicks = "clicks",
        InvalidClicks = "invalid_clicks",
        BillableClicks = "billable_clicks",
        Impressions = "impressions",
        Deliveries = "deliveries",
        Conversions = "conversions",
        Cost = "cost",
        UniqueUsers = "unique_users",
        InvalidImpressions = "invalid_impressions",
    }
}

impl Metric {
    /// Formats a value that [`Metrics::get`] returned for this metric. A cost becomes a decimal amount.
    pub fn spell(self, value: i128) -> String {
        match self {
            Self::Cost => Money::from_nanos(value).to_string(),
            _ => value.to_string(),
        }
    }
}

/// The values of all metrics in one result row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Metrics {
    /// Distinct clicks, invalid ones included, plus adjustments.
    pub clicks: i64,
    /// Clicks that break a validity rule.
    pub invalid_clicks: i64,
    /// Distinct impressions, invalid ones included.
    pub impressions: i64,
    /// Distinct deliveries.
    pub deliveries: i64,
    /// Distinct conversions.
    pub conversions: i64,
    /// The total cost of the events, plus adjustments.
    pub cost: Money,
    /// Distinct users who clicked. This metric is not additive across rows, and only a scan of the clicks fills it in.
    pub unique_users: i64,
    /// Impressions that break a validity rule.
    #[serde(default)]
    pub invalid_impressions: i64,
}

impl Metrics {
    /// Returns the value of one metric. `cost` is in billionths of the currency's unit.
    #[inline]
    pub fn get(&self, metric: Metric) -> i128 {
        match metric {
            Metric::Clicks => self.clicks.into(),
            Metric::InvalidClicks => self.invalid_clicks.into(),
            Metric::BillableClicks => self.clicks.strict_sub(self.invalid_clicks).into(),
            Metric::Impressions => self.impressions.into(),
            Metric::Deliveries => self.deliveries.into(),
            Metric::Conversions => self.conversions.into(),
            Metric::Cost => self.cost.nanos(),
            Metric::UniqueUsers => self.unique_users.into(),
            Metric::InvalidImpressions => self.invalid_impressions.into(),
        }
    }

    /// Returns whether every one of `metrics` is zero.
    pub fn is_zero(&self, metrics: &[Metric]) -> bool {
        metrics.iter().all(|&metric| self.get(metric) == 0)
    }
}

impl std::ops::AddAssign for Metrics {
    fn add_assign(&mut self, other: Self) {
        self.clicks = self.clicks.strict_add(other.clicks);
        self.invalid_clicks = self.invalid_clicks.strict_add(other.invalid_clicks);
        self.impressions = self.impressions.strict_add(other.impressions);
        self.deliveries = self.deliveries.strict_add(other.deliveries);
        self.conversions = self.conversions.strict_add(other.conversions);
        self.cost += other.cost;
        self.invalid_impressions = self.invalid_impressions.strict_add(other.invalid_impressions);
        self.unique_users = self.unique_users.strict_add(other.unique_users);
    }
}
