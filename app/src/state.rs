//! A running service, with all that the business rules need beside it.

use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::{Minute, QueryError};
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use crate::audit::{Funnel, Reconciled};
use crate::budgets::{Pace, Spend};
use crate::feeds::Feeds;
use crate::settings::AppSettings;

/// A service, its sources and sinks, and what the checks on it last found.
pub struct App {
    /// The counts and their log.
    pub service: Arc<Service>,
    /// The sources and sinks.
    pub feeds: Feeds,
    /// The latest results of the checks, for the status and the metrics.
    pub last: Mutex<LastChecks>,
    pub(crate) settings: AppSettings,
    spend: Mutex<Spend>,
}

/// The latest result of each check.
#[derive(Default)]
pub struct LastChecks {
    /// The latest reconciliation, without its rows.
    pub reconciliation: Option<Reconciled>,
    /// The latest bridge of all impressions.
    pub funnel: Funnel,
    /// How many alerts of each kind held.
    pub alerts: Vec<(&'static str, usize)>,
}

impl App {
    /// Puts the business rules on a service whose feeds have been started.
    pub fn new(service: Arc<Service>, feeds: Feeds, settings: AppSettings) -> Self {
        Self { service, feeds, settings, last: Mutex::default(), spend: Mutex::default() }
    }

    /// Returns the latest epoch, the minutes of its billing day, and how each campaign with a budget stands then.
    pub fn paces(&self) -> Result<(u64, Range<Minute>, Vec<Pace>), QueryError> {
        self.spend.lock().paces(&self.service, &self.settings.billing.tz.1)
    }
}
