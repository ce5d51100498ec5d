//! Parses the parameters of a query, which are the same on the command line and in a URL.

use std::num::NonZeroU32;
use std::time::Duration;

use clicktally_dataflow::{
    ALL_TIME, Buckets, By, Dimension, Filter, Measure, Metric, Minute, QueryRequest, Window, minute_of,
};
use jiff::tz::TimeZone;

use super::read::{
    Declarations, UNKNOWN_CURRENCY, normalize_dimension, parse_currency, parse_time, parse_zone,
};

/// The error for a query parameter that is invalid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{word}: {cause}")]
pub struct BadQuery {
    /// The name of the flag or URL parameter.
    pub word: &'static str,
    /// The reason that its value is invalid.
    pub cause: String,
}

/// The unparsed parameters of a query, as the user wrote them. A parameter that is `None` takes its default.
#[derive(Debug, Clone, Default)]
pub struct QueryParams {
    /// The start of the range; by default, the start of time.
    pub from: Option<String>,
    /// The end of the range; by default, the end of time.
    pub to: Option<String>,
    /// The length of a range that ends with the current minute, such as `1h`. It cannot be combined
    /// with `from` or `to`.
    pub last: Option<String>,
    /// The length of a time bucket, or `1w` or `1mo`. The default, `all`, makes one bucket of the whole range.
    pub step: Option<String>,
    /// The dimensions to group by, separated by commas; by default `none`.
    pub by: Option<String>,
    /// The time zone of buckets, dates and local times; by default UTC.
    pub tz: Option<String>,
    /// The metrics to return, separated by commas; by default `clicks`.
    pub metrics: Option<String>,
    /// Whether empty buckets are filled with zeros (`zero`) or left out (`none`, the default).
    pub fill: Option<String>,
    /// The dimension values to filter on. A row must match one of the values of each dimension that is listed.
    pub filters: Vec<(Dimension, String)>,
    /// Further filters by the name of their dimension, which may be the currency or a declared one.
    pub named_filters: Vec<(String, String)>,
    /// The dimension for each of whose values there is a top list.
    pub per: Option<String>,
    /// The dimensions that may be named beyond the built-in ones.
    pub declarations: Declarations,
}

impl QueryParams {
    /// Parses and validates the parameters. The range is rounded outwards to whole minutes.
    pub fn parse(&self) -> Result<QueryRequest, BadQuery> {
        let zone = read("tz", &self.tz, parse_zone)?.unwrap_or(TimeZone::UTC);
        let buckets = read("step", &self.step, |step| match step {
            "all" => Ok(Buckets::All),
            "1w" => Ok(Buckets::Weeks(zone.clone())),
            "1mo" => Ok(Buckets::Months(zone.clone())),
            _ => minutes(step)
                .map(|it| Buckets::Every(it, zone.clone()))
                .map_err(|cause| cause + ", nor 1w or 1mo"),
        })?;
        let column = |word: &str| self.declarations.column(word);
        let by = read("by", &self.by, |by| if by == "none" { Ok(Vec::new()) } else { list(by, column) })?;
        let (mut by, per) = (by.unwrap_or_default(), read("per", &self.per, column)?);
        if let Some(per) = per {
            by.retain(|it| *it != per);
            if by.is_empty() {
                return Err(BadQuery {
                    word: "per",
                    cause: "give another dimension than the one that is ranked".into(),
                });
            }
            by.insert(0, per);
        }
        let measure = |word: &str| word.parse::<Measure>().map_err(|error| error.to_string());
        let shown = read("metrics", &self.metrics, |text| list(text, measure))?
            .unwrap_or(vec![Measure::Sum(Metric::Clicks)]);
        let mut metrics = Vec::new();
        for metric in shown.iter().flat_map(|measure| measure.sums()) {
            metrics.extend((!metrics.contains(&metric)).then_some(metric));
        }
        let fill_zero = read("fill", &self.fill, |fill| match fill {
            "zero" | "none" => Ok(fill == "zero"),
            _ => Err(format!("{fill:?} is neither zero nor none")),
        })?;
        if metrics.contains(&Metric::UniqueUsers) && by.contains(&By::Reason) {
            return Err(BadQuery {
                word: "metrics",
                cause: "unique_users cannot be split by reason; ask for them apart".into(),
            });
        }
        let (window, filter, fill_zero) = (self.window(&zone)?, self.filter()?, fill_zero.unwrap_or(false));
        let (buckets, is_per_value, currency) =
            (buckets.unwrap_or_default(), per.is_some(), self.declarations.currency);
        Ok(QueryRequest { window, filter, by, buckets, shown, metrics, is_per_value, currency, fill_zero })
    }

