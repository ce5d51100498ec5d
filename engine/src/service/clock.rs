//! The server's clock and watermarks. They mark minutes as settled and slide windows, but never drop an event.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_dataflow::{Kind, Records, minute_of};
use parking_lot::Mutex;

use super::wall::WallGuard;
use crate::format::Times;

/// How many of the most recent events determine the event clock.
const RECENT_EVENTS: usize = 1000;

/// The source of time that the clock follows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Follow {
    /// The system's wall clock.
    #[default]
    Wall,
    /// Event time, for replays: the newest timestamp among the last 1,000 events, ignoring the newest 1% and at least
    /// one. Once events stop for the idle time, the clock advances at the wall clock's pace.
    Event,
}

/// The settings of the clock and the watermarks.
#[derive(Debug, Clone, Copy)]
pub struct ClockSettings {
    /// Whether the clock follows wall time or event time.
    pub follow: Follow,
    /// How far each event type's watermark is behind the clock, in the order of [`Kind::ALL`].
    pub grace: [Duration; 6],
    /// How long the event clock waits for events before it advances on its own.
    pub idle: Duration,
}

impl Default for ClockSettings {
    fn default() -> Self {
        Self { follow: Follow::Wall, grace: [Duration::from_secs(240); 6], idle: Duration::from_secs(60) }
    }
}

/// For each source that may lag, the time up to which all its events are logged. No watermark advances past the
/// earliest of these times.
#[derive(Clone, Default)]
pub(super) struct Holds(Arc<Mutex<BTreeMap<String, i64>>>);

impl Holds {
    pub(super) fn new(sources: &[String]) -> Self {
        Self(Arc::new(Mutex::new(sources.iter().map(|source| (source.clone(), 0)).collect())))
    }

    pub(super) fn release(&self, source: &str, complete_ms: i64) {
        self.0.lock().get_mut(source).into_iter().for_each(|held| *held = complete_ms.max(*held));
    }

    /// Returns the earliest time among the sources, or `i64::MAX` if there are none.
    pub(super) fn slowest_ms(&self) -> i64 {
        self.0.lock().values().copied().min().unwrap_or(i64::MAX)
    }
}

#[derive(Clone)]
pub(super) struct Clock {
    pub(super) holds: Holds,
    pub(super) guard: WallGuard,
    settings: ClockSettings,
    /// The timestamps and key hashes of the most recent events. The hashes keep the retries of one outlier from
    /// counting as several events.
    recent: Vec<(i64, u64)>,
    hasher: hashbrown::DefaultHashBuilder,
    /// The event clock's time when events last arrived, and the instant at which they did.
    anchor: (i64, Instant),
}

impl Clock {
    pub(super) fn new(
        settings: ClockSettings,
        logged: &Times,
        now: Instant,
        horizon: Option<Duration>,
    ) -> Self {
        Self {
            guard: WallGuard::new(logged.clock_ms, now, horizon),
            holds: Holds::default(),
            settings,
            recent: Vec::new(),
            hasher: Default::default(),
            anchor: (logged.clock_ms, now),
        }
    }

    /// Returns the current clock and watermarks, which are never earlier than `logged`.
    pub(super) fn read(&mut self, logged: &Times, wall_ms: i64, now: Instant) -> Times {
        let clock_ms = match self.settings.follow {
            Follow::Wall => self.guard.read(wall_ms, now),
            Follow::Event => self.event_ms(now).min(wall_ms),
        };
        let clock_ms = clock_ms.max(logged.clock_ms);
        let slowest_ms = clock_ms.min(self.holds.slowest_ms());
        let watermark = |kind: usize| {
            (slowest_ms - self.settings.grace[kind].as_millis() as i64).max(logged.watermarks_ms[kind])
        };
        Times { clock_ms, watermarks_ms: std::array::from_fn(watermark) }
    }

