//! Shares one subscription, and the events that it encodes, among all the subscribers to a query.
//!
//! Whichever subscriber first wants a later epoch advances the feed, and the others take the same bytes. All feeds together
//! stay within one share of memory.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use clicktally_engine::service::{Published, Service};
use parking_lot::Mutex;

use super::error::{ApiError, Code};
use super::room::{Room, Share};
use super::subscription::{Followed, Subscription};

/// The size of the events that a feed keeps for subscribers who are behind. Those of its last advance are always kept.
const KEPT_BYTES: usize = 1 << 18;

pub(crate) type SharedFeed = Arc<tokio::sync::Mutex<Feed>>;

/// The feeds that have subscribers, by the text of their query.
pub(crate) struct Feeds {
    open: Mutex<HashMap<String, Weak<tokio::sync::Mutex<Feed>>>>,
    room: Room,
}

impl Feeds {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { open: Mutex::default(), room: Room::new(max_bytes) }
    }

    /// Returns the feed that all subscribers to the query `key` share.
    pub(crate) fn shared(&self, key: String) -> SharedFeed {
        let mut open = self.open.lock();
        open.retain(|_, feed| feed.strong_count() > 0);
        open.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let feed = self.private();
            open.insert(key, Arc::downgrade(&feed));
            feed
        })
    }

    /// Returns a feed for one subscriber, who is at an epoch that the shared feed has passed.
    pub(crate) fn private(&self) -> SharedFeed {
        let (room, events) = (self.room.clone(), VecDeque::new());
        Arc::new(Feed { room, rows: None, events, oldest: 0, snapshot: None }.into())
    }
}

pub(crate) struct Feed {
    room: Room,
    /// The subscription with its share of memory, or `None` before the start and after a failure.
    rows: Option<(Subscription, Share)>,
    /// The `diff` events of the epochs after `oldest`.
    events: VecDeque<(u64, Bytes)>,
    oldest: u64,
    /// The last `snapshot` event that was encoded, with its epoch.
    snapshot: Option<(u64, Bytes)>,
}

impl Feed {
    /// Returns the epoch that the feed has reached, unless it has to be started.
    pub(crate) fn epoch(&self) -> Option<u64> {
        self.rows.as_ref().map(|(subscription, _)| subscription.epoch)
    }

    /// Returns the events after `epoch`, each with its own epoch, or `None` if the feed does not reach back that far.
    pub(crate) fn events_after(&self, epoch: u64) -> Option<Vec<(u64, Bytes)>> {
        let later = self.events.iter().filter(|(its, _)| *its > epoch).cloned();
        (self.rows.is_some() && epoch >= self.oldest).then(|| later.collect())
    }

    /// Starts the feed afresh at an epoch. This blocks.
    pub(crate) fn start(&mut self, followed: Followed, at: &Published) -> Result<(), ApiError> {
        (self.rows, self.events, self.snapshot, self.oldest) =
            (None, VecDeque::new(), None, at.snapshot.epoch);
        let subscription = Subscription::start(followed, at)?;
        let share = self.room.take(subscription.size_bytes()).ok_or_else(full)?;
        self.rows = Some((subscription, share));
        Ok(())
    }

    /// Advances towards the latest epoch. This blocks. After an error, the feed has to be started again.
    pub(crate) fn advance(&mut self, service: &Service) -> Result<(), ApiError> {
        let (mut subscription, mut share) = self.rows.take().ok_or_else(too_slow)?;
        let trail = service.state().history.since(subscription.epoch).map_err(|_| too_slow())?;
        let mut size_bytes: usize = self.events.iter().map(|(_, event)| event.len()).sum();
        while size_bytes > KEPT_BYTES
            && let Some((epoch, event)) = self.events.pop_front()
        {
            (self.oldest, size_bytes) = (epoch, size_bytes - event.len());
        }
        self.snapshot.take_if(|(epoch, _)| *epoch < self.oldest);
        for (epoch, event) in subscription.advance(service, &trail)? {
            self.events.push_back((epoch, self.room.hold(event).map_err(|_| full())?));
        }
        if !self.room.resize(&mut share, subscription.size_bytes()) {
            return Err(full());
        }
        self.rows = Some((subscription, share));
        Ok(())
    }

    /// Returns a `snapshot` event and its epoch. This blocks. If there is no room for a new one, it returns an earlier
    /// one, from which the feed's events lead on.
    pub(crate) fn snapshot(&mut self, service: &Service) -> Result<(u64, Bytes), ApiError> {
        let (subscription, _) = self.rows.as_ref().ok_or_else(too_slow)?;
        let is_stale = |(epoch, event): &(u64, Bytes)| {
            *epoch != subscription.epoch && self.room.take(event.len()).is_some()
        };
        if self.snapshot.as_ref().is_none_or(is_stale)
            && let Ok(event) = self.room.hold(subscription.snapshot(service)?)
        {
            self.snapshot = Some((subscription.epoch, event));
        }
        self.snapshot.clone().ok_or_else(full)
    }
}

fn full() -> ApiError {
    Code::SubscribersFull
        .because("the open streams fill their sixth of --memory; follow fewer rows, or retry shortly")
}

pub(crate) fn too_slow() -> ApiError {
    Code::TooSlow.because("the client reads too slowly; connect again with Last-Event-ID")
}
