//! What a column of a result measures: a sum, or a ratio of the row's sums.

use std::str::FromStr;

use super::metrics::{Metric, Metrics};
use super::string_enum::{UnknownWord, string_enum};

string_enum! {
    /// A ratio of two of a row's sums.
    Ratio, "metric" {
        /// is the billable clicks for each impression.
        Ctr = "ctr",
        /// is the conversions for each billable click.
        Cvr = "cvr",
        /// is the cost of a billable click.
        Cpc = "cpc",
        /// is the cost of a thousand impressions.
        Ecpm = "ecpm",
    }
}

impl Ratio {
    /// Returns the dividend and the divisor.
    pub fn operands(self) -> [Metric; 2] {
        match self {
            Self::Ctr => [Metric::BillableClicks, Metric::Impressions],
            Self::Cvr => [Metric::Conversions, Metric::BillableClicks],
            Self::Cpc => [Metric::Cost, Metric::BillableClicks],
            Self::Ecpm => [Metric::Cost, Metric::Impressions],
        }
    }

    /// Returns whether the ratio is an amount of money.
    pub fn is_money(self) -> bool {
        self.operands()[0] == Metric::Cost
    }

    /// Returns the ratio in billionths, rounded half to even, or `None` if the divisor is zero.
    pub fn of(self, metrics: &Metrics) -> Option<i128> {
        let [dividend, divisor] = self.operands().map(|metric| metrics.get(metric));
        let scale = match self {
            Self::Ctr | Self::Cvr => 1_000_000_000,
            Self::Cpc => 1,
            Self::Ecpm => 1000,
        };
        let (dividend, divisor) = (dividend.checked_mul(scale * divisor.signum())?, divisor.abs());
        let (quotient, rest) = (dividend.checked_div_euclid(divisor)?, dividend.rem_euclid(divisor));
        Some(quotient + i128::from((rest * 2, quotient & 1) > (divisor, 0)))
    }
}

/// A metric that a user can ask for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// One of the row's sums, or its unique users.
    Sum(Metric),
    /// A ratio of two sums.
    Ratio(Ratio),
}

impl Measure {
    /// Returns the column's name.
    pub fn word(self) -> &'static str {
        match self {
            Self::Sum(metric) => metric.word(),
            Self::Ratio(ratio) => ratio.word(),
        }
    }

    /// Returns the sums that the measure is computed from.
    pub fn sums(self) -> impl Iterator<Item = Metric> {
        match self {
            Self::Sum(metric) => [metric; 2].into_iter().take(1),
            Self::Ratio(ratio) => ratio.operands().into_iter().take(2),
        }
    }

    /// Returns the value in a row, which for money and ratios is in billionths.
    #[inline]
    pub fn of(self, metrics: &Metrics) -> Option<i128> {
        match self {
            Self::Sum(metric) => Some(metrics.get(metric)),
            Self::Ratio(ratio) => ratio.of(metrics),
        }
    }
}

impl FromStr for Measure {
    type Err = UnknownWord;

    fn from_str(word: &str) -> Result<Self, UnknownWord> {
        word.parse().map(Self::Sum).or_else(|sums: UnknownWord| {
            let both = |ratios: UnknownWord| UnknownWord {
                choices: sums.choices + ", " + &ratios.choices,
                ..ratios
            };
            word.parse().map(Self::Ratio).map_err(both)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Money;

    #[test]
    fn a_ratio_is_rounded_half_to_even_and_missing_without_a_divisor() {
        let cpc = |nanos, clicks| {
            Ratio::Cpc.of(&Metrics { clicks, cost: Money::from_nanos(nanos), ..Metrics::default() })
        };
        let all = [cpc(1, 2), cpc(3, 2), cpc(2, 3), cpc(-3, 2), cpc(-1, -3), cpc(5, 0)];
        assert_eq!(all, [Some(0), Some(2), Some(1), Some(-2), Some(0), None]);
    }
}
