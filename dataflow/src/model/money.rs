//! Exact amounts of money. Their arithmetic panics on overflow in every build, since a sum that wraps is a wrong bill.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An amount in billionths of the currency's unit. At that scale a CPM price with six decimal places divides by 1,000
/// exactly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
// The natural 16-byte alignment of an i128 would pad every count in the arrangement by a third.
#[repr(Rust, packed(8))]
pub struct Money(i128);

impl Money {
    /// The highest price allowed, 10^12 units, in millionths. At this price, no number of events that fits on a disk
    /// can overflow a sum.
    pub const MAX_PRICE_MICROS: u64 = 1_000_000_000_000_000_000;

    /// Returns the amount of `nanos` billionths.
    pub fn from_nanos(nanos: i128) -> Self {
        Self(nanos)
    }

    /// Returns the amount in billionths.
    pub fn nanos(self) -> i128 {
        self.0
    }
}

impl std::ops::AddAssign for Money {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = Self(self.0.strict_add(other.0));
    }
}

impl std::ops::Mul<i64> for Money {
    type Output = Self;

    #[inline]
    fn mul(self, times: i64) -> Self {
        Self(self.0.strict_mul(times.into()))
    }
}

/// Formats the amount as a decimal without trailing zeros.
impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.nanos() < 0 { "-" } else { "" };
        let nanos = self.nanos().unsigned_abs();
        // A 64-bit division is many times faster.
        let (whole, mut fraction) = match u64::try_from(nanos) {
            Ok(nanos) => ((nanos / 1_000_000_000).into(), nanos % 1_000_000_000),
            Err(_) => (nanos / 1_000_000_000, (nanos % 1_000_000_000) as u64),
        };
        let mut places = 9;
        while places > 0 && fraction.is_multiple_of(10) {
            (fraction, places) = (fraction / 10, places - 1);
        }
        if places == 0 { write!(f, "{sign}{whole}") } else { write!(f, "{sign}{whole}.{fraction:0places$}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_print_without_trailing_zeros() {
        let printed = [0, 1, -500_000_000, 100_000_000_000].map(|nanos| Money(nanos).to_string());
        assert_eq!(printed, ["0", "0.000000001", "-0.5", "100"]);
    }
}
