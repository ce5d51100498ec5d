//! A billing day and the lines of its statement, as they appear in the write-ahead log.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use bincode::Options as _;
use clicktally_dataflow::{Metrics, Minute, Money, Warnings};

use super::v1;

/// A billing day, and the circumstances in which it was closed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Day {
    /// The date, such as `2026-05-28`.
    pub date: String,
    /// The name of the time zone that defines the day.
    pub tz: String,
    /// The minutes of event time that the day covers.
    pub minutes: Range<Minute>,
    /// The currency of the day's costs.
    pub currency: String,
    /// The epoch from whose counts the statement was taken.
    pub epoch: u64,
    /// Whether closing was forced, which skips the checks for a passed watermark and a clean reconciliation.
    pub is_forced: bool,
    /// The warnings that applied to the day when it was closed.
    pub doubts: Warnings,
}

/// A row of a statement. In a restatement, the numbers are the changes to that row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line<'a> {
    /// The advertiser, the campaign and the ad.
    pub labels: [&'a str; 3],
    /// The currency of the cost, or empty for that of the statement or the invoice.
    pub currency: &'a str,
    /// The number of clicks, including invalid ones.
    pub clicks: i64,
    /// The number of clicks that were judged invalid.
    pub invalid_clicks: i64,
    /// The total cost of the events of all types.
    pub cost: Money,
}

impl<'a> Line<'a> {
    /// Returns what lines are sorted by.
    pub(crate) fn key(&self) -> ([&'a str; 3], &'a str) {
        (self.labels, self.currency)
    }

    /// Returns the line's numbers.
    pub fn metrics(&self) -> Metrics {
        Metrics {
            clicks: self.clicks,
            invalid_clicks: self.invalid_clicks,
            cost: self.cost,
            ..Metrics::default()
        }
    }

    /// Returns a line with these numbers.
    pub(crate) fn new(labels: [&'a str; 3], currency: &'a str, metrics: &Metrics) -> Self {
        Self {
            labels,
            currency,
            clicks: metrics.clicks,
            invalid_clicks: metrics.invalid_clicks,
            cost: metrics.cost,
        }
    }
}

/// The lines of a statement, a restatement or an invoice, encoded back to back and sorted by their labels and currency.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lines(pub(crate) Vec<u8>);

impl Lines {
    /// Copies stored bytes, and fails unless they consist entirely of complete lines.
    pub(crate) fn decode(bytes: &[u8]) -> io::Result<Self> {
        let mut rest = bytes;
        while !rest.is_empty() {
            take_line(&mut rest).map_err(io::Error::other)?;
        }
        Ok(Self(bytes.to_vec()))
    }

    /// Returns the lines in the order of their labels.
    pub fn iter(&self) -> impl Iterator<Item = Line<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            (!rest.is_empty()).then(|| take_line(&mut rest).expect("stored lines are checked by `decode`"))
        })
    }

    /// Appends a line, unless all its numbers are zero. The caller must push lines in the order of their labels.
    pub(crate) fn push(&mut self, line: &Line<'_>) {
        if (line.clicks, line.invalid_clicks, line.cost) != Default::default() {
            let Line { labels: [advertiser, campaign, ad], currency, clicks, invalid_clicks, cost } = *line;
            // A currency follows the ad after a NUL, so a line without one keeps the bytes of version 1.
            let ad = if currency.is_empty() { Cow::from(ad) } else { [ad, currency].join("\0").into() };
            let line =
                v1::Line { labels: [advertiser, campaign, &ad], clicks, invalid_clicks, cost: cost.nanos() };
            bincode::options().serialize_into(&mut self.0, &line).expect("a Vec takes any bytes");
        }
    }

    /// Returns these lines minus `before`, without the rows that come to zero.
    pub(crate) fn minus(&self, before: &Self) -> Self {
        let (mut ours, mut theirs, mut rest) =
            (self.iter().peekable(), before.iter().peekable(), Self::default());
        while let Some(key) = ours.peek().into_iter().chain(theirs.peek()).map(Line::key).min() {
            let mut line =
                ours.next_if(|it| it.key() == key).unwrap_or(Line::new(key.0, key.1, &Metrics::default()));
            if let Some(before) = theirs.next_if(|it| it.key() == key) {
                (line.clicks, line.invalid_clicks) =
                    (line.clicks - before.clicks, line.invalid_clicks - before.invalid_clicks);
                line.cost += before.cost * -1;
            }
            rest.push(&line);
        }
        rest
    }
}

/// Decodes the first line of `bytes`, and advances `bytes` past it.
fn take_line<'a>(bytes: &mut &'a [u8]) -> bincode::Result<Line<'a>> {
    let line: v1::Line<'a> = bincode::options().allow_trailing_bytes().deserialize(bytes)?;
    *bytes = &bytes[bincode::options().serialized_size(&line)? as usize..];
    let v1::Line { labels: [advertiser, campaign, ad], clicks, invalid_clicks, cost } = line;
    let (ad, currency) = ad.split_once('\0').unwrap_or((ad, ""));
    Ok(Line {
        labels: [advertiser, campaign, ad],
        currency,
        clicks,
        invalid_clicks,
        cost: Money::from_nanos(cost),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_are_cut_short_are_an_error_and_not_a_shorter_statement() {
        let mut lines = Lines::default();
        for ad in ["shoes", "tents"] {
            lines.push(&Line {
                currency: "",
                labels: ["acme", "", ad],
                clicks: 300,
                invalid_clicks: 1,
                cost: Money::from_nanos(7),
            });
        }
        assert_eq!(Lines::decode(&lines.0).unwrap().iter().map(|line| line.clicks).sum::<i64>(), 600);
        assert!(Lines::decode(&lines.0[..lines.0.len() - 1]).is_err());
    }
}
