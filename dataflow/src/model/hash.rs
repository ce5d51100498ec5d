//! The hash of ids and ads, which decides where they are stored and which worker owns them.

/// The hash that places an id or an ad, in a store and among workers. It is part of the stored format.
#[inline]
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// The worker that owns an id or an ad. Workers get ranges of the hash's low half, so which process has a key
/// does not depend on how many workers each has.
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
