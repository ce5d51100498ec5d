//! Posts each alert to a webhook as it starts and as it ends, at least once and in order.
//!
//! The alerts that hold, and the notices that are not delivered yet, are kept in a file of the data folder, or in
//! the shared log's store. So a restart or a takeover neither loses a notice nor announces every alert again.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_connectors::{Webhook, format_instant};
use clicktally_engine::service::Service;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::alerts::Alert;

/// The most notices that wait for a webhook that is down. Beyond this, the oldest are dropped and counted.
const MAX_WAITING: usize = 10_000;

/// How long the watched folder, the sources and the sinks get to meet their problems again after a start or a takeover.
/// Until then their alerts do not end.
const SETTLING: Duration = Duration::from_secs(10);

/// That an alert has started or ended.
#[derive(Clone, Serialize, Deserialize)]
struct Notice {
    /// A number that rises with each notice, by which a receiver can tell a repeat.
    id: u64,
    /// Either `started` or `ended`.
    state: String,
    kind: String,
    subject: String,
    message: String,
    time: Option<String>,
    epoch: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Outbox {
    last_id: u64,
    /// The notice of each alert that has started and not ended.
    active: Vec<Notice>,
    waiting: VecDeque<Notice>,
}

/// The notices of one data folder.
pub struct Notifier {
    path: PathBuf,
    /// The service, if it has a shared log.
    shared: Option<Arc<Service>>,

    opened: Instant,
    outbox: Outbox,
    /// How many notices have been dropped since the server started.
    pub dropped: u64,
}

impl Notifier {
    /// Loads the folder's notices. Without a readable file, every alert that holds is announced anew.
    pub fn open(data_folder: &Path, service: &Arc<Service>) -> io::Result<Self> {
        let (path, shared) =
            (data_folder.join("alerts.json"), service.shared_log().map(|_| Arc::clone(service)));
        let stored = shared.as_ref().map_or(Ok(None), |service| service.load_alerts())?;
        let outbox = stored
            .or_else(|| std::fs::read(&path).ok())
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Ok(Self { path, shared, opened: Instant::now(), outbox: outbox.unwrap_or_default(), dropped: 0 })
    }

    /// Returns how many notices are not delivered yet.
    pub fn waiting(&self) -> usize {
        self.outbox.waiting.len()
    }

    /// Queues a notice for each difference between `alerts` and those that held before.
    pub fn observe(&mut self, epoch: u64, alerts: &[Alert]) -> io::Result<()> {
        let (Outbox { last_id, active, waiting }, time) =
            (&mut self.outbox, format_instant(jiff::Timestamp::now().as_millisecond()));
        let (before, holding) = (
            *last_id,
            std::collections::HashSet::<_>::from_iter(alerts.iter().map(|it| (it.kind, &*it.subject))),
        );
        let mut queue = |state: &str, kind: &str, subject: &str, message: &str| {
            *last_id += 1;
            let [state, kind, subject, message] = [state, kind, subject, message].map(str::to_owned);
            let notice = Notice { id: *last_id, state, kind, subject, message, time: time.clone(), epoch };
            waiting.push_back(notice.clone());
            notice
        };
        let is_unknown = |kind: &str| {
            self.opened.elapsed() < SETTLING && ["refused_file", "source", "sink"].contains(&kind)
        };
        for ended in
            active.extract_if(.., |it| !holding.contains(&(&it.kind, &it.subject)) && !is_unknown(&it.kind))
        {
            queue("ended", &ended.kind, &ended.subject, &ended.message);
        }
        let mut known: std::collections::HashSet<_> =
            active.iter().map(|it| (it.kind.clone(), it.subject.clone())).collect();
        let started = alerts.iter().filter(|it| known.insert((it.kind.into(), it.subject.clone())));
        active.extend(started.map(|it| queue("started", it.kind, &it.subject, &it.message)));
        self.dropped += waiting.drain(..waiting.len().saturating_sub(MAX_WAITING)).count() as u64;
        if *last_id == before { Ok(()) } else { self.save() }
    }

    /// Posts the waiting notices in order, until one fails. The call blocks.
    pub fn deliver(&mut self, webhook: &Webhook) -> Result<(), String> {
        let (before, mut outcome) = (self.waiting(), Ok(()));
        while let (Some(notice), Ok(())) = (self.outbox.waiting.front(), &outcome) {
            if let Some(service) = &self.shared {
                service.check_lease().map_err(|error| error.to_string())?;
            }
            outcome = webhook.post(&json!(notice)).map(|()| _ = self.outbox.waiting.pop_front());
        }
        if self.waiting() < before {
            outcome.and(self.save().map_err(|error| error.to_string()))
        } else {
            outcome
        }
    }

    fn save(&self) -> io::Result<()> {
        if let Some(service) = &self.shared {
            return service.save_alerts(serde_json::to_vec(&self.outbox)?);
        }
        let draft = self.path.with_extension("tmp");
        let mut file = std::fs::File::create(&draft)?;
        file.write_all(&serde_json::to_vec(&self.outbox)?)?;
        file.sync_all().and_then(|()| std::fs::rename(draft, &self.path))
    }
}
