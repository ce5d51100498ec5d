//! The reading flags, which say how a file's own columns become an event's fields.

use std::borrow::Cow;
use std::time::Duration;

use clicktally_dataflow::{Minute, QueryRequest};
use jiff::tz::TimeZone;

use super::bots::Agents;
use super::field::{Field, normalize_name};
use super::time::parse_zone;

/// The most columns that the flags may name, so that a row's cells fit in one bit mask.
const MAX_NAMED_COLUMNS: usize = 32;

/// A reading flag that makes no sense.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("--{flag}: {cause}")]
pub struct BadFlag {
    flag: &'static str,
    cause: String,
}

/// The reading flags as the user spelled them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReadingFlags {
    /// Each is `field=column`.
    pub map: Vec<String>,
    /// Each is `field=value`.
    pub set: Vec<String>,
    /// The names of the columns of a file without a header.
    pub columns: Vec<String>,
    /// Each is `column=value` or `column!=value`.
    pub conditions: Vec<String>,
    /// Further texts that mean a missing value, in every field.
    pub missing: Vec<String>,
    /// The columns whose whole numbers lose a `.0`.
    pub integer: Vec<String>,
    /// A strftime format for `ts`.
    pub ts_format: Option<String>,
    /// The zone of times that have no offset.
    pub input_tz: Option<String>,
    /// The columns that make an id, or `row`.
    pub id_from: Vec<String>,
    /// Stands for a stream's hash under `--id-from row`.
    pub source_id: Option<String>,
    /// The column that holds each row's epoch.
    pub epoch_from: Option<String>,
    /// How far ahead of the wall clock a time may be; by default 10 minutes.
    pub max_future: Option<Duration>,
    /// Exceptions to the list of known bots.
    pub agents: Agents,
}

/// The reading flags, checked.
#[derive(Debug, Clone)]
pub struct Reading {
    pub(super) map: Vec<(Field, String)>,
    pub(super) set: Vec<(Field, String)>,
    pub(super) columns: Vec<String>,
    pub(super) conditions: Vec<Condition>,
    pub(super) missing: Vec<String>,
    pub(super) integer_columns: Vec<String>,
    /// The only advertisers that rows may name, or none for any.
    pub(super) advertisers: Vec<String>,
    pub(super) has_zone: bool,
    pub(super) ts_format: Option<String>,
    pub(super) zone: TimeZone,
    pub(super) id_columns: Vec<String>,
    pub(super) id_from_row: bool,
    pub(super) source_id: Option<String>,
    pub(super) epoch_column: Option<String>,
    pub(super) max_future: Duration,
    pub(super) agents: Agents,
    pub(super) keeps_visitors: bool,

    pub(super) respells: bool,
    pub(super) horizon: Minute,
}

#[derive(Debug, Clone)]
pub(super) struct Condition {
    pub(super) column: String,
    pub(super) equal: bool,
    pub(super) value: String,
}

impl ReadingFlags {
    /// Checks the flags.
    pub fn parse(self) -> Result<Reading, BadFlag> {
        let id_from_row = self.id_from == ["row"];
        let zone = self.input_tz.as_deref().map(parse_zone).transpose();
        let map = assignments("map", &self.map)?;
        // `--integer` may name a field in place of the column that it is mapped to.
        let column = |name: &String| {
            map.iter().find(|it| Some(it.0) == Field::named(name)).map_or(name, |it| &it.1).clone()
        };
        let reading = Reading {
            integer_columns: self.integer.iter().map(column).collect(),
            map,
            missing: self.missing.iter().map(|text| text.trim().to_owned()).collect(),
            advertisers: Vec::new(),
            has_zone: self.input_tz.is_some(),
            set: assignments("set", &self.set)?,
            columns: self.columns,
            conditions: self.conditions.iter().map(|text| condition(text)).collect::<Result<_, _>>()?,
            zone: zone.map_err(|cause| BadFlag { flag: "input-tz", cause })?.unwrap_or(TimeZone::UTC),
            ts_format: self.ts_format,
            id_columns: if id_from_row { Vec::new() } else { self.id_from },
            id_from_row,
            source_id: self.source_id,
            epoch_column: self.epoch_from,
            max_future: self.max_future.unwrap_or(Duration::from_secs(600)),
            agents: self.agents,
            keeps_visitors: true,

            respells: false,
            horizon: 0,
        };
        if let Some(format) = &reading.ts_format {
            super::time::check_format(format).map_err(|cause| BadFlag { flag: "ts-format", cause })?;
        }
        if let Some((flag, _)) = reading.named_columns().find(|(_, column)| normalize_name(column).is_empty())
        {
            return Err(BadFlag { flag, cause: "a column's name is empty".into() });
        }
        if let Some((flag, _)) = reading.named_columns().nth(MAX_NAMED_COLUMNS) {
            return Err(BadFlag {
                flag,
                cause: format!("the flags may name {MAX_NAMED_COLUMNS} columns in all"),
            });
        }
        Ok(reading)
    }
}

