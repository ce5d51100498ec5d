//! Plans reads of sealed counts. The store holds each count by minute, hour and day, and a read uses the coarsest
//! rollups that fit its range and its buckets.

use std::ops::Range;

use crate::model::{Buckets, DAY, Minute, overlap};
use crate::store::Keyspace;

pub(super) const HOUR: Minute = 60;

/// Returns the minute at which a read of `minutes` switches from the store to the in-memory cache, which starts at
/// `recent_from`. An hour or day rollup is never split: if `recent_from` falls in one, the store serves the whole read.
pub(crate) fn split(recent_from: Minute, minutes: &Range<Minute>, buckets: &Buckets) -> Minute {
    if recent_from <= minutes.start {
        return minutes.start;
    }
    let has_it = |(keyspace, span): &(Keyspace, Range<Minute>)| {
        *keyspace == Keyspace::Minutes && span.contains(&recent_from)
    };
    if plan(recent_from / DAY * DAY, minutes, buckets).iter().any(has_it) { recent_from } else { minutes.end }
}

/// Returns the fewest rollups that cover the part of `minutes` in `day`, such that no rollup spans two buckets.
pub(super) fn plan(
    day: Minute,
    minutes: &Range<Minute>,
    buckets: &Buckets,
) -> Vec<(Keyspace, Range<Minute>)> {
    let fits = |span: &Range<Minute>| {
        overlap(span, minutes) == *span && buckets.start(span.start) == buckets.start(span.end - 1)
    };
    if fits(&(day..day + DAY)) {
        return vec![(Keyspace::Days, day..day + DAY)];
    }
    let mut plan: Vec<(Keyspace, Range<Minute>)> = Vec::new();
    for hour in (day..day + DAY).step_by(HOUR as usize).map(|hour| hour..hour + HOUR) {
        let (keyspace, part) =
            (if fits(&hour) { Keyspace::Hours } else { Keyspace::Minutes }, overlap(&hour, minutes));
        match plan.last_mut() {
            _ if part.is_empty() => {}
            Some((last, span)) if *last == keyspace => span.end = part.end,
            _ => plan.push((keyspace, part)),
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    #[test]
    fn only_the_minutes_that_memory_lacks_are_read_from_the_store() {
        let every = |minutes: Minute| Buckets::Every(minutes.try_into().unwrap(), TimeZone::UTC);
        assert_eq!(split(600, &(610..670), &every(1)), 610);
        assert_eq!(split(615, &(610..670), &every(1)), 615);
        assert_eq!(split(680, &(610..670), &every(1)), 670);
        assert_eq!(split(615, &(600..720), &every(60)), 720);
    }

    #[test]
    fn a_day_in_a_half_hour_zone_takes_minutes_only_for_its_edge() {
        let days = |zone| Buckets::Every(DAY.try_into().unwrap(), TimeZone::get(zone).unwrap());
        let day = 20_000 * DAY;
        let plan = |minutes, zone| -> Vec<_> {
            let plan = plan(day, &minutes, &days(zone)).into_iter();
            plan.map(|(keyspace, span)| (keyspace, span.start - day..span.end - day)).collect()
        };
        assert_eq!(plan(0..day * 2, "UTC"), [(Keyspace::Days, 0..DAY)]);
        assert_eq!(
            plan(day + 7..day * 2, "Asia/Kolkata"),
            [
                (Keyspace::Minutes, 7..60),
                (Keyspace::Hours, 60..1080),
                (Keyspace::Minutes, 1080..1140),
                (Keyspace::Hours, 1140..DAY)
            ]
        );
    }
}
