//! The environment of the calling thread. It is the real one unless a simulation has replaced it, and a thread passes it
//! on to the threads that it starts.

use std::cell::RefCell;
use std::sync::Arc;

use super::interfaces::{Clock, FileSystem, ObjectStore};
use super::real::OperatingSystem;

pub(super) struct Environment {
    pub(super) files: Arc<dyn FileSystem>,
    pub(super) clock: Arc<dyn Clock>,
    /// The store that takes the place of any archive, or `None` to use the one at the archive's location.
    pub(super) objects: Option<Arc<dyn ObjectStore>>,
}

thread_local! {
    static CURRENT: RefCell<Arc<Environment>> = RefCell::new(Arc::new(Environment {
        files: Arc::new(OperatingSystem),
        clock: Arc::new(OperatingSystem),
        objects: None,
    }));
}

pub(super) fn current() -> Arc<Environment> {
    CURRENT.with_borrow(Arc::clone)
}

/// Sets the calling thread's environment, and returns the previous one.
pub(super) fn replace(environment: Arc<Environment>) -> Arc<Environment> {
    CURRENT.replace(environment)
}