    fn filter(&self) -> Result<Filter, BadQuery> {
        let bad = |cause| BadQuery { word: "filter", cause };
        let mut all: Vec<_> = self.filters.iter().map(|(of, value)| (By::Dimension(*of), value)).collect();
        for (name, value) in &self.named_filters {
            match self.declarations.column(name.trim()).map_err(bad)? {
                By::Reason => {
                    return Err(bad("rows can be grouped by reason, and not filtered by it".into()));
                }
                column => all.push((column, value)),
            }
        }
        let mut filter = Filter::default();
        for extra in self
            .declarations
            .extras()
            .into_iter()
            .filter(|it| all.iter().any(|(of, _)| *of == By::Extra(*it)))
        {
            let values = all.iter().filter(|(of, _)| *of == By::Extra(extra)).map(|(_, value)| value.trim());
            let spell = |value: &str| match extra == self.declarations.currency {
                true if value.is_empty() || value.eq_ignore_ascii_case(extra.default_value()) => {
                    Ok(extra.default_value().into())
                }
                true => parse_currency(value)
                    .map(String::from)
                    .ok_or_else(|| bad(format!("{value:?} {UNKNOWN_CURRENCY}"))),
                false => Ok(value.to_owned()),
            };
            filter.require_extra(extra, values.map(spell).collect::<Result<Vec<_>, _>>()?);
        }
        for &dimension in Dimension::ALL {
            let values = all.iter().filter(|(of, _)| *of == By::Dimension(dimension));
            let mut values: Vec<String> =
                values.map(|(_, value)| normalize_dimension(dimension, value.trim()).into()).collect();
            // Counts stored by the first release may have `UK`, which it did not normalize to `GB`, so match both.
            if dimension == Dimension::Country && values.iter().any(|value| value == "GB") {
                values.push("UK".into());
            }
            if !values.is_empty() {
                filter.require(dimension, values);
            }
        }
        Ok(filter)
    }

    fn window(&self, zone: &TimeZone) -> Result<Window, BadQuery> {
        let from = read("from", &self.from, |time| instant(time, zone))?;
        let to = read("to", &self.to, |time| instant(time, zone))?;
        match (read("last", &self.last, minutes)?, from, to) {
            (Some(last), None, None) => Ok(Window::Last(last.get())),
            (Some(_), _, _) => {
                Err(BadQuery { word: "last", cause: "give either last, or from and to".into() })
            }
            (None, Some(from), Some(to)) if from > to => {
                Err(BadQuery { word: "from", cause: "it is after to; swap them".into() })
            }
            (None, from, to) => {
                let end = to.map_or(ALL_TIME.end, |to| minute_of(to.saturating_add(59_999)));
                Ok(Window::Fixed(from.map_or(ALL_TIME.start, minute_of)..end))
            }
        }
    }
}

/// Trims and parses an optional parameter, and names the parameter in any error.
fn read<T>(
    word: &'static str,
    text: &Option<String>,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, BadQuery> {
    text.as_deref().map(str::trim).map(parse).transpose().map_err(|cause| BadQuery { word, cause })
}

/// Parses a comma-separated list. Fails if an item is repeated.
fn list<T: PartialEq>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let mut items = Vec::new();
    for word in text.split(',').map(str::trim) {
        let item = parse(word)?;
        if items.contains(&item) {
            return Err(format!("{word} is listed twice"));
        }
        items.push(item);
    }
    Ok(items)
}

