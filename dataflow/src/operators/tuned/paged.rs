//! Clicks that are passed and held by reference to the page that they lie in.
//!
//! Dedup appends its winners to pages that never change afterwards, and validity points into the same pages. A click is
//! copied only if it crosses to another process, or if the catalog or a correction has changed its bytes.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{LENGTH_BYTES, Record, Records};
use crate::operators::packed::Changes;

/// A parcel of [`Changes`] whose added events lie in a shared page. It converts to and from `Changes`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Changes", into = "Changes")]
pub struct PagedChanges {
    pub(super) page: Bytes,
    /// The offsets of the added events in the page.
    pub(super) added: Vec<usize>,
    pub(super) removed: Records,
    /// Whether dedup holds the page too, and so already counts its memory.
    pub(super) is_shared: bool,
}

impl PagedChanges {
    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }

    #[inline]
    pub(super) fn added(&self) -> impl Iterator<Item = Record<'_>> {
        self.added.iter().map(|&offset| Record::at(&self.page, offset))
    }
}

impl From<Changes> for PagedChanges {
    fn from(Changes { added, removed }: Changes) -> Self {
        let offsets = Record::offsets(&added.bytes).collect();
        Self { page: into_page(added), added: offsets, removed, is_shared: false }
    }
}

impl From<PagedChanges> for Changes {
    fn from(parcel: PagedChanges) -> Self {
        Self { added: parcel.added().collect(), removed: parcel.removed }
    }
}

/// Frees the spare capacity of `records`, since a page may be held for long.
pub(super) fn into_page(records: Records) -> Bytes {
    records.bytes.into_boxed_slice().into()
}

/// One worker's handle to a page. It has a reference count of its own, because every click adds to the count, and
/// workers that shared one would contend for its cache line.
#[derive(Clone)]
pub(super) struct Page(Arc<Bytes>);

/// A record that keeps its page alive.
pub(super) struct PagedRecord {
    page: Page,
    offset: usize,
}

impl Page {
    pub(super) fn new(bytes: Bytes) -> Self {
        Self(Arc::new(bytes))
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        Record::offsets(&self.0).map(|offset| Record::at(&self.0, offset))
    }

    /// Returns a lasting reference to `record`, which must be a slice of this page.
    #[inline]
    pub(super) fn hold(&self, record: Record<'_>) -> PagedRecord {
        debug_assert!(self.0.as_ptr_range().contains(&record.0.as_ptr()), "the record lies in another page");
        PagedRecord {
            page: self.clone(),
            offset: record.0.as_ptr().addr() - self.0.as_ptr().addr() - LENGTH_BYTES,
        }
    }
}

impl PagedRecord {
    #[inline]
    pub(super) fn record(&self) -> Record<'_> {
        Record::at(&self.page.0, self.offset)
    }
}
