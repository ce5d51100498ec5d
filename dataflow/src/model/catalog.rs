//! The catalog: the campaign, advertiser, extra dimensions and price that each ad has over time.
//!
//! A catalog is one immutable buffer that every worker shares. It lists the ads in byte order, each with its rows from
//! the newest to the oldest. A **patch** is a catalog that lists only the ads that change, and no rows for an ad that is
//! removed. The bytes are part of the stored format, whose layout is in `docs/storage.md`.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use hashbrown::HashTable;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::bytes::{prefetch, utf8};
use super::catalog_row::{AdRows, CatalogRow};
use super::correction::Adjustment;
use super::hash::hash;
use super::packing::{InvalidEvent, Reader, put_texts};
use super::record::{OwnedRecord, Record};
use super::time::{ALL_TIME, Minute};

/// The rows of every ad, or a patch of some ads. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Catalog(Arc<Contents>);

#[derive(Default)]
struct Contents {
    /// For each ad: its id and a NUL, the length of its rows in 32 bits, and the rows.
    bytes: Vec<u8>,
    ads: usize,
    /// The offset of each ad in `bytes`. It is built at the first look-up.
    index: OnceLock<HashTable<u32>>,
}

impl Catalog {
    /// Returns the catalog of these ads, which must be in byte order.
    pub(crate) fn of_sorted<'a>(
        ads: impl IntoIterator<Item = (&'a [u8], AdRows<'a>)>,
        size_bytes: usize,
    ) -> Self {
        let mut contents = Contents { bytes: Vec::with_capacity(size_bytes), ..Contents::default() };
        ads.into_iter().for_each(|(ad, rows)| contents.push(ad, rows));
        contents.into()
    }

    /// Returns the catalog whose [bytes](Self::bytes) these are, or `None` if they end in the middle of an ad.
    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        let (mut rest, mut ads) = (&bytes[..], 0);
        while !rest.is_empty() {
            let (length, rows) = rest[rest.iter().position(|&byte| byte == 0)? + 1..].split_first_chunk()?;
            (rest, ads) = (rows.get(u32::from_be_bytes(*length) as usize..)?, ads + 1);
        }
        Some(Contents { bytes, ads, index: OnceLock::new() }.into())
    }

    /// Returns the catalog's stored form.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Returns the number of ads.
    pub fn len(&self) -> usize {
        self.0.ads
    }

    /// Returns whether there are no ads.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.ads == 0
    }

    /// Returns whether `other` is a clone of this catalog.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Iterates over the ads in byte order, each with its rows.
    pub fn ads(&self) -> impl Iterator<Item = (&str, AdRows<'_>)> {
        self.entries().map(|(ad, rows)| (utf8(ad), rows))
    }

    /// Iterates over all rows, each with its ad. An ad's oldest row comes first.
    pub fn rows(&self) -> impl Iterator<Item = (&str, CatalogRow<'_>)> {
        self.ads()
            .flat_map(|(ad, rows)| Vec::from_iter(rows.iter()).into_iter().rev().map(move |row| (ad, row)))
    }

    /// Returns the rows of one ad, which are none if the catalog lacks the ad.
    #[inline]
    pub fn rows_of(&self, ad: &[u8]) -> AdRows<'_> {
        self.find(ad).unwrap_or_default()
    }

    /// Returns the rows of one ad, or `None` if the ad is not listed.
    #[inline]
    pub fn find(&self, ad: &[u8]) -> Option<AdRows<'_>> {
        let at = |offset: &u32| read_ad(&mut Reader(&self.0.bytes[*offset as usize..]));
        let index = self.0.index.get_or_init(|| {
            let (mut index, mut offset) = (HashTable::with_capacity(self.len()), 0);
            for (ad, rows) in self.entries() {
                index.insert_unique(hash(ad), offset as u32, |offset| hash(at(offset).0));
                offset += ad.len() + 5 + rows.0.len();
            }
            index
        });
        index.find(hash(ad), |offset| at(offset).0 == ad).map(|offset| at(offset).1)
    }

    /// Brings the rows of these events' ads into the cache. No look-up waits for another, so their cache misses overlap.
    pub(crate) fn prefetch<'a>(&self, events: impl Iterator<Item = Record<'a>>) {
        let Some(index) = self.0.index.get() else { return };
        let hashes = Vec::from_iter(events.map(|event| hash(event.ad())));
        let offsets = Vec::from_iter(hashes.iter().filter_map(|&hash| index.iter_hash(hash).next()));
        offsets.into_iter().for_each(|&offset| prefetch(&self.0.bytes[offset as usize]));
    }

    /// Returns the row that holds for an ad's events in `minute`.
    #[inline]
    pub fn row_at(&self, ad: &[u8], minute: Minute) -> Option<CatalogRow<'_>> {
        if self.is_empty() { None } else { self.rows_of(ad).at(minute) }
    }

    /// Returns the event with what it lacks filled in.
    pub fn fill(&self, event: Record<'_>) -> OwnedRecord {
        self.fill_into(event, &mut Vec::new()).to_owned()
    }

    /// Works like [`Self::fill`], and builds the result in `out` unless no row holds for the event.
    #[inline(always)]
    pub fn fill_into<'a>(&self, event: Record<'a>, out: &'a mut Vec<u8>) -> Record<'a> {
        if self.is_empty() { event } else { self.fill_from_row(event, out) }
    }

    /// Returns whether [`Self::fill`] may change the event.
    #[inline(always)]
    pub(crate) fn has_row_for(&self, event: Record<'_>) -> bool {
        !self.is_empty() && self.row_at(event.ad(), event.minute()).is_some()
    }

    fn fill_from_row<'a>(&self, event: Record<'a>, out: &'a mut Vec<u8>) -> Record<'a> {
        self.row_at(event.ad(), event.minute()).map_or(event, |row| row.fill_into(event, out))
    }

    /// Returns the adjustment with what it lacks filled in.
    pub fn fill_adjustment(&self, adjustment: &Adjustment) -> Adjustment {
        let row = self.row_at(adjustment.dimensions[0].as_bytes(), adjustment.minute);
        row.map_or_else(|| adjustment.clone(), |row| row.fill_adjustment(adjustment))
    }

    /// Returns the patch that gives each ad of `wanted` those rows and, if `is_whole`, removes all other ads. The patch
    /// leaves the minutes before `horizon` as they are. Also returns the number of ads for which that matters.
    pub fn patch_to(&self, wanted: &Self, is_whole: bool, horizon: Minute) -> (Self, usize) {
        let (mut patch, mut frozen, mut spliced) = (Contents::default(), 0, Vec::new());
        for (ad, old, new) in self.zip(wanted) {
            let (old, new) = (old.unwrap_or_default(), new.or(is_whole.then(AdRows::default)));
            let Some(mut new) = new.filter(|new| *new != old) else { continue };
            if horizon > 0 {
                frozen += usize::from(!new.is_empty() && old.first_difference(new) < horizon);
                new = old.splice(new, horizon, &mut spliced);
            }
            if new != old {
                patch.push(ad, new);
            }
        }
        (patch.into(), frozen)
    }

    /// Returns the catalog with the patch applied.
    pub fn patched(&self, patch: &Self) -> Self {
        let ads =
            self.zip(patch).filter_map(|(ad, old, new)| Some((ad, new.or(old).filter(|it| !it.is_empty())?)));
        Self::of_sorted(ads, self.bytes().len() + patch.bytes().len())
    }

    /// Returns the minutes whose events the patch may change.
    pub(crate) fn reach_of(&self, patch: &Self) -> Range<Minute> {
        let starts =
            self.zip(patch).filter_map(|(_, old, new)| Some(old.unwrap_or_default().first_difference(new?)));
        starts.min().unwrap_or(ALL_TIME.end)..ALL_TIME.end
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&[u8], AdRows<'_>)> {
        let mut reader = Reader(self.bytes());
        std::iter::from_fn(move || (!reader.0.is_empty()).then(|| read_ad(&mut reader)))
    }

    /// Iterates over the ads of either catalog in byte order, each with its rows here and in `other`.
    fn zip<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a [u8], Option<AdRows<'a>>, Option<AdRows<'a>>)> {
        let (mut ours, mut theirs) = (self.entries().peekable(), other.entries().peekable());
        std::iter::from_fn(move || {
            let ad = ours.peek().into_iter().chain(theirs.peek()).map(|(ad, _)| *ad).min()?;
            let is_next = |(other, _): &(&[u8], _)| *other == ad;
            Some((ad, ours.next_if(is_next).map(|it| it.1), theirs.next_if(is_next).map(|it| it.1)))
        })
    }
}