impl Reading {
    /// Leaves the user, the address and the user agent out of the events, unless `question` reads them. They come last
    /// in the winner rule, so while no validity rule is on this cannot change the answer. Not for diff files.
    pub fn only_for(&self, question: &QueryRequest) -> Self {
        Self { keeps_visitors: question.counts_users(), ..self.clone() }
    }

    /// Also rejects the rows that name another advertiser than these, and keeps the line of each accepted row. With
    /// one advertiser, a row that names none gets that one.
    pub fn for_advertisers(self, advertisers: &[String]) -> Self {
        Self { advertisers: advertisers.to_vec(), ..self }
    }

    /// Reads dates, and times without an offset, in this zone.
    pub fn in_zone(self, zone: TimeZone) -> Self {
        Self { zone, has_zone: true, ..self }
    }

    /// Returns the column that `--map` takes a field from.
    pub(super) fn mapped(&self, field: Field) -> Option<&str> {
        self.map.iter().find(|(other, _)| *other == field).map(|(_, column)| column.as_str())
    }

    /// Also gives each accepted row as a JSON line that reads the same without any flags, to send on.
    pub fn respelled(self) -> Self {
        Self { respells: true, ..self }
    }

    /// Also rejects the events before a minute as expired.
    pub fn with_horizon(&self, horizon: Minute) -> Cow<'_, Self> {
        if horizon == 0 { Cow::Borrowed(self) } else { Cow::Owned(Self { horizon, ..self.clone() }) }
    }

    pub(crate) fn makes_ids_from_rows(&self) -> bool {
        self.id_from_row
    }

    /// Each column that a flag names, behind the flag.
    pub(super) fn named_columns(&self) -> impl Iterator<Item = (&'static str, &String)> {
        (self.map.iter().map(|(_, column)| ("map", column)))
            .chain(self.id_columns.iter().map(|column| ("id-from", column)))
            .chain(self.conditions.iter().map(|condition| ("where", &condition.column)))
            .chain(self.integer_columns.iter().map(|column| ("integer", column)))
            .chain(self.epoch_column.iter().map(|column| ("epoch-from", column)))
    }
}

fn assignments(flag: &'static str, texts: &[String]) -> Result<Vec<(Field, String)>, BadFlag> {
    let mut assignments: Vec<(Field, String)> = Vec::new();
    for text in texts {
        let bad = |cause| BadFlag { flag, cause };
        let (name, value) =
            text.split_once('=').ok_or_else(|| bad(format!("{text:?} is not of the form field=…")))?;
        let field = Field::named(name)
            .ok_or_else(|| bad(format!("unknown field {name:?}; use one of {}", Field::list())))?;
        if assignments.iter().any(|(other, _)| *other == field) {
            return Err(bad(format!("{name} is given twice")));
        }
        assignments.push((field, value.trim().to_owned()));
    }
    Ok(assignments)
}

fn condition(text: &str) -> Result<Condition, BadFlag> {
    let cause =
        || BadFlag { flag: "where", cause: format!("{text:?} is neither column=value nor column!=value") };
    let (left, value) = text.split_once('=').ok_or_else(cause)?;
    let column = left.strip_suffix('!');
    Ok(Condition {
        column: column.unwrap_or(left).trim().to_owned(),
        equal: column.is_none(),
        value: value.to_owned(),
    })
}
