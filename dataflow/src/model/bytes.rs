//! Low-level helpers for the NUL-terminated text in records and labels, and for prefetching.

/// Returns the index of the first NUL in `bytes`, testing all 16 at once as one word.
#[inline]
pub(crate) fn first_nul(bytes: [u8; 16]) -> Option<usize> {
    const ONES: u128 = u128::from_ne_bytes([1; 16]);
    let word = u128::from_le_bytes(bytes);
    let nuls = word.wrapping_sub(ONES) & !word & ONES << 7;
    (nuls != 0).then(|| nuls.trailing_zeros() as usize / 8)
}

/// Converts packed bytes back to the `str` that they were made from. Panics if they are not UTF-8.
#[inline]
pub(crate) fn utf8(bytes: &[u8]) -> &str {
    if bytes.is_empty() { "" } else { std::str::from_utf8(bytes).expect("packed text was a str") }
}

/// How many random memory accesses are prefetched before any is processed, so that their cache misses overlap.
pub(crate) const LOOKAHEAD: usize = 64;

/// Asks the CPU to bring a value into its cache, without waiting for it.
#[inline(always)]
pub(crate) fn prefetch<T: Copy>(value: &T) {
    // SAFETY: a prefetch has no effect that the program can observe, and every x86-64 CPU has the instruction.
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code, reason = "the standard library has no safe prefetch")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(std::ptr::from_ref(value).cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(*value);
}