#[inline]
fn read_ad<'a>(reader: &mut Reader<'a>) -> (&'a [u8], AdRows<'a>) {
    let (ad, length) = (reader.text_bytes(), u32::from_be_bytes(reader.array()));
    (ad, AdRows(reader.take(length as usize)))
}

impl Contents {
    fn push(&mut self, ad: &[u8], rows: AdRows<'_>) {
        [ad, &[0], &(rows.0.len() as u32).to_be_bytes(), rows.0]
            .iter()
            .for_each(|it| self.bytes.extend_from_slice(it));
        self.ads += 1;
    }
}

impl From<Contents> for Catalog {
    fn from(mut contents: Contents) -> Self {
        assert!(u32::try_from(contents.bytes.len()).is_ok(), "a catalog takes less than 4 GiB");
        contents.bytes.shrink_to_fit();
        Self(Arc::new(contents))
    }
}

impl PartialEq for Catalog {
    fn eq(&self, other: &Self) -> bool {
        self.is_same(other) || self.bytes() == other.bytes()
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.ads().map(|(ad, rows)| (ad, Vec::from_iter(rows.iter())))).finish()
    }
}

impl Serialize for Catalog {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.bytes())
    }
}

impl<'de> Deserialize<'de> for Catalog {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?.into_vec();
        Self::from_bytes(bytes).ok_or_else(|| serde::de::Error::custom("a catalog is cut short"))
    }
}

