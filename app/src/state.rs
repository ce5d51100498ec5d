//! Defines `App`, which bundles a running service with the state that the business rules need.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_dataflow::{Minute, QueryError};
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use crate::audit::{Funnel, Reconciled};
use crate::budgets::{Pace, Spend};
use crate::feeds::Feeds;
use crate::settings::AppSettings;

/// A running service, with its sources and sinks and the latest results of its checks.
pub struct App {
    /// The durable service that holds the counts and the log.
    pub service: Arc<Service>,
    /// The service's running sources and sinks.
    pub feeds: Feeds,
    /// The thread that scores clicks, if the server has a model.
    pub scoring: Option<Arc<crate::scoring::Scoring>>,
    /// The latest results of the checks, for the status and the metrics.
    pub last: Mutex<LastChecks>,
    pub(crate) settings: AppSettings,
    spend: Mutex<Spend>,
    /// This lock is held while the ads without a row in the catalog are counted.
    pub(crate) counting_ads: Mutex<()>,
}

/// The latest result of each check.
#[derive(Default)]
pub struct LastChecks {
    /// The latest reconciliation, without its list of differing rows.
    pub reconciliation: Option<Reconciled>,
    /// The latest funnel from won auctions to billable impressions, computed without a filter.
    pub funnel: Funnel,
    /// The number of alerts of each kind at the latest unfiltered check.
    pub alerts: Vec<(&'static str, usize)>,
    /// The latest count of the ads that have events and no row in the catalog.
    pub uncatalogued: Option<Uncatalogued>,
}

/// The ads that have events and no row in the catalog.
#[derive(Clone)]
pub struct Uncatalogued {
    /// The number of such ads.
    pub ads: u64,
    /// The first few of them.
    pub examples: Vec<String>,
    pub(crate) epoch: u64,
    /// The number of ads that the catalog had then.
    pub(crate) catalog_ads: usize,
    pub(crate) took: Duration,
    pub(crate) finished: Instant,
}

impl App {
    /// Wraps a service whose sources and sinks have already been started.
    pub fn new(service: Arc<Service>, feeds: Feeds, settings: AppSettings) -> Self {
        Self {
            service,
            feeds,
            settings,
            scoring: None,
            last: Mutex::default(),
            spend: Mutex::default(),
            counting_ads: Mutex::default(),
        }
    }

    /// Starts to score clicks, if there are settings for that.
    pub fn scoring_with(self, settings: Option<crate::scoring::ScoringSettings>) -> std::io::Result<Self> {
        let start = |settings| crate::scoring::Scoring::start(Arc::clone(&self.service), settings);
        Ok(Self { scoring: settings.map(start).transpose()?, ..self })
    }

    /// Returns the latest epoch, the minutes of its billing day, and the pace of each campaign that has a budget.
    pub fn paces(&self) -> Result<(u64, Range<Minute>, Vec<Pace>), QueryError> {
        self.spend.lock().paces(
            &self.service,
            &self.settings.billing.tz.1,
            self.settings.declarations.currency,
        )
    }
}
