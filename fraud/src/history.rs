//! The features that depend on other clicks: the rates and the gaps of a click's address, subnet, user and publisher.

use clicktally_dataflow::{Dimension, Event, Ip, Minute, Record};
use hashbrown::HashMap;
use twox_hash::XxHash3_64;

/// An hour is counted in blocks of this many minutes, of which the oldest leaves the window whole.
const BLOCK_MINUTES: Minute = 10;
const BLOCKS: usize = 6;
/// No feature depends on a click that is more than this many minutes older.
pub const WINDOW_MINUTES: Minute = BLOCK_MINUTES * BLOCKS as Minute;
/// The most addresses, subnets, users and publishers that are remembered, at about 50 bytes each.
const MAX_KEYS: usize = 3_500_000;

/// The names of the features, in the order of their values.
pub(crate) const FEATURES: [&str; 13] = [
    "time of day",
    "address: clicks in the minute",
    "address: clicks in the hour",
    "address: gap",
    "subnet: clicks in the minute",
    "subnet: clicks in the hour",
    "subnet: gap",
    "user: clicks in the minute",
    "user: clicks in the hour",
    "user: gap",
    "publisher: clicks in the minute",
    "publisher: clicks in the hour",
    "publisher: gap",
];

/// The values of [`FEATURES`], where a missing one is NaN.
pub(crate) type Rates = [f32; FEATURES.len()];

/// The recent clicks of one address, subnet, user or publisher.
#[derive(Clone, Copy, Default)]
struct Activity {
    /// The clicks in each block, newest first, as of `minute`.
    blocks: [u32; BLOCKS],
    /// The latest minute with a click, and its number of clicks.
    minute: Minute,
    in_minute: u32,
    /// The time of the latest click that has been given its features.
    last_ms: i64,
}

/// The clicks of the last hour, by address, subnet, user and publisher.
#[derive(Default)]
pub struct History {
    activities: HashMap<u64, Activity>,
    /// The first minute that may still be added.
    next: Minute,
    /// How many keys have been forgotten early, because there were too many.
    pub forgotten: u64,
}

impl History {
    /// Returns the first minute that may still be added.
    pub fn next_minute(&self) -> Minute {
        self.next
    }

