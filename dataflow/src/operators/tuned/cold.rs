//! The older state under an operator's live state: what is being sealed, and below that the store.

use std::sync::Arc;

use crate::store::Store;

/// Read-only state that an operator consults for a key which its live state lacks. The newer part prevails.
#[derive(Default)]
pub(crate) struct ColdState<F> {
    pub(super) frozen: Option<Arc<F>>,
    pub(super) store: Option<Arc<dyn Store>>,
}

impl<F> ColdState<F> {
    pub(super) fn is_empty(&self) -> bool {
        self.frozen.is_none() && self.store.is_none()
    }

    /// Keeps what was the live state readable while it is sealed, and returns it.
    pub(super) fn freeze(&mut self, live: F) -> Arc<F> {
        assert!(self.frozen.is_none(), "the state before is still being sealed");
        Arc::clone(self.frozen.insert(Arc::new(live)))
    }

    /// Goes on with this store. The frozen state is dropped unless `has_frozen` says that the store still lacks it.
    pub(crate) fn rebase(&mut self, store: Option<Arc<dyn Store>>, has_frozen: bool) {
        self.frozen.take_if(|_| !has_frozen);
        self.store = store;
    }
}
