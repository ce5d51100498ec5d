//! Runs the thread that keeps one sink's target up to date, and reconnects with backoff after any failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use clicktally_engine::Role;
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use super::address::{Place, SinkSettings};
#[cfg(feature = "kafka")]
use super::kafka;
use super::round;
use super::target::{SinkError, Target};
#[cfg(feature = "databases")]
use super::{clickhouse, mysql, postgres, redis, sql};

/// How often a target is checked for lost rows.
const CHECK: Duration = Duration::from_secs(2);

/// The first pause after a failure.
const MIN_BACKOFF: Duration = Duration::from_millis(250);

/// The longest pause after a failure.
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How long connecting or a round may take before the status reports a problem.
const SLOW: Duration = Duration::from_secs(15);

/// The health and progress of a sink.
#[derive(Debug, Clone, Default)]
pub struct SinkStatus {
    /// The epoch that the target is known to have, or `None` until this process completes a round.
    pub epoch: Option<u64>,
    /// How many rows the sink has written or deleted since the process started.
    pub rows: u64,
    /// How many times the target was found to have lost rows since the process started.
    pub losses: u64,
    /// The reason that the sink currently cannot write.
    pub problem: Option<String>,
    /// When the current connection attempt or round started.
    busy_since: Option<Instant>,
}

/// A handle to a sink whose thread keeps the target up to date until the service closes.
pub struct Sink {
    /// The settings that the sink was started with.
    pub settings: SinkSettings,
    /// The names of the service's other sinks.
    others: Vec<String>,
    status: Mutex<SinkStatus>,
}

impl Sink {
    /// Starts the sink's thread. `others` names the service's other sinks, `windows` has the length in minutes of each
    /// top-K list's window, and `scratch` is a folder for temporary files.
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
                .with_min_delay(MIN_BACKOFF)
                .with_max_delay(MAX_BACKOFF)
                .without_max_times();
            while service.role() == Role::Standby {
                std::thread::sleep(MIN_BACKOFF);
            }
            let (mut pauses, mut was_lost) = (backoff.build(), false);
            while let Err(error) = shared
                .connect(&service, &scratch)
                .and_then(|target| shared.follow(target, &service, &windows))
            {
                shared.update(|status| status.losses += u64::from(matches!(error, SinkError::Lost(_))));
                let before = shared.update(|status| status.problem.replace(error.to_string()));
                // A target that has lost rows may then fail for the reason that it lost them, which is logged too.
                let follows_a_loss =
                    std::mem::replace(&mut was_lost, matches!(error, SinkError::Lost(_))) && !was_lost;
                if before.is_none() || follows_a_loss {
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

    /// Returns the sink's current status. A connection attempt or round that takes too long is reported as a problem.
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

    fn connect(&self, service: &Service, scratch: &std::path::Path) -> Result<Box<dyn Target>, SinkError> {
        self.update(|status| status.busy_since = Some(Instant::now()));
        Ok(match &self.settings.address.0 {
            #[cfg(feature = "databases")]
            Place::Postgres(config) => Box::new(sql::Tables::open(postgres::connect(config)?)?),
            #[cfg(feature = "databases")]
            Place::MySql(options) => Box::new(sql::Tables::open(mysql::connect(options)?)?),
            #[cfg(feature = "databases")]
            Place::Redis(client) => Box::new(redis::Counters::connect(client, self.settings.ttl)?),
            #[cfg(feature = "databases")]
            Place::ClickHouse(server) => Box::new(clickhouse::Tables::open(server.clone())?),
            #[cfg(not(feature = "kafka"))]
            Place::Kafka(brokers, _) => match *brokers {},
            #[cfg(feature = "kafka")]
            Place::Kafka(brokers, topic) => {
                let check_owner = |cursor: Option<&_>| {
                    service.confirm_writer().map_err(|_| SinkError::Fenced)?;
                    round::check_owner(cursor, service, &self.others)
                };
                Box::new(kafka::Topics::connect(brokers, topic, scratch, check_owner)?)
            }
        })
    }

    /// Runs a round whenever there is a new epoch. Returns at the first error, or with `Ok` once the service closes.
    fn follow(
        &self,
        mut target: Box<dyn Target>,
        service: &Service,
        windows: &[u32],
    ) -> Result<(), SinkError> {
        if service.shared_log().is_some() {
            let name = format!("clicktally-{:x}", service.state().origin);
            target.fence(&name)?;
            service.confirm_writer().map_err(|_| SinkError::Fenced)?;
        }
        let (epochs, mut written, mut checked) = (service.epochs(), None, Instant::now());
        while epochs.has_changed().is_ok() {
            if checked.elapsed() > CHECK {
                target.check()?;
                checked = Instant::now();
            }
            if written != Some(*epochs.borrow()) {
                self.update(|status| status.busy_since = Some(Instant::now()));
                let may_have_more = written.is_none() && !target.is_atomic();
                let (epoch, rows) =
                    round::run(&mut *target, service, &self.settings, &self.others, windows, may_have_more)?;
                written = Some(epoch);
                let next = |old: &SinkStatus| SinkStatus {
                    epoch: written,
                    rows: old.rows + rows,
                    losses: old.losses,
                    problem: None,
                    busy_since: None,
                };
                if self.update(|status| std::mem::replace(status, next(status))).problem.is_some() {
                    tracing::info!(sink = self.settings.name, epoch, "the sink is written again");
                }
            }
            std::thread::sleep(target.interval());
        }
        Ok(())
    }
}
