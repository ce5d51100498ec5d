//! The queue between the routes of signed links and the task that logs their events, with a count of each outcome.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::{Mutex, mpsc, oneshot};
use warp::http::HeaderMap;

/// The most visits that wait to be logged.
const MAX_WAITING: usize = 50_000;

/// The parts of a request that only the routes of signed links read.
pub(crate) struct LinkRequest {
    pub(crate) query: String,
    pub(crate) headers: HeaderMap,
    pub(crate) is_head: bool,
}

/// A request for a signed link, as a row of JSON.
pub(crate) struct Visit {
    pub(crate) row: Vec<u8>,
    /// This is signalled once the row is durable.
    pub(crate) logged: oneshot::Sender<()>,
}

/// What became of a request for a signed link.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    /// The event was durable before the answer.
    Recorded,
    /// The event became durable after the answer.
    Late,
    /// The event could not be logged.
    Lost,
    Expired,
    /// The link was not signed, or was too long.
    Refused,
}

pub(crate) struct Visits {
    pub(crate) queue: mpsc::Sender<Visit>,
    pub(crate) waiting: Mutex<mpsc::Receiver<Visit>>,
    pub(crate) outcomes: Family<[(&'static str, &'static str); 1], Counter>,
    counters: [Counter; 5],
    /// This guards the warning about a proxy that is not trusted.
    pub(crate) unnamed_proxy: std::sync::Once,
}

impl Default for Visits {
    fn default() -> Self {
        let ((queue, waiting), outcomes) = (mpsc::channel(MAX_WAITING), Family::<_, Counter>::default());
        let counters = ["recorded", "late", "lost", "expired", "refused"]
            .map(|name| outcomes.get_or_create(&[("outcome", name)]).clone());
        Self { queue, waiting: waiting.into(), outcomes, counters, unnamed_proxy: std::sync::Once::new() }
    }
}

impl Visits {
    pub(crate) fn count(&self, outcome: Outcome, visits: usize) {
        self.counters[outcome as usize].inc_by(visits as u64);
    }
}
