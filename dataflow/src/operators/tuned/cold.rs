//! The read-only state beneath an operator's live state: the frozen state that is being written to disk, and beneath
//! that the store.

use std::sync::Arc;

use crate::store::Store;

/// The state that an operator consults for a key that its live state lacks. `frozen` takes precedence over `store`.
#[derive(Default)]
pub(crate) struct ColdState<F> {
    pub(super) frozen: Option<Arc<F>>,
    pub(super) store: Option<Arc<dyn Store>>,
}

impl<F> Clone for ColdState<F> {
    fn clone(&self) -> Self {
        Self { frozen: self.frozen.clone(), store: self.store.clone() }
    }
}

impl<F> ColdState<F> {
    pub(super) fn is_empty(&self) -> bool {
        self.frozen.is_none() && self.store.is_none()
    }

    /// Turns `live` into the frozen state, which stays readable while it is written to the store, and returns it.
    /// Panics if the previous frozen state has not been released.
    pub(super) fn freeze(&mut self, live: F) -> Arc<F> {
        assert!(self.frozen.is_none(), "the state before is still being sealed");
        Arc::clone(self.frozen.insert(Arc::new(live)))
    }

    /// Switches to `store`. Drops the frozen state, unless `has_frozen` says that the store does not contain it yet.
    pub(crate) fn rebase(&mut self, store: Option<Arc<dyn Store>>, has_frozen: bool) {
        self.frozen.take_if(|_| !has_frozen);
        self.store = store;
    }
}
