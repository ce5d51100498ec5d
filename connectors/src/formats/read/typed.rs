//! Formats the typed values of Parquet, Avro and Protobuf as text, so that the same field rules apply as for CSV.

use std::fmt::{Display, from_fn};
use std::io::Write;

use jiff::Timestamp;

/// Formats a float. A whole number is written as all its digits with no fraction, so that an id reads as in CSV. NaN
/// gives nothing, because data frames write it for a missing number.
pub(super) fn float(value: impl Into<f64> + Display + Copy) -> impl Display {
    from_fn(move |f| match value.into() {
        number if number.is_nan() => Ok(()),
        number if number.fract() == 0.0 => write!(f, "{:.0}", number + 0.0),
        _ => write!(f, "{value}"),
    })
}

/// Formats `unscaled` divided by 10^`scale`. A whole number is written without a fraction, as an id is in CSV.
pub(super) fn decimal(unscaled: i128, scale: i64) -> impl Display {
    from_fn(move |f| match scale {
        39.. => f.write_str("a decimal of over 38 places"),
        ..0 => write!(f, "{unscaled}e{}", scale.unsigned_abs()),
        _ => {
            let (sign, unit) = (if unscaled < 0 { "-" } else { "" }, 10u128.pow(scale as u32));
            match (unscaled.unsigned_abs() / unit, unscaled.unsigned_abs() % unit) {
                (whole, 0) => write!(f, "{sign}{whole}"),
                (whole, fraction) => write!(f, "{sign}{whole}.{fraction:0width$}", width = scale as usize),
            }
        }
    })
}

/// Formats a decimal whose unscaled value is in big-endian two's complement.
pub(super) fn decimal_bytes(mut bytes: &[u8], scale: i64) -> impl Display {
    // A decimal wider than 16 bytes is sign-extended. Drop the redundant bytes so that it fits an `i128`.
    while let [sign @ (0 | 0xff), next, ..] = bytes
        && (sign ^ next) < 0x80
    {
        bytes = &bytes[1..];
    }
    let unscaled = match bytes {
        [] => Some(0),
        [first, rest @ ..] => (rest.len() < 16).then(|| {
            rest.iter().fold(first.cast_signed().into(), |sum: i128, &byte| sum << 8 | i128::from(byte))
        }),
    };
    from_fn(move |f| match unscaled {
        Some(unscaled) => decimal(unscaled, scale).fmt(f),
        None => f.write_str("a decimal of over 38 digits"),
    })
}

/// Formats nanoseconds since 1970 as RFC 3339 or, unless `is_utc`, as a local time. A time that is out of range becomes
/// text that does not parse as a time, so that its row is rejected.
pub(super) fn time(nanos: i128, is_utc: bool) -> impl Display {
    from_fn(move |f| match instant(nanos) {
        Some(time) if is_utc => time.fmt(f),
        Some(time) => jiff::tz::Offset::UTC.to_datetime(time).fmt(f),
        None => f.write_str("out of range"),
    })
}

/// Formats days since 1970 as a date.
pub(super) fn date(days: i128) -> impl Display {
    from_fn(move |f| match instant(days * 86_400_000_000_000) {
        Some(time) => time.strftime("%F").fmt(f),
        None => f.write_str("out of range"),
    })
}

/// Formats nanoseconds since midnight as a time of day.
pub(super) fn time_of_day(nanos: i128) -> impl Display {
    from_fn(move |f| match instant(nanos).filter(|_| (0..86_400_000_000_000).contains(&nanos)) {
        Some(time) => time.strftime("%T%.f").fmt(f),
        None => f.write_str("out of range"),
    })
}

fn instant(nanos: i128) -> Option<Timestamp> {
    // Nearly every time fits in 64 bits, where a division is several times as fast.
    let ms = i64::try_from(nanos).map(|nanos| nanos / 1_000_000).or_else(|_| (nanos / 1_000_000).try_into());
    Timestamp::from_millisecond(ms.ok()?).ok()
}

/// A writer of one JSON value, through which nested typed values reach the JSON reader.
pub(super) struct Json<'a>(pub(super) &'a mut Vec<u8>);

impl Json<'_> {
    /// Writes `null`, a boolean or an integer.
    pub(super) fn literal(&mut self, value: impl Display) {
        write!(self.0, "{value}").expect("a Vec takes any bytes");
    }

    pub(super) fn integer(&mut self, value: impl itoa::Integer) {
        self.0.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
    }

    /// Writes a string that needs no escapes, such as a number or a time.
    pub(super) fn quoted(&mut self, value: impl Display) {
        self.literal(format_args!("\"{value}\""));
    }

    /// Writes a float. One that is too large to tell neighbouring integers apart gets an exponent, by which an id is
    /// known to be rounded.
    pub(super) fn float(&mut self, value: impl Into<f64> + Display + Copy, mantissa_bits: u32) {
        let number: f64 = value.into();
        let scientific = (number.abs() >= 2f64.powi(mantissa_bits as i32)).then(|| format!("{number:.16e}"));
        match scientific.as_ref().and_then(|text| text.split_once('e')) {
            Some((mantissa, exponent)) => self.quoted(format_args!("{mantissa}E+{exponent:0>2}")),
            None => self.quoted(float(value)),
        }
    }

    pub(super) fn text(&mut self, text: &str) {
        if text.bytes().fold(false, |any, byte| any | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
            return serde_json::to_writer(&mut *self.0, text).expect("a Vec takes any bytes");
        }
        self.0.push(b'"');
        self.0.extend_from_slice(text.as_bytes());
        self.0.push(b'"');
    }

    /// Writes bytes as text or, if they are not UTF-8, in hex.
    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        match std::str::from_utf8(bytes) {
            Ok(text) => self.text(text),
            Err(_) => self.quoted(from_fn(|f| bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")))),
        }
    }

    pub(super) fn list<T>(&mut self, items: impl IntoIterator<Item = T>, write: impl FnMut(&mut Self, T)) {
        self.between(*b"[]", items, write);
    }

    pub(super) fn object<T>(
        &mut self,
        members: impl IntoIterator<Item = (impl AsRef<str>, T)>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.between(*b"{}", members, |json, (key, value)| {
            json.text(key.as_ref());
            json.0.push(b':');
            write(json, value);
        });
    }

    fn between<T>(
        &mut self,
        [open, close]: [u8; 2],
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.0.push(open);
        for (index, item) in items.into_iter().enumerate() {
            self.0.extend((index > 0).then_some(b','));
            write(self, item);
        }
        self.0.push(close);
    }
}