    /// Adds clicks without scoring them. They must be whole minutes, from [`Self::next_minute`] on.
    pub fn add(&mut self, clicks: &[Record<'_>]) {
        self.visit(clicks, |_, _| {});
    }

    /// Works like [`Self::add`], and passes each click's index and features to `visit`, in the order of time.
    pub(crate) fn visit(&mut self, clicks: &[Record<'_>], mut visit: impl FnMut(usize, &Rates)) {
        let mut order = Vec::from_iter(clicks.iter().map(|click| click.ts_ms()).zip(0..));
        order.sort_unstable_by(|a, b: &(i64, usize)| {
            a.0.cmp(&b.0).then_with(|| clicks[a.1].key().cmp(clicks[b.1].key()))
        });
        for order in order.chunk_by(|a, b| a.0 / 60_000 == b.0 / 60_000) {
            let minute = clicks[order[0].1].minute();
            self.start(minute);
            let keys = Vec::from_iter(order.iter().map(|(_, index)| keys(&clicks[*index].event())));
            keys.iter()
                .flatten()
                .flatten()
                .for_each(|key| self.activities.entry(*key).or_default().count(minute));
            for (&(ts_ms, index), keys) in order.iter().zip(keys) {
                let mut rates = [f32::NAN; FEATURES.len()];
                rates[0] = (minute % 1440) as f32;
                for (key, rates) in keys.into_iter().zip(rates[1..].chunks_mut(3)) {
                    if let Some(activity) = key.and_then(|key| self.activities.get_mut(&key)) {
                        rates.copy_from_slice(&activity.rates(ts_ms));
                    }
                }
                visit(index, &rates);
            }
        }
    }

    /// Moves on to `minute`, and forgets what has left the window or does not fit.
    fn start(&mut self, minute: Minute) {
        assert!(minute >= self.next, "minutes are added in order, and once");
        if minute / BLOCK_MINUTES != self.next.saturating_sub(1) / BLOCK_MINUTES {
            self.activities.retain(|_, it| it.minute >= window_start(minute));
        }
        self.next = minute + 1;
        // Those with the fewest clicks go first, because they are the least likely to be fraud.
        let (before, mut least) = (self.activities.len(), 1);
        while self.activities.len() > MAX_KEYS {
            self.activities.retain(|_, it| it.blocks.iter().sum::<u32>() > least);
            least *= 2;
        }
        self.forgotten += (before - self.activities.len()) as u64;
    }
}

fn window_start(minute: Minute) -> Minute {
    (minute / BLOCK_MINUTES + 1).saturating_sub(BLOCKS as Minute) * BLOCK_MINUTES
}

impl Activity {
    fn count(&mut self, minute: Minute) {
        if self.minute != minute {
            let passed = ((minute / BLOCK_MINUTES - self.minute / BLOCK_MINUTES) as usize).min(BLOCKS);
            self.blocks.rotate_right(passed % BLOCKS);
            self.blocks[..passed].fill(0);
            (self.minute, self.in_minute) = (minute, 0);
        }
        (self.in_minute, self.blocks[0]) = (self.in_minute + 1, self.blocks[0] + 1);
    }

    /// Returns the clicks in the minute, the clicks in the window, and the seconds since the click before.
    fn rates(&mut self, ts_ms: i64) -> [f32; 3] {
        let last_ms = std::mem::replace(&mut self.last_ms, ts_ms);
        let is_recent = last_ms >= i64::from(window_start(self.minute)) * 60_000;
        let gap = if is_recent { (ts_ms - last_ms) as f32 / 1000.0 } else { WINDOW_MINUTES as f32 * 60.0 };
        [self.in_minute as f32, self.blocks.iter().sum::<u32>() as f32, gap]
    }
}

/// Returns the hashes of a click's address, subnet, user and publisher.
fn keys(click: &Event<'_>) -> [Option<u64>; 4] {
    let hash = |seed, bytes: &[u8]| (!bytes.is_empty()).then(|| XxHash3_64::oneshot_with_seed(seed, bytes));
    let (address, subnet): (&[u8], &[u8]) = match &click.ip {
        Some(Ip::V4(octets)) => (octets, &octets[..3]),
        Some(Ip::V6(octets)) => (octets, &octets[..6]),
        Some(Ip::Masked(octets)) => (&[], octets),
        Some(Ip::Opaque(text)) => (text.as_bytes(), &[]),
        None => (&[], &[]),
    };
    let publisher = click.dimensions[Dimension::PublisherId as usize];
    [hash(1, address), hash(2, subnet), hash(3, click.user_id.as_bytes()), hash(4, publisher.as_bytes())]
}

#[cfg(test)]
mod tests {
    use clicktally_dataflow::{Id, Records};

    use super::*;

    #[test]
    fn features_count_the_window_and_need_nothing_older() {
        let mut records = Records::default();
        for (id, second) in [("e", 3700), ("a", 0), ("b", 610), ("c", 3590), ("d", 3670)] {
            let click = Event::click(Id::Text(id), "ad", (1_800_000_000 + second) * 1000);
            records.push(&Event { ip: Some(Ip::new("10.0.0.1")), ..click }).unwrap();
        }
        let clicks = Vec::from_iter(records.iter());
        let of_address = |clicks: &[Record<'_>]| {
            let mut all = Vec::new();
            History::default().visit(clicks, |_, rates| all.push([rates[1], rates[2], rates[3]]));
            all
        };
        let expected = [[1., 1., 3600.], [1., 2., 610.], [1., 3., 2980.], [2., 4., 80.], [2., 4., 30.]];
        assert_eq!(of_address(&clicks), expected);
        assert_eq!(of_address(&[clicks[0], clicks[2], clicks[3], clicks[4]])[2..], expected[3..]);
    }
}
