//! Admission control, which bounds the bytes that have been accepted but are not yet visible to readers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(super) struct AdmissionControl {
    used_bytes: Arc<AtomicUsize>,
    max_bytes: usize,
}

/// A reservation of bytes in the queue, which is released when it is dropped.
#[derive(Default)]
pub(super) struct Permit(Arc<AtomicUsize>, usize);

impl AdmissionControl {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { used_bytes: Arc::default(), max_bytes }
    }

    /// Reserves `bytes`, or returns `None` if they do not fit. Non-billable requests may use only half of the limit, so
    /// they are refused first. An empty queue admits any request, or an oversized one would be refused forever.
    pub(super) fn admit(&self, bytes: usize, is_billable: bool) -> Option<Permit> {
        let limit = if is_billable { self.max_bytes } else { self.max_bytes / 2 };
        let take = |used| (used == 0 || used + bytes <= limit).then_some(used + bytes);
        self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Permit(Arc::clone(&self.used_bytes), bytes))
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deliveries_are_refused_before_billable_events() {
        let admission = AdmissionControl::new(100);
        let first = admission.admit(45, false).unwrap();
        assert!(admission.admit(10, false).is_none());
        let second = admission.admit(55, true).unwrap();
        assert!(admission.admit(1, true).is_none());
        drop((first, second));
        assert!(admission.admit(500, false).is_some());
    }
}
