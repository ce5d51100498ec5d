//! Divides a process's memory budget among the parts of the engine.

/// The memory that the whole process may use, in bytes. The shares add up to less than the total, which leaves room for
/// the allocator's overhead and for short-lived buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryBudget(pub usize);

impl MemoryBudget {
    /// The smallest budget that can be met. A smaller one still works, but the program and its buffers exceed it.
    pub const LEAST: Self = Self(512 << 20);

    /// Returns the bytes for unsealed state. Up to twice as much is held while a seal writes the previous state.
    pub(crate) fn unsealed(self) -> usize {
        self.0 / 8
    }

    /// Returns the bytes that are set aside for the Bloom filters of the sealed ids.
    pub(crate) fn least_filters(self) -> usize {
        self.0 / 8
    }

    /// Returns the bytes up to which the filters may grow at the expense of the other shares. They leave those at least
    /// what the least budget gives them.
    pub(crate) fn most_filters(self) -> usize {
        let others = Self::LEAST.0 - Self::LEAST.least_filters();
        self.0.saturating_sub(others).min(self.0 / 10 * 7).max(self.least_filters())
    }

    /// Returns the budget whose other shares fit beside `filter_bytes` of filters.
    pub(crate) fn beside(self, filter_bytes: u64) -> Self {
        let rest = self.0 - self.most_filters().min(filter_bytes as usize);
        if filter_bytes as usize > self.least_filters() { Self(self.0.min(rest / 7 * 8)) } else { self }
    }

    /// Returns the bytes for caching the last hour's sealed counts, including what the filters leave of their share.
    pub(crate) fn recent(self, filter_bytes: usize) -> usize {
        self.0 / 8 + self.least_filters().saturating_sub(filter_bytes)
    }

    /// Returns the bytes for the rows of one large read. The changes kept for reading past epochs get as much.
    pub fn rows(self) -> usize {
        self.0 / 16
    }

    /// Returns the most rows of a correction, or clicks that are judged again, that one step of the dataflow takes.
    pub(crate) fn step_rows(self) -> usize {
        (self.unsealed() / 2048).max(8)
    }

    /// Returns the most rows that a correction may have. Its rows are held whole while it is checked and logged.
    pub fn correction_rows(self) -> usize {
        self.0.max(Self::LEAST.0) / 1024
    }

    /// Returns the most bytes that a day's statement may have. It is held whole while it is logged.
    pub(crate) fn statement(self) -> usize {
        self.0.max(Self::LEAST.0) / 32
    }

    /// Returns the most bytes that the catalog may have. A change holds it several times over for a moment.
    pub fn catalog(self) -> usize {
        (self.0.max(Self::LEAST.0) / 16).min(1 << 30)
    }

    /// Returns the bytes for one reconciliation or report.
    pub(crate) fn audit(self) -> usize {
        self.0 / 8
    }

    /// Returns the most clicks that a query may scan to count `unique_users`.
    pub fn scanned_clicks(self) -> usize {
        (self.0 / 1000).max(100_000)
    }

    /// Returns the bytes for events that are queued for the WAL. This is also the size of a WAL segment, whose events
    /// are held in memory while it is archived.
    pub fn events(self) -> usize {
        (self.0 / 32).min(64 << 20)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_take_from_the_other_shares_only_as_they_grow() {
        let budget = MemoryBudget(1_500_000_000);
        assert_eq!((budget.most_filters(), budget.beside(187_000_000)), (1_030_237_952, budget));
        assert_eq!(budget.beside(800_000_000), MemoryBudget(800_000_000));
        assert_eq!(budget.beside(u64::MAX), MemoryBudget::LEAST);
        assert_eq!(MemoryBudget::LEAST.beside(u64::MAX), MemoryBudget::LEAST);
    }
}
