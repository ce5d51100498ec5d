//! Recognizes and normalizes values that cannot be taken literally: placeholders, ids that went through a float,
//! addresses with a port or in a list, and variant spellings of a country or a device.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use clicktally_dataflow::Dimension;

/// Returns whether an id, a user or an address is a placeholder for a missing value, such as `undefined` or an
/// unexpanded macro. Many different events carry the same placeholder, so treating it as real would merge them.
#[inline(always)]
pub(super) fn is_placeholder(value: &str) -> bool {
    /// Whether a placeholder starts with each byte. Digits are left out, since ids start with them at random.
    const STARTS: [bool; 256] = {
        let (mut starts, bytes, mut at) = ([false; 256], b"([{%_-#<nNuU", 0);
        while at < bytes.len() {
            (starts[bytes[at] as usize], at) = (true, at + 1);
        }
        starts
    };
    let may_be = match *value.as_bytes() {
        [first, ref rest @ ..] if STARTS[usize::from(first)] => {
            !first.is_ascii_alphabetic() || matches!(rest, [b'/' | b'A'..=b'Z' | b'a'..=b'z', ..])
        }
        _ => value.as_bytes().first_chunk() == Some(b"0000"),
    };
    may_be && is_listed_placeholder(value)
}

fn is_listed_placeholder(value: &str) -> bool {
    const WORDS: [&str; 19] = [
        "#N/A",
        "#REF!",
        "#VALUE!",
        "#NAME?",
        "<NA>",
        "<nil>",
        "(null)",
        "undefined",
        "none",
        "nil",
        "null",
        "n/a",
        "nan",
        "unknown",
        "(not set)",
        "[object Object]",
        "-",
        "00000000-0000-0000-0000-000000000000",
        "00000000000000000000000000000000",
    ];
    /// The delimiters of the macros that ad servers fill in. The last three are `{}` and `${}`, percent-encoded.
    const MACROS: [(&str, &str); 8] = [
        ("{", "}"),
        ("{{", "}}"),
        ("[", "]"),
        ("%%", "%%"),
        ("__", "__"),
        ("%7B", "%7D"),
        ("%7b", "%7d"),
        ("%24%7B", "%7D"),
    ];
    let is_name = |name: &str| {
        name.bytes().any(|byte| byte.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphabetic() || matches!(byte, b'_' | b'.' | b'-'))
    };
    WORDS.iter().any(|word| word.eq_ignore_ascii_case(value))
        || MACROS.iter().any(|(open, close)| {
            value
                .strip_prefix(open)
                .and_then(|rest| rest.strip_suffix(close))
                .is_some_and(|name| is_name(name.trim()))
        })
}

/// Returns true for every value that [`without_zero_fraction`] or [`looks_rounded`] accepts, and for some others. It is
/// a cheap test to run before them.
#[inline(always)]
pub(super) fn may_be_float(value: &str) -> bool {
    // There is no branch on the last bytes, which are random.
    let &[.., x, y, z] = value.as_bytes() else { return false };
    ((z == b'0') & ((y | 2 == b'.') | (y == b'0'))) | (x == b'+')
}

/// Returns `1001` for `1001.0`. `1.000` is left alone, since it is a thousand in much of the world.
pub(super) fn without_zero_fraction(value: &str) -> Option<&str> {
    let significant = value.trim_end_matches('0');
    let whole = significant.strip_suffix(['.', ','])?;
    let zeros = value.len() - significant.len();
    (zeros > 0 && zeros != 3 && is_digits(whole.strip_prefix('-').unwrap_or(whole))).then_some(whole)
}