/// Two rows of one ad hold from the same minute.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {} has a row for ad {ad:?} from the same minute; keep one of them", lines[0])]
pub struct RepeatedRow {
    /// The ad's id.
    pub ad: String,
    /// The lines of the two rows.
    pub lines: [u64; 2],
}

/// Collects the rows of a catalog, which may come in any order.
#[derive(Default)]
pub struct CatalogBuilder {
    /// Each row, after its ad and a NUL.
    bytes: Vec<u8>,
    /// Where each row is in `bytes`, and its line.
    rows: Vec<(Range<usize>, u64)>,
}

impl CatalogBuilder {
    /// Adds a row. `line` names the row in an error.
    pub fn push(&mut self, ad: &str, row: &CatalogRow<'_>, line: u64) -> Result<(), InvalidEvent> {
        let start = self.bytes.len();
        put_texts(&mut self.bytes, &[ad]).and_then(|()| row.put(&mut self.bytes))?;
        self.rows.push((start..self.bytes.len(), line));
        Ok(())
    }

    /// Returns the size of the rows so far, which is about that of the catalog.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the catalog, or fails if an ad has two rows for one minute.
    pub fn finish(mut self) -> Result<Catalog, RepeatedRow> {
        let split = |(range, _): &(Range<usize>, u64)| {
            let mut reader = Reader(&self.bytes[range.clone()]);
            (reader.text_bytes(), reader.0)
        };
        // A row starts with its minute, big-endian.
        let key = |row: &_| (split(row).0, std::cmp::Reverse(&split(row).1[..size_of::<Minute>()]));
        self.rows.sort_by(|a, b| key(a).cmp(&key(b)));
        if let Some(pair) = self.rows.windows(2).find(|pair| key(&pair[0]) == key(&pair[1])) {
            return Err(RepeatedRow { ad: utf8(split(&pair[0]).0).into(), lines: [pair[0].1, pair[1].1] });
        }
        let (mut contents, mut joined) = (Contents::default(), Vec::new());
        for rows in self.rows.chunk_by(|a, b| split(a).0 == split(b).0) {
            joined.clear();
            rows.iter().for_each(|row| joined.extend_from_slice(split(row).1));
            contents.push(split(&rows[0]).0, AdRows(&joined));
        }
        Ok(contents.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog(rows: &[(&str, Minute, &str)]) -> Catalog {
        let mut builder = CatalogBuilder::default();
        for &(ad, from, campaign_id) in rows {
            builder.push(ad, &CatalogRow { from, campaign_id, ..CatalogRow::default() }, 0).unwrap();
        }
        builder.finish().unwrap()
    }

    #[test]
    fn a_patch_leaves_the_minutes_behind_the_horizon_as_they_are() {
        let old = catalog(&[("a", 0, "x"), ("a", 20, "y"), ("b", 0, "x"), ("c", 0, "x")]);
        let wanted = catalog(&[("a", 5, "z"), ("a", 30, "w"), ("c", 0, "x"), ("d", 0, "x")]);
        let (patch, frozen) = old.patch_to(&wanted, true, 10);
        let rows = [
            ("a", 0, "x"),
            ("a", 10, "z"),
            ("a", 30, "w"),
            ("b", 0, "x"),
            ("b", 10, ""),
            ("c", 0, "x"),
            ("d", 10, "x"),
        ];
        assert_eq!((old.patched(&patch), frozen, old.reach_of(&patch).start), (catalog(&rows), 2, 10));
        assert!(catalog(&rows).patch_to(&wanted, true, 15).0.is_empty());
        assert_eq!(old.patched(&old.patch_to(&wanted, true, 0).0), wanted);
    }
}
