//! A limit on the bytes that many requests hold between them, such as those of answers that clients have yet to read.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Bytes below this size are not counted. The limit on connections bounds their sum.
pub(crate) const SMALL_BYTES: usize = 32 << 10;

/// A number of bytes to share out, kept as one permit for each KiB.
#[derive(Clone)]
pub(crate) struct Room {
    free: Arc<Semaphore>,
    total: u32,
}

/// A part of a [`Room`], which is given back when it is dropped.
pub(crate) type Share = OwnedSemaphorePermit;

impl Room {
    pub(crate) fn new(bytes: usize) -> Self {
        let total = u32::try_from(bytes >> 10).unwrap_or(u32::MAX).max(1);
        Self { free: Arc::new(Semaphore::new(total as usize)), total }
    }

    /// Takes a share, or returns `None` if too little is free. An empty room takes any one request, however large.
    pub(crate) fn take(&self, bytes: usize) -> Option<Share> {
        Arc::clone(&self.free).try_acquire_many_owned(self.permits(bytes)).ok()
    }

    /// Grows or shrinks a share, and returns whether there was room.
    pub(crate) fn resize(&self, share: &mut Share, bytes: usize) -> bool {
        let (held, wanted) = (share.num_permits(), self.permits(bytes) as usize);
        drop(share.split(held.saturating_sub(wanted)));
        self.take(wanted.saturating_sub(held) << 10).map(|more| share.merge(more)).is_some()
    }

    /// Counts `bytes` against the room until their last clone is dropped. Gives them back if too little is free.
    pub(crate) fn hold(&self, mut bytes: Vec<u8>) -> Result<Bytes, Vec<u8>> {
        if bytes.len() < SMALL_BYTES {
            return Ok(bytes.into());
        }
        let Some(share) = self.take(bytes.len()) else { return Err(bytes) };
        bytes.shrink_to_fit();
        Ok(Bytes::from_owner(Held { bytes, _share: share }))
    }

    fn permits(&self, bytes: usize) -> u32 {
        u32::try_from(bytes >> 10).unwrap_or(u32::MAX).min(self.total)
    }
}

struct Held {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
