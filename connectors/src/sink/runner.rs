//! The thread that keeps one target up to date, and connects again after any failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use super::address::{Place, SinkSettings};
#[cfg(feature = "kafka")]
use super::kafka;
use super::round;
use super::target::{SinkError, Target};
#[cfg(feature = "databases")]
use super::{mysql, postgres, redis, sql};

/// How often a sink looks for new epochs, and the longest that it waits after a failure.
const INTERVAL: Duration = Duration::from_millis(250);

const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How long it may be at one round before the status says so.
const SLOW: Duration = Duration::from_secs(15);

/// How a sink is doing.
#[derive(Debug, Clone, Default)]
pub struct SinkStatus {
    /// The epoch that its target is known to have.
    pub epoch: Option<u64>,
    /// How many rows it has written or deleted since the process started.
    pub rows: u64,
    /// Why it cannot write just now.
    pub problem: Option<String>,
    /// When it started on what it is doing.
    busy_since: Option<Instant>,
}

/// A target that is being kept right, until the service closes.
pub struct Sink {
    /// Its settings.
    pub settings: SinkSettings,
    /// The names of the service's other sinks.
    others: Vec<String>,
    status: Mutex<SinkStatus>,
}

impl Sink {
    /// Starts its thread. `windows` are the minutes of each of the service's top lists, and `scratch` is a folder
    /// for nameless files.
    pub fn start(
        settings: SinkSettings,
        others: Vec<String>,
        service: Arc<Service>,
        windows: Vec<u32>,
        scratch: std::path::PathBuf,
    ) -> std::io::Result<Arc<Self>> {
        let sink = Arc::new(Self { settings, others, status: Mutex::default() });
        let shared = Arc::clone(&sink);
        let run = move || {
            let backoff = ExponentialBuilder::new()
                .with_min_delay(INTERVAL)
                .with_max_delay(MAX_BACKOFF)
                .without_max_times();
            let mut pauses = backoff.build();
            while let Err(error) =
                shared.connect(&scratch).and_then(|target| shared.follow(target, &service, &windows))
            {
                let was_well = shared.update(|status| status.problem.replace(error.to_string()).is_none());
                if was_well {
                    pauses = backoff.build();
                    tracing::error!(
                        sink = shared.settings.name,
                        "the sink cannot be written, and is tried again: {error}"
                    );
                }
                std::thread::sleep(pauses.next().unwrap_or(MAX_BACKOFF));
            }
        };
        clicktally_engine::spawn("sink", run).map(|_| sink)
    }

    /// How it is doing.
    pub fn status(&self) -> SinkStatus {
        let mut status = self.update(|status| status.clone());
        let slow = status.busy_since.map(|since| since.elapsed()).filter(|time| *time > SLOW);
        status.problem = status.problem.or(slow.map(|time| {
            format!("its target has kept it for {} s: it is locked, silent or catching up", time.as_secs())
        }));
        status
    }

    fn update<T>(&self, change: impl FnOnce(&mut SinkStatus) -> T) -> T {
        change(&mut self.status.lock())
    }

    fn connect(&self, scratch: &std::path::Path) -> Result<Box<dyn Target>, SinkError> {
        self.update(|status| status.busy_since = Some(Instant::now()));
        Ok(match &self.settings.address.0 {
            #[cfg(feature = "databases")]
            Place::Postgres(config) => Box::new(sql::Tables::open(postgres::connect(config)?)?),
            #[cfg(feature = "databases")]
            Place::MySql(options) => Box::new(sql::Tables::open(mysql::connect(options)?)?),
            #[cfg(feature = "databases")]
            Place::Redis(client) => Box::new(redis::Counters::connect(client, self.settings.ttl)?),
            #[cfg(not(feature = "kafka"))]
            Place::Kafka(brokers, _) => match *brokers {},
            #[cfg(feature = "kafka")]
            Place::Kafka(brokers, topic) => Box::new(kafka::Topics::connect(brokers, topic, scratch)?),
        })
    }

    /// Returns once the service has closed.
    fn follow(
        &self,
        mut target: Box<dyn Target>,
        service: &Service,
        windows: &[u32],
    ) -> Result<(), SinkError> {
        let (epochs, mut written) = (service.epochs(), None);
        while epochs.has_changed().is_ok() {
            if written != Some(*epochs.borrow()) {
                self.update(|status| status.busy_since = Some(Instant::now()));
                let may_have_more = written.is_none() && !target.is_atomic();
                let (epoch, rows) =
                    round::run(&mut *target, service, &self.settings, &self.others, windows, may_have_more)?;
                written = Some(epoch);
                let next = |old: &SinkStatus| SinkStatus {
                    epoch: written,
                    rows: old.rows + rows,
                    problem: None,
                    busy_since: None,
                };
                if self.update(|status| std::mem::replace(status, next(status))).problem.is_some() {
                    tracing::info!(sink = self.settings.name, epoch, "the sink is written again");
                }
            }
            std::thread::sleep(INTERVAL);
        }
        Ok(())
    }
}