/// Parses one end of a range, a date or a time, into Unix milliseconds. Clamps the result to [`ALL_TIME`].
pub(crate) fn instant(text: &str, zone: &TimeZone) -> Result<i64, String> {
    // Databases write 9999-12-31 for "no end", a day past the last that jiff supports, so move it back a year.
    let near = text.replace("9999-12-3", "9998-12-3");
    let ms = match jiff::civil::Date::strptime("%Y-%m-%d", &near) {
        Ok(date) if text.len() == 10 => {
            let start = date.to_zoned_datetime(zone.clone()).map_err(|error| error.to_string())?;
            Some(start.timestamp().as_millisecond())
        }
        // Refuse a date such as 20260528, which would silently be read as a Unix time in 1970.
        _ if text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit()) => None,
        _ => parse_time(&near, zone),
    };
    ms.map(|ms| ms.clamp(0, i64::from(ALL_TIME.end) * 60_000)).ok_or_else(|| {
        format!("{text:?} is not one time; write it as 2026-05-28, 2026-05-28T20:26:00Z or Unix seconds")
    })
}

/// Parses a duration that must be a positive, whole number of minutes.
fn minutes(text: &str) -> Result<NonZeroU32, String> {
    let seconds = parse_duration(text).map_or(0, |duration| duration.as_secs());
    let minutes = Minute::try_from(seconds / 60)
        .ok()
        .filter(|&minutes| seconds.is_multiple_of(60) && minutes < ALL_TIME.end);
    minutes
        .and_then(NonZeroU32::new)
        .ok_or_else(|| format!("{text:?} is not whole minutes, hours or days, like 5m, 1h or 7d"))
}

/// Parses a duration: a whole number followed by `ms`, `s`, `m`, `h` or `d`. A bare `0` is accepted too.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit_ms = match unit {
        "" if number == "0" => Some(0),
        "ms" => Some(1),
        "s" => Some(1000),
        "m" => Some(60_000),
        "h" => Some(3_600_000),
        "d" => Some(86_400_000),
        _ => None,
    };
    let duration =
        number.parse::<u32>().ok().zip(unit_ms).map(|(number, unit_ms)| u64::from(number) * unit_ms);
    duration
        .map(Duration::from_millis)
        .ok_or_else(|| format!("{text:?} is not a length of time, like 30s, 10m, 1h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(from: &str, to: &str, tz: &str) -> Result<Window, BadQuery> {
        let words = QueryParams {
            from: Some(from.into()),
            to: Some(to.into()),
            tz: Some(tz.into()),
            ..Default::default()
        };
        words.parse().map(|question| question.window)
    }

    #[test]
    fn ranges_round_outwards_and_dates_follow_the_zone() {
        let midnight = 29_665_440; // 2026-05-28T00:00Z
        let rounded = window("2026-05-28T00:00:59Z", "2026-05-28T00:02:00.001Z", "UTC");
        assert_eq!(rounded, Ok(Window::Fixed(midnight..midnight + 3)));
        let day = window("2026-05-28", "2026-05-29", "Asia/Kolkata");
        assert_eq!(day, Ok(Window::Fixed(midnight - 330..midnight - 330 + 1440)));
        assert_eq!(window("20260528", "2026-05-29", "UTC").unwrap_err().word, "from");
        assert_eq!(window("2026-05-29", "2026-05-28", "UTC").unwrap_err().word, "from");
        assert_eq!(window("2026-05-28", "2026-05-29", "Mars/Olympus").unwrap_err().word, "tz");
    }

    #[test]
    fn an_offset_after_utc_is_ahead_of_utc() {
        let hours = |name| {
            parse_zone(name)
                .map(|zone| f64::from(zone.to_offset(jiff::Timestamp::UNIX_EPOCH).seconds()) / 3600.0)
        };
        for name in
            ["UTC+8", "GMT+8", "utc+08", "UTC+08:00", "GMT+0800", "UTC +8", "+8", "+08:00", "Etc/GMT-8"]
        {
            assert_eq!(hours(name), Ok(8.0), "{name}");
        }
        let others =
            ["UTC-3:30", "UTC\u{2212}5", "UTC+530", "Etc/GMT+8", "UTC", "GMT+0", "EST5EDT"].map(hours);
        assert_eq!(others, [-3.5, -5.0, 5.5, -8.0, 0.0, 0.0, -5.0].map(Ok));
        assert!(["CST+8", "JST-9", "UTC8", "UTC+", "UTC+99"].iter().all(|name| hours(name).is_err()));
    }

    #[test]
    fn steps_are_whole_minutes() {
        assert_eq!(["90m", "2h", "7d"].map(|step| minutes(step).unwrap().get()), [90, 120, 10_080]);
        assert!(["30s", "0m", "1.5h", "m", "5", "4294967295d"].iter().all(|step| minutes(step).is_err()));
    }
}
