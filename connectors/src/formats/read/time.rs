//! Parses times and time zones. Ambiguous input is refused: the order of day and month is never guessed, and neither is
//! a local time that a clock change repeats.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime;
use jiff::tz::{Offset, TimeZone};

use super::numbers::{Mark, decimal, eight_digits};

/// The reason that a text could not be parsed as a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NoTime {
    /// The text is not a valid time in an accepted format.
    Spelling,
    /// A clock change in the time zone skips or repeats this local time.
    ClockChange,
}

/// Parses a time into Unix milliseconds. Accepts a Unix time in seconds, milliseconds, microseconds or nanoseconds, RFC
/// 3339, or `YYYY-MM-DD H:MM[:SS[.f]]`, which is read in `zone`.
pub fn parse_time(text: &str, zone: &TimeZone) -> Option<i64> {
    standard(text, zone).ok()
}

/// Parses the same formats as [`parse_time`], but returns the reason for a failure.
#[inline(always)]
pub(super) fn standard(text: &str, zone: &TimeZone) -> Result<i64, NoTime> {
    unix_ms(text.as_bytes()).map_or_else(|| any_standard(text, zone), Ok)
}

/// Parses the most common time, which is Unix milliseconds of 13 digits, as two overlapping words.
#[inline(always)]
fn unix_ms(text: &[u8]) -> Option<i64> {
    let text: &[u8; 13] = text.try_into().ok().filter(|text: &&[u8; 13]| text[0] != b'0')?;
    Some((eight_digits(text.first_chunk()?)? / 1000 * 100_000_000 + eight_digits(text.last_chunk()?)?) as i64)
}

fn any_standard(text: &str, zone: &TimeZone) -> Result<i64, NoTime> {
    if text.as_bytes().get(4) != Some(&b'-') {
        return unix(text.as_bytes())
            .or_else(|| logged(text.as_bytes()))
            .or_else(|| uncommon(text))
            .ok_or(NoTime::Spelling);
    }
    let (local, offset) = civil(text.as_bytes()).ok_or(NoTime::Spelling)?;
    resolve(local, offset, zone)
}

/// Parses a time with the `--ts-format` pattern. A standard time with an explicit offset is accepted
/// too, since it is unambiguous.
pub(super) fn formatted(text: &str, format: &str, zone: &TimeZone) -> Result<i64, NoTime> {
    let Ok(parsed) = strtime::parse(format, text) else {
        let (local, offset) =
            civil(text.as_bytes()).filter(|(_, offset)| offset.is_some()).ok_or(NoTime::Spelling)?;
        return resolve(local, offset, zone);
    };
    if let Some(timestamp) = parsed.timestamp() {
        return Ok(timestamp.as_millisecond());
    }
    let local = parsed.to_datetime().map_err(|_| NoTime::Spelling)?;
    match parsed.iana_time_zone() {
        Some(name) => resolve(local, parsed.offset(), &TimeZone::get(name).map_err(|_| NoTime::Spelling)?),
        None => resolve(local, parsed.offset(), zone),
    }
}

/// Validates a `--ts-format` pattern. Fails unless the pattern can parse a sample time that was formatted with it.
pub(super) fn check_format(format: &str) -> Result<(), String> {
    let sample = jiff::Timestamp::constant(1_780_000_000, 123_000_000).to_zoned_datetime(TimeZone::UTC);
    let written = strtime::format(format, &sample).map_err(|error| error.to_string())?;
    let parsed = strtime::parse(format, &written).map_err(|error| error.to_string())?;
    if format.contains("%I") && !(format.contains("%p") || format.contains("%P")) {
        return Err("%I is a 12-hour clock, which needs %p; a 24-hour clock is %H".into());
    }
    match parsed.timestamp() {
        Some(_) => Ok(()),
        None => parsed
            .to_datetime()
            .map(drop)
            .map_err(|_| "it must give a year, month and day, as %Y%m%d%H%M does".into()),
    }
}

#[inline]
fn resolve(local: DateTime, offset: Option<Offset>, zone: &TimeZone) -> Result<i64, NoTime> {
    let timestamp = match offset {
        Some(offset) => offset.to_timestamp(local).map_err(|_| NoTime::Spelling)?,
        None => zone.to_ambiguous_timestamp(local).unambiguous().map_err(|_| NoTime::ClockChange)?,
    };
    Ok(timestamp.as_millisecond())
}

