//! Guards against a wall clock that jumps ahead.
//!
//! The service's clock never goes back, and the horizon and retention delete what it leaves behind. So a large jump is
//! not followed. The time runs on from before the jump, at the pace of the monotonic clock, until the wall clock is put
//! right or the jump is confirmed. A long downtime looks the same as a jump.

use std::time::{Duration, Instant};

/// The largest jump that is followed without a horizon. It is also the most that is followed with one.
const MAX_JUMP: Duration = Duration::from_secs(7 * 86_400);
/// The jump that is always followed. An idle server logs its time only once a minute, and a restart takes time too.
const LEAST_JUMP: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) struct WallGuard {
    /// The latest time that is believed, in Unix milliseconds, and when it was. A new data folder has none.
    believed: Option<(i64, Instant)>,
    max_jump_ms: i64,
    has_horizon: bool,
    /// How far the wall clock was ahead of the time given at the last reading.
    pub(super) behind_ms: i64,
}

impl WallGuard {
    /// Starts from the last time that was logged, which is 0 if there is none.
    pub(super) fn new(logged_ms: i64, now: Instant, horizon: Option<Duration>) -> Self {
        // A wrong jump that is followed thus expires ids a little early, and never those of current events.
        let max_jump = horizon.map_or(MAX_JUMP, |horizon| (horizon / 4).clamp(LEAST_JUMP, MAX_JUMP));
        Self {
            believed: (logged_ms > 0).then_some((logged_ms, now)),
            max_jump_ms: max_jump.as_millis() as i64,
            has_horizon: horizon.is_some(),
            behind_ms: 0,
        }
    }

    /// Returns `wall_ms`, unless it has jumped too far, and then the time that it would be without the jump.
    pub(super) fn read(&mut self, wall_ms: i64, now: Instant) -> i64 {
        let expected_ms = self.believed.map_or(wall_ms, |(ms, then)| ms + (now - then).as_millis() as i64);
        let has_jumped = wall_ms > expected_ms + self.max_jump_ms;
        if !has_jumped && wall_ms >= expected_ms {
            self.believed = Some((wall_ms, now));
        }
        self.behind_ms = if has_jumped { wall_ms - expected_ms } else { 0 };
        wall_ms - self.behind_ms
    }

    /// Believes the next reading, whatever it is.
    pub(super) fn confirm(&mut self) {
        self.believed = None;
    }

    /// Returns whether events could confirm the present jump. Their senders' clocks may be wrong too, so events cannot
    /// where a horizon would then delete something.
    pub(super) fn wants_events(&self) -> bool {
        self.behind_ms > 0 && !self.has_horizon
    }

    /// Believes that the time is at least `event_ms`, which several events agree on.
    pub(super) fn witness(&mut self, event_ms: i64, now: Instant) {
        self.believed = self.believed.max(Some((event_ms, now)));
    }
}

/// Returns the warning about a jump that is not being followed.
pub(super) fn jump_warning(behind_ms: i64) -> String {
    let (hours, today) = (behind_ms / 3_600_000, today());
    format!(
        "the machine's clock has jumped {hours} hours ahead of the server's, or the server was down that long, so `last`, \
         settling, the horizon and retention stay behind; set the clock or, if it is right, POST /v1/clock?date={today}, \
         after which retention deletes what is then too old"
    )
}

/// Returns the wall clock's date in UTC.
pub(super) fn today() -> String {
    let minute = clicktally_dataflow::minute_of(crate::env::wall_ms());
    clicktally_dataflow::minute_start(minute).strftime("%Y-%m-%d").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOGGED_MS: i64 = 1_800_000_000_000;
    const HOUR_MS: i64 = 3_600_000;

    #[test]
    fn a_jump_is_followed_up_to_a_quarter_of_the_horizon() {
        let (now, horizon) = (Instant::now(), Some(Duration::from_secs(8 * 3600)));
        let read = |hours| {
            WallGuard::new(LOGGED_MS, now, horizon).read(LOGGED_MS + hours * HOUR_MS, now) - LOGGED_MS
        };
        assert_eq!([-5, 2, 3].map(read), [-5 * HOUR_MS, 2 * HOUR_MS, 0]);
    }

    #[test]
    fn past_a_jump_time_runs_on_until_it_is_put_right_or_confirmed() {
        let (now, ahead_ms) = (Instant::now(), LOGGED_MS + 9000 * HOUR_MS);
        let (mut guard, later) = (WallGuard::new(LOGGED_MS, now, None), now + Duration::from_secs(3600));
        assert_eq!(guard.read(ahead_ms, later), LOGGED_MS + HOUR_MS);
        assert_eq!(
            (guard.read(LOGGED_MS + 2 * HOUR_MS, later), guard.behind_ms),
            (LOGGED_MS + 2 * HOUR_MS, 0)
        );
        guard.confirm();
        assert_eq!(guard.read(ahead_ms, later), ahead_ms);
    }
}