    /// Advances the event clock by newly arrived events. A clock that follows the wall takes them only as evidence
    /// that a jump was real.
    pub(super) fn observe(&mut self, records: &Records, now: Instant) {
        if self.settings.follow == Follow::Wall && !self.guard.wants_events() {
            return;
        }
        self.anchor = (self.event_ms(now), now);
        let mut records = records.iter().peekable();
        while records.peek().is_some() {
            self.recent.extend(
                records.by_ref().take(RECENT_EVENTS).map(|it| (it.ts_ms(), self.hasher.hash_one(it.key()))),
            );
            self.recent.drain(..self.recent.len().saturating_sub(RECENT_EVENTS));
            let mut newest = self.recent.clone();
            newest.sort_unstable_by_key(|(ts_ms, _)| Reverse(*ts_ms));
            let mut seen = hashbrown::HashSet::new();
            let vouched = newest.iter().filter(|(_, key)| seen.insert(*key)).nth((newest.len() / 100).max(1));
            let vouched_ms = vouched.map_or(0, |(ts_ms, _)| *ts_ms);
            self.anchor.0 = self.anchor.0.max(vouched_ms);
            self.guard.witness(vouched_ms, now);
        }
    }

    fn event_ms(&self, now: Instant) -> i64 {
        let (anchor_ms, since) = self.anchor;
        // The clock stays at 0 until the first events give it a starting time.
        if anchor_ms == 0 {
            0
        } else {
            anchor_ms + (now - since).saturating_sub(self.settings.idle).as_millis() as i64
        }
    }
}

/// Returns whether any answer could differ between the two times, in which case the change needs an epoch.
pub(super) fn is_a_tick(before: &Times, after: &Times) -> bool {
    minute_of(before.clock_ms) != minute_of(after.clock_ms)
        || Kind::ALL.iter().any(|&kind| before.first_open(kind) != after.first_open(kind))
}

#[cfg(test)]
mod tests {
    use clicktally_dataflow::{Event, Id};

    use super::*;

    const WALL_MS: i64 = 1_800_000_000_000;
    const REPLAY_MS: i64 = 1_500_000_000_000;

    fn observe(clock: &mut Clock, events: impl IntoIterator<Item = (i64, i64)>, now: Instant) -> i64 {
        let mut records = Records::default();
        events.into_iter().for_each(|(id, ts_ms)| {
            records.push(&Event::click(Id::Text(&id.to_string()), "a", ts_ms)).unwrap()
        });
        clock.observe(&records, now);
        clock.read(&Times::default(), WALL_MS, now).clock_ms
    }

    #[test]
    fn an_outlier_and_its_retries_do_not_move_the_event_clock() {
        let now = Instant::now();
        let mut clock = Clock::new(
            ClockSettings { follow: Follow::Event, ..Default::default() },
            &Times::default(),
            now,
            None,
        );
        assert_eq!(observe(&mut clock, [(0, WALL_MS), (0, WALL_MS - 1)], now), 0);
        assert_eq!(observe(&mut clock, [(1, REPLAY_MS)], now), REPLAY_MS);
        assert_eq!(observe(&mut clock, (2..=3001).map(|id| (id, REPLAY_MS + id)), now), REPLAY_MS + 2991);
        assert_eq!(observe(&mut clock, (-5..0).map(|id| (id, WALL_MS)), now), REPLAY_MS + 2996);
        // When the stream stops, the clock waits a minute and then advances, but never past the wall clock.
        let mut later =
            |seconds| clock.read(&Times::default(), WALL_MS, now + Duration::from_secs(seconds)).clock_ms;
        assert_eq!([later(60), later(70), later(1 << 30)], [REPLAY_MS + 2996, REPLAY_MS + 12_996, WALL_MS]);
    }

    #[test]
    fn watermarks_never_go_back_with_the_wall_clock_or_a_longer_grace() {
        let (now, mut settings) = (Instant::now(), ClockSettings::default());
        settings.grace[Kind::Conversion as usize] = Duration::from_secs(3600);
        let logged = Clock::new(settings, &Times::default(), now, None).read(&Times::default(), WALL_MS, now);
        assert_eq!(
            [Kind::Click, Kind::Conversion].map(|kind| WALL_MS - logged.watermark_ms(kind)),
            [240_000, 3_600_000]
        );
        settings.grace = [Duration::from_secs(9000); 6];
        assert_eq!(Clock::new(settings, &logged, now, None).read(&logged, WALL_MS - 99_000, now), logged);
    }
}