/// Parses the time of an access log in its usual spelling, as in `28/May/2026:22:26:40 +0200`.
fn logged(text: &[u8]) -> Option<i64> {
    let [d1, d2, b'/', m1, m2, m3, b'/', y1, y2, y3, y4, b':', ref clock @ ..] =
        *<&[u8; 26]>::try_from(text).ok()?
    else {
        return None;
    };
    let months = b"JanFebMarAprMayJunJulAugSepOctNovDec".as_chunks().0;
    let month = months.iter().position(|name| *name == [m1, m2, m3])? as u8 + 1;
    let mut standard = [b' '; 25];
    standard[..10].copy_from_slice(&[
        y1,
        y2,
        y3,
        y4,
        b'-',
        b'0' + month / 10,
        b'0' + month % 10,
        b'-',
        d1,
        d2,
    ]);
    standard[11..].copy_from_slice(clock);
    let (local, offset) = civil(&standard)?;
    Some(offset?.to_timestamp(local).ok()?.as_millisecond())
}

/// Parses other spellings of the time of an access log, or a Unix time that a program has written as a float with an exponent.
#[cold]
fn uncommon(text: &str) -> Option<i64> {
    if let Some((mantissa, exponent)) =
        text.split_once(['e', 'E']).filter(|it| it.0.as_bytes().get(1) == Some(&b'.'))
    {
        // A spreadsheet rounds to a few digits and writes a plus sign. Java writes every digit, and no sign.
        let is_rounded = exponent.starts_with('+') && mantissa.len() < "1.7800000".len();
        let (nanos, _) = decimal(text, Mark::Point, 9).ok().filter(|_| !is_rounded)?;
        return unix(format!("{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000).as_bytes());
    }
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    Some(strtime::parse("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()?.to_timestamp().ok()?.as_millisecond())
}

/// Parses a Unix time into milliseconds, inferring its unit from its magnitude.
#[inline]
fn unix(mut text: &[u8]) -> Option<i64> {
    let whole = number(&mut text, 1, 19)?;
    let fraction = milliseconds(&mut text)?;
    let ms = match whole {
        0..100_000_000_000 => whole * 1000 + fraction,
        100_000_000_000..100_000_000_000_000 => whole,
        100_000_000_000_000..100_000_000_000_000_000 => whole / 1000,
        _ => whole / 1_000_000,
    };
    text.is_empty().then_some(ms as i64)
}

/// Parses `YYYY-MM-DD H:MM[:SS[.f]]`, where `T` may replace the space, and the offset after it, if any.
#[inline]
fn civil(mut text: &[u8]) -> Option<(DateTime, Option<Offset>)> {
    let text = &mut text;
    let year = number(text, 4, 4)?;
    let month = skip(text, b"-").then(|| number(text, 2, 2))??;
    let day = skip(text, b"-").then(|| number(text, 2, 2))??;
    let hour = skip(text, b"Tt ").then(|| number(text, 1, 2))??;
    let minute = skip(text, b":").then(|| number(text, 2, 2))??;
    let (second, ms) = if skip(text, b":") { (number(text, 2, 2)?, milliseconds(text)?) } else { (0, 0) };
    // A leap second belongs to the minute that it ends.
    let (second, ms) = if second == 60 { (59, 999) } else { (second, ms) };
    let date = Date::new(year as i16, month as i8, day as i8).ok()?;
    let time = Time::new(hour as i8, minute as i8, second as i8, ms as i32 * 1_000_000).ok()?;
    skip(text, b" ");
    let offset = match *text {
        b"" => None,
        b"Z" | b"z" | b"UTC" | b"GMT" => Some(Offset::UTC),
        [sign @ (b'+' | b'-'), rest @ ..] => {
            let text = &mut &*rest;
            let hours = number(text, 2, 2).filter(|&hours| hours < 24)?;
            let minutes = if skip(text, b":") || !text.is_empty() { number(text, 2, 2)? } else { 0 };
            let seconds = (text.is_empty() && minutes < 60).then_some((hours * 60 + minutes) as i32 * 60)?;
            Some(Offset::from_seconds(if *sign == b'-' { -seconds } else { seconds }).ok()?)
        }
        _ => return None,
    };
    Some((date.to_datetime(time), offset))
}

/// Consumes the next byte if it is one of `bytes`, and returns whether it did.
#[inline]
fn skip(text: &mut &[u8], bytes: &[u8]) -> bool {
    text.first().is_some_and(|first| bytes.iter().any(|byte| byte == first))
        && text.split_off_first().is_some()
}

/// Consumes `least` to `most` digits and returns their value. `most` must not exceed 19, so that the
/// value fits a `u64`.
#[inline]
fn number(text: &mut &[u8], least: usize, most: usize) -> Option<u64> {
    let first = text.first_chunk().filter(|_| most >= 8).and_then(eight_digits);
    let (mut value, mut digits) = first.map_or((0, 0), |value| (value, 8));
    while digits < most
        && let Some(digit) = text.get(digits).filter(|byte| byte.is_ascii_digit())
    {
        value = value.wrapping_mul(10).wrapping_add(u64::from(digit & 15));
        digits += 1;
    }
    *text = &text[digits..];
    (digits >= least).then_some(value)
}

/// Consumes a fraction of a second, if there is one, and returns it truncated to milliseconds.
#[inline]
fn milliseconds(text: &mut &[u8]) -> Option<u64> {
    if !skip(text, b".,") {
        return Some(0);
    }
    let before = text.len();
    let ms = number(text, 1, 3)? * [100, 10, 1][before - text.len() - 1];
    while skip(text, b"0123456789") {}
    Some(ms)
}

/// Reads an IANA time zone, or an offset such as `+08:00`. `UTC+8` and `GMT+8` are eight hours ahead of UTC.
pub fn parse_zone(name: &str) -> Result<TimeZone, String> {
    let name = name.trim().replace('\u{2212}', "-");
    let upper = name.to_ascii_uppercase();
    let offset = upper.strip_prefix("UTC").or(upper.strip_prefix("GMT")).unwrap_or(&upper).replace(' ', "");
    let spelled = match offset.split_at_checked(1) {
        Some((sign @ ("+" | "-"), rest)) if matches!(rest.split(':').next().map(str::len), Some(1 | 3)) => {
            format!("{sign}0{rest}")
        }
        Some(("+" | "-", _)) => offset,
        _ => name.clone(),
    };
    // POSIX reads `CST+8` as eight hours behind UTC, but people mean ahead. So a POSIX string is accepted only if it
    // has daylight-saving rules, after a comma, which show that POSIX is meant.
    let is_clear = |zone: &TimeZone| {
        zone.iana_name().is_some() || spelled.starts_with(['+', '-']) || spelled.contains(',')
    };
    let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(&spelled).ok();
    zone.filter(|zone| !zone.is_unknown() && is_clear(zone)).ok_or_else(|| {
        format!("unknown time zone {name:?}; use an IANA name such as Europe/Berlin, or an offset such as +01:00 or UTC+1")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_779_999_960_123; // 2026-05-28T20:26:00.123Z

    #[test]
    fn every_standard_spelling() {
        let shanghai = TimeZone::get("Asia/Shanghai").unwrap();
        for text in [
            "1779999960.1239",
            "1779999960123",
            "1779999960123.0",
            "1779999960123999",
            "1779999960123999999",
            "2026-05-28T20:26:00.123999Z",
            "2026-05-28 20:26:00.123 UTC",
            "2026-05-28t22:26:00.123+02:00",
            "2026-05-28 14:56:00,123-0530",
            "2026-05-28 21:26:00.123+01",
            "2026-05-29 4:26:00.123",
            "1.779999960123E9",
            "1.779999960123e+12",
            "28/May/2026:22:26:00.123 +0200",
        ] {
            assert_eq!(standard(text, &shanghai), Ok(MS), "{text}");
        }
        assert_eq!(standard("2026-05-28 20:26", &TimeZone::UTC), Ok(MS - 123));
        assert_eq!(standard("2026-05-28T20:25:60Z", &TimeZone::UTC), Ok(MS - 124));
    }

    #[test]
    fn nothing_is_guessed() {
        let berlin = TimeZone::get("Europe/Berlin").unwrap();
        for text in [
            "01/02/2026 10:00",
            "2026-05-28",
            "2026-02-30 10:00",
            "1.78E+12",
            "-5",
            "2026-05-28 8:26 PM",
            "1.",
        ] {
            assert_eq!(standard(text, &berlin), Err(NoTime::Spelling), "{text}");
        }
        assert_eq!(standard("2026-03-29 02:30", &berlin), Err(NoTime::ClockChange));
        assert_eq!(standard("2026-10-25 02:30", &berlin), Err(NoTime::ClockChange));
    }

    #[test]
    fn formats() {
        let read = |text, format| formatted(text, format, &TimeZone::UTC);
        assert_eq!(read("20260528202600123", "%Y%m%d%H%M%S%3f"), Ok(MS));
        assert_eq!(read("26052820", "%y%m%d%H"), Ok(MS - 123 - 26 * 60_000));
        assert_eq!(read("28/May/2026:22:26:00 +0200", "%d/%b/%Y:%H:%M:%S %z"), Ok(MS - 123));
        assert_eq!(read("5/28/2026 8:26 PM", "%m/%d/%Y %I:%M %p"), Ok(MS - 123));
        assert_eq!(read("2026-05-28T20:26:00.123Z", "%d.%m.%Y"), Ok(MS));
        assert_eq!(read("2026-05-28 20:26", "%Y-%d-%m %H:%M"), Err(NoTime::Spelling));
        assert!(
            ["%H:%M", "yyyy-MM-dd", "%Y%m%d%", "%F %I:%M"].iter().all(|format| check_format(format).is_err())
        );
        assert!(["%s", "%Y%m%d%H%M%S%3f", "%F %T%.f%z"].iter().all(|format| check_format(format).is_ok()));
    }
}
