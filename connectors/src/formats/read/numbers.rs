//! Parses decimal numbers without floating point. A number is read exactly, rounded with a flag that
//! tells the caller so, or refused.

use clicktally_dataflow::Money;

/// The decimal mark that a file appears to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mark {
    /// The mark is a point, so a comma could be a thousands separator.
    #[default]
    Point,
    /// The file has semicolons and decimal commas, so a point could be a thousands separator.
    Comma,
}

/// Parses an amount of money from 0 to 10^18, with at most 9 decimal places. The error says what is
/// wrong with the text.
pub fn parse_money(text: &str) -> Result<Money, &'static str> {
    let (nanos, false) = decimal(text, Mark::Point, 9)? else {
        return Err("has too many decimal places; round it to 9");
    };
    let nanos = Some(nanos).filter(|nanos| (0..=10i128.pow(27)).contains(nanos));
    nanos.map(Money::from_nanos).ok_or("is not from 0 to 10^18")
}

/// Returns the number in units of 10^-`places`, rounded half to even, and whether that changed it.
pub(super) fn decimal(text: &str, mark: Mark, places: u32) -> Result<(i128, bool), &'static str> {
    const NOT_A_NUMBER: &str = "is not a plain number; write it as 1234.56, without separators of thousands, and with no other sign of currency than €, £ or $";
    if let Some(value) = short_decimal(text.as_bytes(), places).filter(|_| mark == Mark::Point) {
        return Ok((value.into(), false));
    }
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = match unsigned.bytes().position(|byte| matches!(byte, b'e' | b'E')) {
        Some(at) => {
            (&unsigned[..at], i64::from(unsigned[at + 1..].parse::<i16>().map_err(|_| NOT_A_NUMBER)?))
        }
        None => (unsigned, 0),
    };
    let point = mantissa.bytes().position(|byte| matches!(byte, b'.' | b','));
    let (whole, fraction) = point.map_or((mantissa, ""), |at| (&mantissa[..at], &mantissa[at + 1..]));
    if whole.len() + fraction.len() == 0
        || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
    {
        return Err(NOT_A_NUMBER);
    }
    let is_foreign = point.is_some_and(|at| (mantissa.as_bytes()[at] == b',') != (mark == Mark::Comma));
    if is_foreign && fraction.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0') {
        return Err(
            "could have a decimal mark or a thousands separator; drop the separator, or add a fourth place",
        );
    }
    let fraction = fraction.trim_end_matches('0');
    let shift = i64::from(places) + exponent - fraction.len() as i64;
    let mut digits = whole.bytes().chain(fraction.bytes()).map(|digit| digit - b'0');
    let kept = (whole.len() + fraction.len()) as i64 + shift.min(0);
    let mut kept_digits = digits.by_ref().take(kept.max(0) as usize);
    let value = kept_digits.try_fold(0i128, |value, digit| value.checked_mul(10)?.checked_add(digit.into()));
    // If `kept` is negative, the first dropped digit is an implied leading zero.
    let next = if kept < 0 { 0 } else { digits.next().unwrap_or(0) };
    let has_more = digits.any(|digit| digit != 0);
    let value = value.and_then(|value| match value {
        _ if next > 5 || (next == 5 && (has_more || value % 2 == 1)) => value.checked_add(1),
        0 => Some(0),
        _ => value.checked_mul(10i128.checked_pow(shift.max(0) as u32)?),
    });
    let value = value.ok_or("is too large")?;
    Ok((if text.starts_with('-') { -value } else { value }, next != 0 || has_more))
}

/// Reads a usual price: a few digits, with or without a point among them, that need no rounding.
#[inline]
fn short_decimal(text: &[u8], places: u32) -> Option<u64> {
    let (mut value, mut fraction) = (0, None::<u32>);
    text.first().filter(|first| first.is_ascii_digit() && text.len() <= 9)?;
    for &byte in text {
        match byte {
            b'0'..=b'9' => {
                (value, fraction) = (value * 10 + u64::from(byte - b'0'), fraction.map(|it| it + 1))
            }
            b'.' if fraction.is_none() => fraction = Some(0),
            _ => return None,
        }
    }
    value.checked_mul(10u64.checked_pow(places.checked_sub(fraction.unwrap_or(0))?)?)
}

/// Returns the value of eight decimal digits, or `None` if any byte is no digit. The bytes are handled as one word.
#[inline(always)]
pub(super) fn eight_digits(bytes: &[u8; 8]) -> Option<u64> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let digits = u64::from_le_bytes(*bytes) ^ (ONES * 0x30);
    // Each step joins neighbours: digits into pairs, pairs into fours, and fours into the whole.
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    ((digits | digits.wrapping_add(ONES * 6)) & (ONES * 0xf0) == 0)
        .then_some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
}

/// Parses a whole number, allowing one or two zeros after a decimal mark. `1.000` is refused, since it
/// is a thousand in much of the world.
pub(super) fn whole(text: &str) -> Option<i64> {
    let digits = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| text.strip_suffix(zeros));
    digits.unwrap_or(text).replace('\u{2212}', "-").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_digits_are_read_at_once() {
        assert_eq!(
            [b"00000000", b"17800321", b"99999999"].map(eight_digits),
            [Some(0), Some(17_800_321), Some(99_999_999)]
        );
        for (at, byte) in (0..8).flat_map(|at| (0..=255).map(move |byte: u8| (at, byte))) {
            let mut text = *b"90909090";
            text[at] = byte;
            assert_eq!(eight_digits(&text).is_some(), byte.is_ascii_digit());
        }
    }

    #[test]
    fn decimals_are_exact() {
        for (text, micros) in [
            ("1.25", 1_250_000),
            ("1,25", 1_250_000),
            ("0,125", 125_000),
            ("1.234", 1_234_000),
            (".5", 500_000),
            ("1e-05", 10),
            ("1.5E+3", 1_500_000_000),
            ("2.5000000000", 2_500_000),
            ("-3", -3_000_000),
            ("999999999999.999999", 999_999_999_999_999_999),
        ] {
            assert_eq!(decimal(text, Mark::Point, 6), Ok((micros, false)), "{text}");
        }
        assert_eq!(decimal("1,234", Mark::Comma, 6), Ok((1_234_000, false)));
    }

    #[test]
    fn further_places_are_rounded_half_to_even() {
        for (text, micros) in [
            ("0.30000000000000004", 300_000),
            ("0.0000005", 0),
            ("0.0000015", 2),
            ("0.0000025", 2),
            ("0.00000250000000000000000000000000000000000000001", 3),
            ("0.9999999", 1_000_000),
            ("6e-7", 1),
            ("6e-8", 0),
            ("1e-400", 0),
            ("-0.0000016", -2),
        ] {
            assert_eq!(decimal(text, Mark::Point, 6), Ok((micros, true)), "{text}");
        }
        assert!(parse_money("0.0000000001").is_err());
    }

    #[test]
    fn doubtful_decimals_are_refused() {
        for text in ["1,234", "1,234.56", "1.234,56", "$1", "1 €", "1e400", "NaN", ".", "-", "e5"] {
            assert!(decimal(text, Mark::Point, 6).is_err(), "{text}");
        }
        assert!(decimal("1.234", Mark::Comma, 6).is_err());
        assert_eq!(["+1", "-1.0", "1.000", "1.5"].map(whole), [Some(1), Some(-1), None, None]);
    }
}