/// Returns whether a value is in scientific notation like `1.23457E+18`, as a long id is after a spreadsheet rounds it.
pub(super) fn looks_rounded(value: &str) -> bool {
    let Some((mantissa, exponent)) = value.split_once('+') else { return false };
    let mantissa = mantissa.strip_suffix(['e', 'E']).map(|it| it.strip_prefix('-').unwrap_or(it));
    exponent.len() == 2
        && is_digits(exponent)
        && mantissa.is_some_and(|mantissa| mantissa.splitn(2, ['.', ',']).all(is_digits))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Extracts the client's IP address from text that adds a port or brackets, or from the head of a forwarded-for list.
/// If the list starts with a placeholder, returns the placeholder. Returns any other text unchanged.
pub(super) fn bare_address(text: &str) -> &str {
    let first = text.split(',').next().unwrap_or(text).trim_end();
    let host = match first.parse::<SocketAddr>() {
        Ok(_) => first.rsplit_once(':').map_or(first, |(host, _)| host),
        Err(_) => first,
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if host.replace(".*", ".0").parse::<IpAddr>().is_ok() {
        host
    } else if is_placeholder(first) {
        first
    } else {
        text
    }
}

/// Returns a dimension's value in the form under which it is counted. A country is put in upper case, with `UK` and
/// three-letter codes mapped to two-letter ISO codes. A device is put in lower case.
#[inline(always)]
pub(crate) fn normalize_dimension(dimension: Dimension, value: &str) -> Cow<'_, str> {
    let is_all = |is_kept: fn(&u8) -> bool| value.bytes().all(|byte| is_kept(&byte));
    match dimension {
        Dimension::Country
            if value
                .as_bytes()
                .try_into()
                .is_ok_and(|it| u16::from_ne_bytes(it) | 0x2020 == u16::from_ne_bytes(*b"uk")) =>
        {
            "GB".into()
        }
        Dimension::Country if value.len() == 3 || !is_all(u8::is_ascii_uppercase) => {
            let upper = value.to_uppercase();
            isocountry::CountryCode::for_alpha3(&upper)
                .map_or(Cow::Owned(upper), |country| country.alpha2().into())
        }
        Dimension::Device if !is_all(u8::is_ascii_lowercase) => value.to_lowercase().into(),
        _ => value.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_and_real_ids() {
        let placeholders = "undefined|UNDEFINED|None|nil|Null|N/A|NaN|Unknown|(not set)|[object Object]|-|{gclid}|\
            {{ad.click_id}}|{{ click_id }}|[CLICK_ID]|%%CLICK_ID%%|__CALLBACK__|%7Bgclid%7D|#N/A|<NA>|{click-id}|\
            00000000-0000-0000-0000-000000000000";
        placeholders.split('|').for_each(|value| assert!(is_placeholder(value), "{value}"));
        let ids = "0|-1|u1|nancy|none1|{0f8fad5b-d9cb-469f-a165-70867728950e}|[::1]|{}|____|_a_|\
            00000000-0000-0000-0000-000000000001";
        ids.split('|').for_each(|value| assert!(!is_placeholder(value), "{value}"));
    }

    #[test]
    fn ids_that_went_through_a_float() {
        for value in ["1001.0", "1001,00", "1001.000000"] {
            assert_eq!((without_zero_fraction(value), may_be_float(value)), (Some("1001"), true));
        }
        assert_eq!(
            ["1000", "1.000", "v1.0", "1.50", ".0", "1.2.0", "1."].map(without_zero_fraction),
            [None; 7]
        );
        assert!(["1.23457E+18", "1,2e+17", "1E+18"].iter().all(|it| looks_rounded(it) && may_be_float(it)));
        assert!(!["aE+18", "1.2E+1", "1+18"].into_iter().any(looks_rounded));
    }

    #[test]
    fn addresses_lose_what_is_around_them() {
        for (text, address) in [
            ("203.0.113.7:50001", "203.0.113.7"),
            ("[2001:db8::1]:443", "2001:db8::1"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("2001:db8::1:443", "2001:db8::1:443"),
            ("203.0.113.7:80 , 10.0.0.1", "203.0.113.7"),
            ("203.0.113.*,10.0.0.1", "203.0.113.*"),
            ("unknown, 10.0.0.1", "unknown"),
            ("hash:12,34", "hash:12,34"),
        ] {
            assert_eq!(bare_address(text), address);
        }
    }
}
