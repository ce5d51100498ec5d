//! Exact amounts of money. Their arithmetic panics on overflow in every build, since a sum that wraps is a wrong bill.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An amount in billionths of the currency's unit: a price of six places, divided by 1,000, is whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
// An i128's own alignment would pad every arranged count by a third.
#[repr(Rust, packed(8))]
pub struct Money(i128);

impl Money {
    /// The highest price, 10^12, in millionths. No number of events that fits on a disk overflows its sum.
    pub const MAX_PRICE_MICROS: u64 = 1_000_000_000_000_000_000;

    /// So many billionths.
    pub fn from_nanos(nanos: i128) -> Self {
        Self(nanos)
    }

    /// The amount in billionths.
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

/// A decimal without trailing zeros.
impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.nanos() < 0 { "-" } else { "" };
        let nanos = self.nanos().unsigned_abs();
        let text = format!("{sign}{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
        f.write_str(text.trim_end_matches('0').trim_end_matches('.'))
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
