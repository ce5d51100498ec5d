//! Sketches of the frozen and sealed clicks, which spare most new clicks the loading of their cells.
//!
//! A new click and the older clicks of its ad affect each other only through a common user, or through an address or
//! subnet that reaches its limit. A sketch can rule out both in about four bytes a click. It may give a false alarm, which
//! costs only the loading. Sketches are a cache: a minute that has none is always loaded.

use std::collections::btree_map::{BTreeMap, Entry};
use std::hash::BuildHasher;
use std::io;

use hashbrown::HashMap;

use super::cell::{Hasher, user_hash};
use super::cells::Cells;
use crate::model::{Labels, Minute};
use crate::operators::tuned::cold::ColdState;
use crate::store::{Keyspace, walk};

/// The number of buckets among which a minute's ads are divided.
const BUCKETS: u64 = 4096;
/// The approximate memory of a minute's entry, beyond its users and bounds.
const MINUTE_BYTES: usize = 100;

/// For each minute that has been looked at, its sketch, or `None` if it has older clicks that this worker never saw.
#[derive(Default)]
pub(super) struct Sketches(BTreeMap<Minute, Option<Sketch>>);

#[derive(Default)]
pub(super) struct Sketch {
    /// The sorted fingerprints of the pairs of an ad and a user.
    users: Vec<u32>,
    /// The bounds that hold for every cell of a bucket. A bucket without cells has no entry.
    bounds: HashMap<u16, Bound>,
}

/// Upper bounds on what a cell has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Bound {
    /// The clicks that share an address or a subnet.
    pub(super) rate_count: u32,
    /// The memory that the cell takes when it is loaded.
    pub(super) size_bytes: u32,
}

impl Bound {
    /// The bound of a cell whose users are not in the sketch either.
    const UNKNOWN: Self = Self { rate_count: u32::MAX, size_bytes: u32::MAX };

    fn combine(self, other: Self, with: fn(u32, u32) -> u32) -> Self {
        Self {
            rate_count: with(self.rate_count, other.rate_count),
            size_bytes: with(self.size_bytes, other.size_bytes),
        }
    }
}

/// Returns an ad's bucket, and the bits that are mixed into the fingerprints of its users.
#[inline]
fn place(ad: &Labels, hasher: &Hasher) -> (u16, u32) {
    let hash = hasher.hash_one(ad);
    ((hash % BUCKETS) as u16, (hash >> 32) as u32)
}

impl Sketches {
    #[inline]
    pub(super) fn get(&self, minute: Minute) -> Option<&Sketch> {
        self.0.get(&minute)?.as_ref()
    }

    /// Starts a sketch for `minute`, if it has none and has no frozen or sealed cell.
    pub(super) fn start(&mut self, minute: Minute, cold: &ColdState<Cells>) -> io::Result<()> {
        if let Entry::Vacant(free) = self.0.entry(minute) {
            let is_unsealed = |store| walk(store, Keyspace::Cells, minute..minute + 1, None, |_, _, _| false);
            let is_new = !cold.frozen.as_ref().is_some_and(|frozen| frozen.has_minute(minute))
                && cold.store.as_deref().map_or(Ok(true), is_unsealed)?;
            free.insert(is_new.then(Sketch::default));
        }
        Ok(())
    }

    /// Adds the cells that are being frozen, and then drops the oldest minutes until the rest fit in `max_bytes`.
    pub(super) fn add(&mut self, cells: &Cells, hasher: &Hasher, max_bytes: usize) {
        for (minute, cells) in &cells.by_minute {
            let Some(Some(Sketch { users, bounds })) = self.0.get_mut(minute) else { continue };
            let (mut largest, mut new_users) = (HashMap::<u16, [Bound; 2]>::new(), Vec::new());
            for (ad, cell) in cells {
                let (bucket, bits) = place(ad, hasher);
                new_users.extend(cell.user_hashes().map(|user| user ^ bits));
                let size_bytes = cell.size_bytes().try_into().unwrap_or(u32::MAX);
                let most = &mut largest.entry(bucket).or_default()[usize::from(cell.is_partial)];
                *most = most.combine(Bound { rate_count: cell.rate_bound(), size_bytes }, u32::max);
            }
            for (bucket, [whole, partial]) in largest {
                let bound = bounds.entry(bucket).or_default();
                *bound = bound.combine(partial, u32::saturating_add).combine(whole, u32::max);
            }
            new_users.sort_unstable();
            users.reserve_exact(new_users.len());
            users.extend(new_users);
            // The stable sort merges the two sorted runs.
            users.sort();
            users.dedup();
        }
        for (minute, ad) in cells.patches.keys().chain(&cells.large) {
            if let Some(Some(sketch)) = self.0.get_mut(minute) {
                sketch.bounds.insert(place(ad, hasher).0, Bound::UNKNOWN);
            }
        }
        let size_bytes = |sketch: &Option<Sketch>| {
            MINUTE_BYTES
                + sketch.as_ref().map_or(0, |it| it.users.capacity() * 4 + it.bounds.allocation_size())
        };
        let mut total_bytes: usize = self.0.values().map(size_bytes).sum();
        while total_bytes > max_bytes
            && let Some((_, oldest)) = self.0.pop_first()
        {
            total_bytes -= size_bytes(&oldest);
        }
    }
}

impl Sketch {
    /// Returns the bounds on the cell of `ad`, or `None` if that cell may have a click by `user`.
    #[inline]
    pub(super) fn bound_without(&self, ad: &Labels, user: &[u8], hasher: &Hasher) -> Option<Bound> {
        let (bucket, bits) = place(ad, hasher);
        let Some(&bound) = self.bounds.get(&bucket) else { return Some(Bound::default()) };
        let has_user = || !user.is_empty() && self.has(user_hash(user, hasher) ^ bits);
        (bound != Bound::UNKNOWN && !has_user()).then_some(bound)
    }

    /// Searches for a fingerprint. They are spread evenly, so two interpolations land next to its place.
    #[inline]
    fn has(&self, fingerprint: u32) -> bool {
        let (users, Some(last)) = (&self.users, self.users.len().checked_sub(1)) else { return false };
        let guess = |from: usize, found: u32| {
            let distance = ((i128::from(fingerprint) - i128::from(found)) * users.len() as i128) >> 32;
            from.saturating_add_signed(distance as isize).min(last)
        };
        let mut at = guess(0, 0);
        for _ in 0..2 {
            at = guess(at, users[at]);
        }
        let near = &users[at.saturating_sub(16)..=last.min(at + 16)];
        let is_near = (near[0]..=near[near.len() - 1]).contains(&fingerprint);
        if is_near { near } else { users }.binary_search(&fingerprint).is_ok()
    }
}
