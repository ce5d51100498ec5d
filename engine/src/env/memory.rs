//! How the memory that a process may take is shared out.

/// So many bytes for the whole process. The shares add up to less, which leaves room for the allocator
/// and for what is in passing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryBudget(pub usize);

impl MemoryBudget {
    /// With less, the program itself and its buffers take more than the budget, though it still works.
    pub const LEAST: Self = Self(512 << 20);

    /// State that has not been sealed. Twice this is held while the state before is being written.
    pub(crate) fn unsealed(self) -> usize {
        self.0 / 8
    }

    /// The filters in front of the sealed ids.
    pub(crate) fn filters(self) -> usize {
        self.0 / 8
    }

    /// The last hour's sealed counts, which also get what the filters leave of their share.
    pub(crate) fn recent(self, filter_bytes: usize) -> usize {
        self.0 / 8 + self.filters().saturating_sub(filter_bytes)
    }

    /// The rows of one large read, and the changes that are kept for reading past epochs.
    pub fn rows(self) -> usize {
        self.0 / 16
    }

    /// One reconciliation or report.
    pub(crate) fn audit(self) -> usize {
        self.0 / 8
    }

    /// How many clicks `unique_users` may be counted over.
    pub fn scanned_clicks(self) -> usize {
        (self.0 / 1000).max(100_000)
    }

    /// Events that wait: for the log, or as one of its segments for the archive.
    pub fn events(self) -> usize {
        (self.0 / 32).min(64 << 20)
    }
}
