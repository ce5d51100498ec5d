//! The settings of the business rules: billing, alert thresholds and memory limits.

use std::time::Duration;

use clicktally_connectors::Declarations;

/// The thresholds at which alerts fire.
#[derive(Debug, Clone, Copy)]
pub struct Thresholds {
    /// The number of clicks in a day at which an ad without conversions raises an alert.
    pub clicks_without_conversions: u64,
    /// The factor by which clicks must be above or below the usual number to raise an alert.
    pub traffic_factor: f64,
    /// The fraction of a source's rows that may be rejected without raising an alert.
    pub dead_letter_rate: f64,
    /// How long Kafka retains messages. A topic that lags by half of this time raises an alert.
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

/// The time zone and currency of billing statements.
#[derive(Debug, Clone)]
pub struct BillingSettings {
    /// The time zone that defines a billing day, as its name and its rules.
    pub tz: (String, jiff::tz::TimeZone),
    /// The currency of a price that names none.
    pub currency: String,
}

/// The settings that an `App` runs with.
#[derive(Debug, Clone)]
pub struct AppSettings {
    /// The time zone and currency of statements.
    pub billing: BillingSettings,
    /// The declared dimensions, the kept fields and the currency.
    pub declarations: Declarations,
    /// The most clicks that one scan may hold in memory.
    pub scanned_clicks: usize,
    /// The most bytes of rows that one read may hold in memory, and the folder that it spills the rest to.
    pub spill: (usize, std::path::PathBuf),
}

impl AppSettings {
    /// Returns the most events that a report may hold. Each takes about eight times the memory of a scanned click.
    pub(crate) fn report_events(&self) -> usize {
        self.scanned_clicks.div_ceil(8)
    }
}
