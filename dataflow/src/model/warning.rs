//! Warnings about input that was counted, though probably not as its sender meant.
//!
//! Every ingestion path reports through [`Warnings`], which keeps one warning for each kind and column, however many
//! rows have the problem. A warning's text names the column, gives examples and says what to do.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The most distinct examples that a warning keeps.
const MAX_EXAMPLES: usize = 5;
/// The length to which each example is cut.
const MAX_EXAMPLE_BYTES: usize = 100;

/// Declares `WarningKind` from lines of the form `Variant = "word": "problem", "remedy";`.
macro_rules! warning_kinds {
    ($($variant:ident = $word:literal: $what:literal, $cure:literal;)+) => {
        /// The kind of problem that a warning reports. A kind is stored and reported as its word.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum WarningKind {
            $(#[doc = $what] $variant,)+
        }

        impl WarningKind {
            /// Returns the kind that `word` names, if there is one.
            pub fn from_word(word: &str) -> Option<Self> {
                match word { $($word => Some(Self::$variant),)+ _ => None }
            }

            /// Returns the word that names this kind in `/v1/status` and the metrics.
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }

            /// Returns the templates for the problem and its remedy. In both, `{column}` stands for the column's name.
            /// If the problem has `{example}`, the examples are inserted there and the message gives no count.
            fn texts(self) -> [&'static str; 2] {
                match self { $(Self::$variant => [$what, $cure],)+ }
            }
        }
    };
}

warning_kinds! {
    Conflict = "conflicts": "copies of one id conflict, with other dimensions or another price, and count as one event",
        "if they are different events, name a column that is unique with --map click_id=COLUMN, or use --id-from; `explain` shows the copies that lost";
    UnknownType = "unknown_types": "column {column} has values that are no type of event, and their rows count as clicks",
        "keep only the clicks with --where {column}=VALUE, name their types with --translate type:VALUE=impression, or give all rows a type with --set type=click";
    Totals = "totals": "column {column} has other values than 1, but each row counts once",
        "to read the file as totals, run `clicktally aggregate /dev/null --diff FILE --map diff={column},time=ts`, or give `clicktally correct FILE` that --map";
    FloatId = "float_ids": "column {column} has whole numbers with a decimal mark, which differ from the same numbers without it",
        "drop the .0 with --integer {column}";
    RoundedId = "rounded_ids": "column {column} has ids that look like 1.23457E+18, as a spreadsheet or a float rounds a long number, so different ones may have become one",
        "export the column as text";
    ReplacedText = "replaced_text": "column {column} holds U+FFFD, which a program writes for text that it cannot decode, so different values may have become one",
        "export the original again, as UTF-8";
    RoundedAmount = "rounded_amounts": "column {column} has more decimal places than are kept, and is rounded half to even",
        "round a price to 6 places, and a cost to 9";
    Unpriced = "unpriced": "events have a price and no pricing, so they cost nothing",
        "say what the price is paid for in a pricing column, or with --set pricing=cpc (or cpm, cpa)";
    MissingPrice = "missing_prices": "events have a pricing and no price, so they cost nothing",
        "give each a price, or 0 if it is free";
    LinesAboveHeader = "lines_above_header": "passed over lines above the header",
        "take them out if they are a title, or move them below the header if they are rows";
    DiffColumn = "diff_column": "its diff column was ignored and its rows read as events",
        "if it is a diff file, apply it with --diff or `correct`";
    AbsentColumn = "absent_columns": "no row has \"{column}\", which {example} names", "check the spelling in the flag";
    BlockDates = "block_dates": "a block has dates or times without an offset, which are read in UTC and not in the billing time zone",
        "add tz=billing (to `correct`, --tz billing), or tz=UTC if that is meant";
    AdjustedCost = "adjusted_costs": "an adjustment has a price and no cost, or a cost whose sign is not that of its diff",
        "an adjustment moves money only by its cost column, which is negative for a refund";
    RewrittenFile = "rewritten_files": "a watched diff file was written again with other rows, and the correction from its earlier rows is still in force",
        "if the new rows replace those, revert that correction";
    UnknownVoid = "unknown_voids": "a voided id is unknown, and subtracts nothing",
        "the void holds if its event comes later";
    VoidBehindHorizon = "voids_behind_horizon": "a voided id is unknown, and subtracts nothing: it may be behind the horizon, where ids are forgotten",
        "unless it was voided before, refund such a click with an adjustment, which is a row with ad_id, advertiser_id, time, cost and diff -1";
    Revived = "revived": "an assert has revived an event that was voided, so it counts again",
        "leave those rows out, or void them again under a new id";
    SameRows = "same_rows": "a correction in force has the same rows, so any adjustment among them counts twice",
        "revert one of them, unless that is meant";
    SharedAdjustments = "shared_adjustments": "a correction in force has some of the same adjustment rows, so those count twice",
        "if this is a new version of that correction, send it with replaces=ID";
    Rejected = "rejected": "rows were rejected since the day began, and may belong to it",
        "/v1/rejects lists the latest; mend them and send them again";
    RefusedFile = "refused_files": "watched files were refused, and may have rows of the day",
        "/v1/status says what is wrong with each";
    StoppedSource = "stopped_sources": "sources are stopped or failing, and may have events of the day",
        "/v1/status says what is wrong with each";
    LostOffsets = "lost_offsets": "Kafka messages were lost in gaps that were accepted since the day began",
        "send them again from another copy";
    OtherSettings = "other_settings": "the day is closed in another time zone or currency than the day closed before it",
        "check [billing] in the --config file";
    Unchecked = "unchecked": "the day's raw events could not be read, so conflicts and prices without pricing are not known",
        "/v1/status has their totals for all days";
    UnscaledAmount = "unscaled_amounts": "column {column} is read in whole units of the currency, though its name suggests smaller ones",
        "add --price-unit micros or cents, or --price-unit whole if that is right";
    ContentColumn = "content_column": "--id-from names the file's own column {column}, so rows with the same value in it count once",
        "to make ids from whole rows, give whichever of --id-from content and --id-from content-hash is not a column";
    CutField = "cut_fields":
        "the kept field {column} is longer than 2,048 bytes, and only its start is kept",
        "keep a part of it, as in --map {column}=url.utm_source";
    CatalogDates = "catalog_dates":
        "the catalog has dates or times without an offset, which are read in UTC and not in the billing time zone",
        "add tz=billing (to `catalog`, --tz billing), or tz=UTC if that is meant";
    UnreadColumn = "unread_columns": "the catalog's columns {example} are not read",
        "if one is the start, the campaign, the advertiser or the currency, rename it, or name it as in --map from=COLUMN; declare any other that you count by with --dimension";
}

