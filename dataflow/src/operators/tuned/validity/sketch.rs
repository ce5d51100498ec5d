//! Sketches of the frozen and sealed clicks, which spare most new clicks the loading of their cells.
//!
//! A new click and the older clicks of its ad affect each other only through a common user, or through an address or
//! subnet that reaches its limit. A sketch can rule out both with eight bytes a click. It may give a false alarm, which
//! costs only the loading. Sketches are a cache: a minute that has none is always loaded.

use std::collections::btree_map::{BTreeMap, Entry};
use std::hash::{BuildHasher, Hash};
use std::io;

use hashbrown::HashMap;

use super::cell::{Cell, Hasher, click_bytes};
use super::cells::Cells;
use crate::model::{Ip, Labels, Minute, RateKey, Record};
use crate::operators::tuned::cold::ColdState;
use crate::store::{Keyspace, walk};

/// The number of buckets among which a minute's ads are divided.
const BUCKETS: u64 = 4096;
/// The approximate memory of a minute's entry, beyond its fingerprints and sizes.
const MINUTE_BYTES: usize = 100;

/// For each minute that has been looked at, its sketch, or `None` if it has older clicks that this worker never saw.
#[derive(Default)]
pub(super) struct Sketches(BTreeMap<Minute, Option<Sketch>>);

#[derive(Default)]
struct Sketch {
    /// For each click, a fingerprint of its ad and user, and one of its ad and [`network`]. They are sorted.
    fingerprints: Vec<u32>,
    /// For each bucket that has cells, a bound on the memory that any of them takes when it is loaded. It is
    /// [`LARGE`] if one of them is large, since the clicks of such a cell have no fingerprints.
    sizes: HashMap<u16, u32>,
}

const LARGE: u32 = u32::MAX;

/// What a sketch knows of the frozen and sealed clicks of one cell.
pub(super) struct OlderClicks<'a> {
    /// An upper bound on their memory.
    pub(super) size_bytes: usize,
    fingerprints: &'a [u32],
    ad_hash: u64,
    hasher: &'a Hasher,
}

