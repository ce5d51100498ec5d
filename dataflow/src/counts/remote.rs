//! The handle of counts that another process holds.

use serde::{Deserialize, Serialize};

use crate::model::Minute;

/// A [`Counts`] in another process, which keeps it for as long as this is held.
pub trait Remote: Send + Sync {
    /// That process, and the number that it knows the counts by.
    fn name(&self) -> (usize, u64);

    /// Has that process [answer](Counts::answer) a request, and hands on each part while `take` wants more.
    fn ask(&self, request: &[u8], take: &mut dyn FnMut(&[u8]) -> bool);
}

/// What can be known of a [`Counts`] without asking for it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Summary {
    pub(crate) entries: usize,
    pub(crate) size_bytes: usize,

    pub(crate) last_minute: Option<Minute>,
    pub(crate) kept_from: Minute,
}