impl WarningKind {
    /// Returns whether `message` is the text of a warning of this kind that names no column.
    pub fn is_kind_of(self, message: &str) -> bool {
        message.starts_with(self.texts()[0])
    }
}

/// One problem in the input, aggregated over all the rows that have it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// The kind of problem.
    pub kind: WarningKind,
    /// The column that has the problem, or empty if the problem is not in one column.
    pub column: String,
    /// The number of rows, ids or files that have the problem.
    pub count: u64,
    /// The first few distinct values that have the problem.
    pub examples: Vec<String>,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [what, cure] = self.kind.texts();
        let cure = cure.replace("{column}", &self.column);
        if let Some((before, after)) = what.split_once("{example}") {
            let before = before.replace("{column}", &self.column);
            return write!(f, "{before}{}{after}; {cure}", self.examples.join(" and "));
        }
        let what = what.replace("{column}", &self.column);
        write!(f, "{what} ({} in all)", self.count)?;
        for (index, example) in self.examples.iter().enumerate() {
            write!(f, "{} {example:?}", if index == 0 { ", such as" } else { "," })?;
        }
        write!(f, "; {cure}")
    }
}

/// The warnings about some input, one for each kind and column.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warnings(Vec<Warning>);

impl Warnings {
    /// Records one occurrence of a problem, with the offending value as an example.
    #[cold]
    pub fn add(&mut self, kind: WarningKind, column: &str, example: &str) {
        self.add_many(kind, column, 1, [example]);
    }

    /// Records `count` occurrences of a problem, with examples. Does nothing if `count` is zero.
    pub fn add_many(
        &mut self,
        kind: WarningKind,
        column: &str,
        count: u64,
        examples: impl IntoIterator<Item = impl AsRef<str>>,
    ) {
        if count == 0 {
            return;
        }
        let index = self.0.binary_search_by(|it| (it.kind, it.column.as_str()).cmp(&(kind, column)));
        let index = index.unwrap_or_else(|index| {
            self.0.insert(index, Warning { kind, column: column.to_owned(), count: 0, examples: Vec::new() });
            index
        });
        let warning = &mut self.0[index];
        warning.count += count;
        for example in examples {
            let example = example.as_ref();
            let example = &example[..example.floor_char_boundary(MAX_EXAMPLE_BYTES)];
            if warning.examples.len() == MAX_EXAMPLES {
                break;
            } else if !warning.examples.iter().any(|known| known == example) {
                warning.examples.push(example.to_owned());
            }
        }
    }

    /// Returns the warnings in the order of their kinds and columns.
    pub fn iter(&self) -> impl Iterator<Item = &Warning> {
        self.0.iter()
    }

    /// Drops the examples for which `is_dropped` returns true, and returns whether there were any.
    pub fn drop_examples(&mut self, is_dropped: impl Fn(&str) -> bool) -> bool {
        let dropped =
            self.0.iter_mut().map(|warning| warning.examples.extract_if(.., |it| is_dropped(it)).count());
        dropped.sum::<usize>() > 0
    }

    /// Returns whether there are no warnings.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the number of occurrences of each kind, keyed by the kind's word.
    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = BTreeMap::new();
        self.iter().for_each(|warning| *counts.entry(warning.kind.word()).or_default() += warning.count);
        counts
    }

    /// Returns the text of each warning.
    pub fn messages(&self) -> Vec<String> {
        self.iter().map(Warning::to_string).collect()
    }
}

impl<'a> Extend<&'a Warning> for Warnings {
    fn extend<I: IntoIterator<Item = &'a Warning>>(&mut self, warnings: I) {
        warnings.into_iter().for_each(|it| self.add_many(it.kind, &it.column, it.count, &it.examples));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_given_once_with_a_few_examples() {
        let mut warnings = Warnings::default();
        (0..100).for_each(|row| warnings.add(WarningKind::FloatId, "ad_id", &format!("{}.0", row / 2)));
        let [message] = &warnings.messages()[..] else { panic!("{warnings:?}") };
        assert!(message.starts_with("column ad_id has whole numbers"));
        let end =
            r#"(100 in all), such as "0.0", "1.0", "2.0", "3.0", "4.0"; drop the .0 with --integer ad_id"#;
        assert!(message.ends_with(end), "{message}");
    }
}