/// Returns a click's subnet, or else its address. The clicks of any rate group have the same network.
#[inline]
fn network(ip: Option<Ip<'_>>) -> Option<Ip<'_>> {
    RateKey::Subnet.of(ip).or(ip)
}

#[inline]
fn fingerprint(ad_hash: u64, value: impl Hash, hasher: &Hasher) -> u32 {
    ((ad_hash ^ hasher.hash_one(value)) >> 32) as u32
}

impl Sketches {
    /// Returns what is known of a cell, or `None` if nothing is.
    #[inline]
    pub(super) fn get<'a>(
        &'a self,
        minute: Minute,
        ad: &Labels,
        hasher: &'a Hasher,
    ) -> Option<OlderClicks<'a>> {
        let (sketch, ad_hash) = (self.0.get(&minute)?.as_ref()?, hasher.hash_one(ad));
        let size_bytes = sketch.sizes.get(&((ad_hash % BUCKETS) as u16)).copied().unwrap_or(0);
        let fingerprints = if size_bytes == 0 { &[] } else { &sketch.fingerprints[..] };
        (size_bytes != LARGE).then_some(OlderClicks {
            size_bytes: size_bytes as usize,
            fingerprints,
            ad_hash,
            hasher,
        })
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

    /// Adds the new clicks of the cells that are being frozen, and then drops the oldest minutes until the rest fit in
    /// `max_bytes`.
    pub(super) fn add(&mut self, cells: &Cells, hasher: &Hasher, max_bytes: usize) {
        for (minute, cells) in &cells.by_minute {
            if let Some(Some(sketch)) = self.0.get_mut(minute) {
                let cells = Vec::from_iter(cells);
                sketch.add(Cell::prefetched(&cells).map(|(ad, cell)| (ad, cell.new_clicks())), hasher);
            }
        }
        for patches in Vec::from_iter(&cells.patches).chunk_by(|(a, _), (b, _)| a.0 == b.0) {
            if let Some(Some(sketch)) = self.0.get_mut(&patches[0].0.0) {
                sketch.add(patches.iter().map(|((_, ad), patch)| (ad, patch.new_clicks())), hasher);
            }
        }
        for (minute, ad) in &cells.large {
            if let Some(Some(sketch)) = self.0.get_mut(minute) {
                sketch.sizes.insert((hasher.hash_one(ad) % BUCKETS) as u16, LARGE);
            }
        }
        let size_bytes = |sketch: &Option<Sketch>| {
            MINUTE_BYTES
                + sketch.as_ref().map_or(0, |it| it.fingerprints.capacity() * 4 + it.sizes.allocation_size())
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
    /// Adds the new clicks of some cells, each of which comes once.
    fn add<'a>(
        &mut self,
        cells: impl Iterator<Item = (&'a Labels, impl Iterator<Item = Record<'a>>)>,
        hasher: &Hasher,
    ) {
        let (mut growth, mut new) = (HashMap::<u16, usize>::new(), Vec::new());
        for (ad, clicks) in cells {
            let (ad_hash, mut size_bytes) = (hasher.hash_one(ad), 0);
            for (click, visitor) in clicks.map(|click| (click, click.visitor())) {
                size_bytes += click_bytes(click);
                new.extend((!visitor.user.is_empty()).then(|| fingerprint(ad_hash, visitor.user, hasher)));
                new.extend(network(visitor.ip).map(|network| fingerprint(ad_hash, network, hasher)));
            }
            let most = growth.entry((ad_hash % BUCKETS) as u16).or_default();
            *most = size_bytes.max(*most);
        }
        for (bucket, bytes) in growth {
            let size = self.sizes.entry(bucket).or_default();
            *size = size.saturating_add(bytes.try_into().unwrap_or(LARGE));
        }
        new.sort_unstable();
        // Merging from the end needs no second buffer, and moves the runs between new fingerprints whole.
        let (mut end, all) = (self.fingerprints.len(), &mut self.fingerprints);
        all.reserve_exact(new.len());
        all.resize(end + new.len(), 0);
        for (before, &fingerprint) in new.iter().enumerate().rev() {
            let start = end - all[..end].iter().rev().take_while(|&&old| old > fingerprint).count();
            all.copy_within(start..end, start + before + 1);
            (all[start + before], end) = (fingerprint, start);
        }
    }
}

impl OlderClicks<'_> {
    #[inline]
    pub(super) fn may_have_user(&self, user: &[u8]) -> bool {
        !user.is_empty() && self.count(fingerprint(self.ad_hash, user, self.hasher)) > 0
    }

    /// Returns an upper bound on the clicks that share this address or its subnet.
    #[inline]
    pub(super) fn rate_bound(&self, ip: Option<Ip<'_>>) -> usize {
        network(ip).map_or(0, |network| self.count(fingerprint(self.ad_hash, network, self.hasher)))
    }

    /// Counts the copies of a fingerprint. Fingerprints are spread evenly, so a few interpolations land next to them.
    #[inline]
    fn count(&self, fingerprint: u32) -> usize {
        let (all, Some(last)) = (self.fingerprints, self.fingerprints.len().checked_sub(1)) else { return 0 };
        let guess = |from: usize, found: u32| {
            let distance = ((i128::from(fingerprint) - i128::from(found)) * all.len() as i128) >> 32;
            from.saturating_add_signed(distance as isize).min(last)
        };
        let at = (0..2).fold(guess(0, 0), |at, _| guess(at, all[at]));
        let near = &all[at.saturating_sub(16)..=last.min(at + 16)];
        let sought = if near[0] < fingerprint && fingerprint < near[near.len() - 1] { near } else { all };
        let from = &sought[sought.partition_point(|&other| other < fingerprint)..];
        if from.first() == Some(&fingerprint) {
            from.partition_point(|&other| other == fingerprint)
        } else {
            0
        }
    }
}
