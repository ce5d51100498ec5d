//! The hash of ids and ads, which decides where they are stored and which worker owns them.

/// Returns the XXH3-64 hash that places an id or an ad in the store and among workers. It is part of the stored format,
/// so it must not change.
#[inline]
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// Returns the index of the worker, out of `peers`, that owns an id or an ad. Each worker owns a contiguous range of
/// the hash's low 32 bits, so the process that owns a key does not depend on the number of workers per process.
#[inline]
pub(crate) fn owner(key: &[u8], peers: usize) -> usize {
    ((u64::from(hash(key) as u32) * peers as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_pinned() {
        assert_eq!(super::hash(b""), 0x2d06_8005_38d3_94c2);
    }
}
