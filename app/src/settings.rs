//! The settings of billing and of the alerts.

use std::time::Duration;

/// When there is an alert.
#[derive(Debug, Clone, Copy)]
pub struct Thresholds {
    /// An ad has so many clicks in a day, and no conversion.
    pub clicks_without_conversions: u64,
    /// Clicks are so many times over or under the usual.
    pub traffic_factor: f64,
    /// Over this share of a source's rows are rejected.
    pub dead_letter_rate: f64,
    /// A topic lags by half of this.
    pub kafka_retention: Duration,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            clicks_without_conversions: 10_000,
            traffic_factor: 3.0,
            dead_letter_rate: 0.01,
            kafka_retention: Duration::from_secs(7 * 86_400),
        }
    }
}

/// What statements are made in.
#[derive(Debug, Clone)]
pub struct BillingSettings {
    /// The time zone of a day, behind its name.
    pub tz: (String, jiff::tz::TimeZone),
    /// The currency of every price.
    pub currency: String,
}

/// What the business rules are run with.
#[derive(Debug, Clone)]
pub struct AppSettings {
    /// The time zone and currency of statements.
    pub billing: BillingSettings,
    /// When there is an alert.
    pub alerts: Thresholds,
    /// The most clicks that one scan may hold in memory.
    pub scanned_clicks: usize,
    /// How many bytes of rows one read may hold, and the folder that the rest goes to.
    pub spill: (usize, std::path::PathBuf),
}

impl AppSettings {
    /// Returns the most events that a report may hold. Each takes about eight times the memory of a scanned click.
    pub(crate) fn report_events(&self) -> usize {
        self.scanned_clicks.div_ceil(8)
    }
}
