//! Tracks the last epoch that changed each minute's counts. This tells a reader which minutes to read again since any
//! epoch, however old.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_dataflow::Minute;

/// The most minutes that are tracked individually. Beyond this, the earliest ones are tracked by the hour.
const MAX_MINUTES: usize = 10_000;

/// The last epoch that changed each minute.
#[derive(Default)]
pub struct ChangedMinutes {
    pub(super) minutes: BTreeMap<Minute, u64>,
    /// The last epoch of the minutes that were evicted from `minutes`, by the first minute of their hour.
    pub(super) hours: BTreeMap<Minute, u64>,
}

impl ChangedMinutes {
    pub(super) fn enter(&mut self, epoch: u64, minutes: &[Minute]) {
        self.minutes.extend(minutes.iter().map(|&minute| (minute, epoch)));
        while self.minutes.len() > MAX_MINUTES
            && let Some((minute, epoch)) = self.minutes.pop_first()
        {
            let last = self.hours.entry(minute / 60 * 60).or_default();
            *last = epoch.max(*last);
        }
    }

    /// Returns the minutes in `within` that changed after `epoch`. The result is unordered, may repeat a minute, and
    /// may include unchanged minutes of hours that are only tracked as a whole.
    pub fn since(&self, epoch: u64, within: Range<Minute>) -> impl Iterator<Item = Minute> {
        let (start, end) = (within.start, within.end.max(within.start));
        let is_later = move |(minute, last): (&Minute, &u64)| (*last > epoch).then_some(*minute);
        let hours =
            self.hours.range(start / 60 * 60..end).filter_map(is_later).flat_map(|hour| hour..hour + 60);
        hours
            .filter(move |minute| within.contains(minute))
            .chain(self.minutes.range(start..end).filter_map(is_later))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_minutes_blur_into_their_hour_and_none_is_missed() {
        let mut changed_minutes = ChangedMinutes::default();
        changed_minutes.enter(1, &Vec::from_iter(0..20_000));
        changed_minutes.enter(2, &[130, 15_000]);
        assert_eq!(
            Vec::from_iter(changed_minutes.since(1, 170..30_000)),
            Vec::from_iter((170..180).chain([15_000]))
        );
        assert_eq!(std::collections::BTreeSet::from_iter(changed_minutes.since(0, 0..30_000)).len(), 20_000);
        assert_eq!(
            (changed_minutes.since(2, 0..30_000).count(), changed_minutes.minutes.len()),
            (0, MAX_MINUTES)
        );
    }
}
