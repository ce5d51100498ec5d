//! The handle on counts that another process holds.

use serde::{Deserialize, Serialize};

use crate::model::Minute;

/// A handle on a `Counts` in another process. That process keeps the counts for as long as the handle lives.
pub trait Remote: Send + Sync {
    /// Returns the index of the process that holds the counts, and the number that identifies them there.
    fn name(&self) -> (usize, u64);

    /// Sends `request` to the process that holds the counts, which replies through `Counts::answer`. Passes each part
    /// of the reply to `take`, until `take` returns false.
    fn ask(&self, request: &[u8], take: &mut dyn FnMut(&[u8]) -> bool);
}

/// The size and time range of a remote `Counts`, which can be read without a request to its process.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Summary {
    pub(crate) entries: usize,
    pub(crate) size_bytes: usize,

    pub(crate) last_minute: Option<Minute>,
    pub(crate) kept_from: Minute,
}
