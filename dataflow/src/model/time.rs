//! Event time in minutes, and the time buckets that queries group minutes into, in any time zone.

use std::num::NonZeroU32;
use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Minutes since the Unix epoch.
pub type Minute = u32;

/// The exclusive upper limit of event time, in Unix milliseconds. It is the start of the year 9000, so that every
/// minute is a printable date in every time zone.
pub(crate) const END_MS: i64 = 221_845_392_000_000;

/// Every minute that an event can have.
pub const ALL_TIME: Range<Minute> = 0..(END_MS / 60_000) as Minute;

/// Returns the minute that contains a time in Unix milliseconds, clamped to the bounds of [`ALL_TIME`].
#[inline]
pub fn minute_of(ts_ms: i64) -> Minute {
    (ts_ms.clamp(0, END_MS) / 60_000) as Minute
}

/// How a query groups minutes into time buckets.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub enum Buckets {
    /// A single bucket for all time, which starts at minute 0.
    #[default]
    All,
    /// Buckets of the given number of minutes. One starts whenever the zone's local time, counted in minutes since
    /// 1970, is a multiple of that number.
    Every(NonZeroU32, #[serde(with = "jiff::fmt::serde::tz::required")] TimeZone),
    /// Weeks, which start on Monday in the zone.
    Weeks(#[serde(with = "jiff::fmt::serde::tz::required")] TimeZone),
    /// The zone's calendar months.
    Months(#[serde(with = "jiff::fmt::serde::tz::required")] TimeZone),
}

impl Buckets {
    /// Returns the first minute of the bucket that contains `minute`.
    pub fn start(&self, minute: Minute) -> Minute {
        let (step, zone) = match self {
            Self::All => return 0,
            Self::Every(step, zone) => (step, zone),
            Self::Weeks(zone) | Self::Months(zone) => return self.calendar_span(zone, minute).start,
        };
        let step = i64::from(step.get());
        if step == 1 {
            return minute;
        }
        let instant = |minute: i64| Timestamp::from_second(minute * 60).unwrap_or(Timestamp::MAX);
        let offset = |minute| i64::from(zone.to_offset(instant(minute)).seconds()).div_euclid(60);
        let mut minute = i64::from(minute);
        loop {
            let boundary = (minute + offset(minute)).div_euclid(step) * step;
            let start = boundary - offset(minute);
            let change = zone.preceding(instant(minute + 1)).next();
            let change = change.map_or(i64::MIN, |change| change.timestamp().as_second().div_euclid(60));
            if change < start || start <= 0 {
                return start.max(0) as Minute;
            }
            // The zone's UTC offset changed within this bucket. If the clocks skipped the boundary, the bucket starts
            // at the change. If they repeated the boundary, the repeat starts a new bucket, unless a bucket is longer
            // than the repeated time. Otherwise the search continues before the change.
            let (before, after) = (change - 1 + offset(change - 1), change + offset(change));
            if before < boundary {
                return change as Minute;
            }
            if after <= boundary && step <= before + 1 - after {
                return start as Minute;
            }
            minute = change - 1;
        }
    }

    /// Returns the first minute after the bucket that contains `minute`.
    pub fn end(&self, minute: Minute) -> Minute {
        let step = match self {
            Self::All => return ALL_TIME.end,
            Self::Every(step, _) => step,
            Self::Weeks(zone) | Self::Months(zone) => return self.calendar_span(zone, minute).end,
        };
        let start = self.start(minute);
        // A change of UTC offset lengthens a bucket by at most a day, which bounds the binary search.
        let mut outside = minute.saturating_add(step.get()).saturating_add(24 * 60).min(ALL_TIME.end);
        let mut inside = minute;
        while outside > inside + 1 {
            let middle = inside.midpoint(outside);
            *(if self.start(middle) == start { &mut inside } else { &mut outside }) = middle;
        }
        outside
    }

    /// Returns the minutes of the week or the month that contains `minute`.
    fn calendar_span(&self, zone: &TimeZone, minute: Minute) -> Range<Minute> {
        let date = zone.to_datetime(minute_start(minute.min(ALL_TIME.end))).date();
        let (first, length) = match self {
            Self::Months(_) => (date.first_of_month(), jiff::Span::new().months(1)),
            _ => {
                let since_monday = jiff::Span::new().days(date.weekday().to_monday_zero_offset());
                (date.saturating_sub(since_monday), jiff::Span::new().weeks(1))
            }
        };
        let start = |date: jiff::civil::Date| {
            date.to_zoned_datetime(zone.clone())
                .map_or(ALL_TIME.end, |it| minute_of(it.timestamp().as_millisecond()))
        };
        let next = first.saturating_add(length);
        match start(first)..start(next) {
            // Where the clocks go back across midnight, the old date comes again after the new one has begun.
            span if span.end <= minute => span.end..start(next.saturating_add(length)),
            span => span,
        }
    }

    /// Returns the first minute of each bucket that overlaps `minutes`.
    pub fn starts(&self, minutes: Range<Minute>) -> impl Iterator<Item = Minute> {
        std::iter::successors(Some(minutes.start), |&minute| Some(self.end(minute)))
            .take_while(move |&minute| minute < minutes.end)
            .map(|minute| self.start(minute))
    }
}

pub(crate) fn overlap(a: &Range<Minute>, b: &Range<Minute>) -> Range<Minute> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The number of minutes in a UTC day.
pub const DAY: Minute = 1440;

/// Returns the instant at which a minute starts.
pub fn minute_start(minute: Minute) -> jiff::Timestamp {
    jiff::Timestamp::from_second(i64::from(minute) * 60).unwrap_or(jiff::Timestamp::MAX)
}

/// The dataflow's logical timestamp, which is the number of earlier steps. It is unrelated to event time.
pub type Time = u64;

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(zone: &str, step: u32, from: &str, hours: u32) -> Vec<String> {
        let buckets = Buckets::Every(step.try_into().unwrap(), TimeZone::get(zone).unwrap());
        let from = minute_of(from.parse::<Timestamp>().unwrap().as_millisecond());
        let starts = buckets.starts(from..from + hours * 60);
        starts.map(|start| minute_start(start).strftime("%d %H:%M").to_string()).collect()
    }

    #[test]
    fn hours_follow_a_half_hour_zone() {
        assert_eq!(starts("Asia/Kolkata", 60, "2026-05-01T10:00Z", 1), ["01 09:30", "01 10:30"]);
    }

    #[test]
    fn days_stretch_and_shrink_with_daylight_saving() {
        let days = |from| starts("America/New_York", 1440, from, 48);
        assert_eq!(days("2026-03-07T12:00Z"), ["07 05:00", "08 05:00", "09 04:00"]);
        assert_eq!(days("2026-10-31T12:00Z"), ["31 04:00", "01 04:00", "02 05:00"]);
    }

    #[test]
    fn a_repeated_hour_is_two_buckets() {
        let hours = starts("America/New_York", 60, "2026-11-01T04:00Z", 4);
        assert_eq!(hours, ["01 04:00", "01 05:00", "01 06:00", "01 07:00"]);
        let longer = starts("America/New_York", 90, "2026-11-01T04:00Z", 5);
        assert_eq!(longer, ["01 04:00", "01 05:30", "01 06:30", "01 08:00"]);
    }

    #[test]
    fn a_day_is_one_bucket_when_midnight_is_skipped_or_repeated() {
        let days = |from| starts("America/Havana", 1440, from, 48);
        assert_eq!(days("2026-03-07T12:00Z"), ["07 05:00", "08 05:00", "09 04:00"]);
        assert_eq!(days("2026-10-31T12:00Z"), ["31 04:00", "01 04:00", "02 05:00"]);
    }
}
