//! The reading flags, which say how a file's own columns become an event's fields.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use clicktally_dataflow::{CURRENCY, Minute, QueryRequest};
use encoding_rs::Encoding;
use jiff::tz::TimeZone;

use super::bots::Agents;
use super::declarations::Declarations;
use super::field::{Field, joined_parts, normalize_name};
use super::time::parse_zone;
use super::translations::Translations;

/// The most columns that the flags may name, so that a row's cells fit in one bit mask.
const MAX_NAMED_COLUMNS: usize = 32;

/// The most names that the flags may hold, if each step of a dotted path and each part of a join counts as one.
const MAX_NAMES: usize = 90;

/// The error for a reading flag whose value is invalid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("--{flag}: {cause}")]
pub struct BadFlag {
    flag: &'static str,
    cause: String,
}

/// The reading flags as the user wrote them, before validation.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReadingFlags {
    /// The `--map` flags, each `field=column`, which read a field from a column of another name.
    pub map: Vec<String>,
    /// The `--set` flags, each `field=value`, which give a field the same value in every row.
    pub set: Vec<String>,
    /// The names of the columns of a file without a header.
    pub columns: Vec<String>,
    /// The `--where` flags, each `column=value` or `column!=value`. A row that fails any of them is skipped.
    pub conditions: Vec<String>,
    /// Additional strings that mean a missing value, in every field but `diff`.
    pub missing: Vec<String>,
    /// The columns in which a zero fraction is removed, so that `1001.0` reads as `1001`.
    pub integer: Vec<String>,
    /// A strftime format for `ts`.
    pub ts_format: Option<String>,
    /// The time zone of times that have no offset; by default UTC.
    pub input_tz: Option<String>,
    /// The columns that together form an event's id. Just `row` derives ids from the file's hash and row numbers, and
    /// just `content` from the text of each row.
    pub id_from: Vec<String>,
    /// The name that `--id-from row` uses in place of the file's hash for a stream, which cannot be hashed.
    pub source_id: Option<String>,
    /// The column that holds each row's epoch.
    pub epoch_from: Option<String>,
    /// How far ahead of the wall clock a time may be; by default 10 minutes.
    pub max_future: Option<Duration>,
    /// Exceptions to the list of known bots.
    pub agents: Agents,
    /// The dotted path of the list that holds the rows in each JSON value.
    pub rows: Option<String>,
    /// The `--translate` flags, each `field:from=to`, which replace a field's values.
    pub translate: Vec<String>,
    /// The unit of `price` and `cost`: `micros`, `cents` or `whole`.
    pub price_unit: Option<String>,
    /// The character that separates cells, or `tab` or `space`. By default it is detected.
    pub delimiter: Option<String>,
    /// The label of the text's encoding, such as `shift_jis`; by default UTF-8.
    pub encoding: Option<String>,
    /// The names of the declared dimensions.
    pub dimensions: Vec<String>,
    /// The names of the fields to keep.
    pub keep: Vec<String>,
}

/// The validated reading flags, which control how rows are turned into events and corrections.
#[derive(Debug, Clone)]
pub struct Reading {
    pub(super) map: Vec<(Field, String)>,
    pub(super) set: Vec<(Field, String)>,
    pub(super) declarations: Declarations,
    /// The currency, the declared dimensions and the kept fields, in the order of their names.
    pub(super) named: Vec<NamedField>,
    /// Whether the file is a catalog.
    pub(super) is_catalog: bool,
    pub(super) columns: Vec<String>,
    pub(super) conditions: Vec<Condition>,
    pub(super) missing: Vec<String>,
    pub(super) integer_columns: Vec<String>,
    /// The only advertisers that rows may name. An empty list allows any.
    pub(super) advertisers: Vec<String>,
    /// Whether `zone` was given explicitly, as opposed to defaulting to UTC.
    pub(super) has_zone: bool,
    pub(super) ts_format: Option<String>,
    pub(super) zone: TimeZone,
    pub(super) id_columns: Vec<String>,
    pub(super) id_from_row: bool,
    pub(super) source_id: Option<String>,
    pub(super) epoch_column: Option<String>,
    pub(super) max_future: Duration,
    pub(super) agents: Agents,
    pub(super) rows: Option<String>,
    pub(super) translations: Translations,
    /// The number of places by which `--price-unit` moves the decimal mark of an amount, if the flag is given.
    pub(super) price_places: Option<u32>,
    pub(super) delimiter: Option<u8>,
    pub(super) encoding: Option<&'static Encoding>,
    /// The most distinct rows that a file may have under `--id-from content`.
    pub(super) max_content_rows: usize,
    /// Whether events keep their user, IP address and bot verdict. See [`Self::only_for`].
    pub(super) keeps_visitors: bool,
    /// Whether text is scanned without vector instructions.
    pub(super) is_portable: bool,

    /// Whether accepted rows are also re-encoded as JSON lines. See [`Self::respelled`].
    pub(super) respells: bool,
    /// The minute before which events are rejected as expired.
    pub(super) horizon: Minute,
    /// The most rows that a diff file may have.
    pub(super) max_diff_rows: usize,
}

/// How the currency, a declared dimension or a kept field is read.
#[derive(Debug, Clone)]
pub(super) struct NamedField {
    pub(super) name: &'static str,
    pub(super) is_kept: bool,
    /// The column that `--map` takes the field from.
    pub(super) column: Option<String>,
    /// The value that `--set` gives the field.
    pub(super) constant: Option<String>,
    pub(super) translations: HashMap<String, String>,
}

#[derive(Debug, Clone)]
pub(super) struct Condition {
    pub(super) column: String,
    pub(super) equal: bool,
    pub(super) value: String,
}

impl BadFlag {
    /// Returns whether the flag may be right after all, once the server's own fields are known.
    pub fn names_unknown_field(&self) -> bool {
        self.cause.starts_with("unknown field")
    }
}

impl ReadingFlags {
    /// Validates the flags and converts them into a [`Reading`].
    pub fn parse(self) -> Result<Reading, BadFlag> {
        let id_from_row = self.id_from == ["row"];
        let zone = self.input_tz.as_deref().map(parse_zone).transpose();
        let declarations = Declarations::parse(&self.dimensions, &self.keep)
            .map_err(|(flag, cause)| BadFlag { flag, cause })?;
        let (map, mapped) = assignments("map", &self.map, &declarations)?;
        let (set, constants) = assignments("set", &self.set, &declarations)?;
        let mut translations = Translations::parse(&self.translate, &declarations)
            .map_err(|cause| BadFlag { flag: "translate", cause })?;
        let dimensions = declarations.extras().into_iter().map(|it| (it.name(), false));
        let named =
            dimensions.chain(declarations.kept.iter().map(|name| (*name, true))).map(|(name, is_kept)| {
                NamedField {
                    name,
                    is_kept,
                    column: mapped.get(name).cloned(),
                    constant: constants.get(name).cloned(),
                    translations: translations.take_named(name),
                }
            });
        let named: Vec<_> = named.collect();
        if let Some(text) = constants
            .get(CURRENCY)
            .filter(|it| !it.is_empty() && super::currency::parse_currency(it).is_none())
        {
            return Err(BadFlag {
                flag: "set",
                cause: format!("{text:?} {}", super::currency::UNKNOWN_CURRENCY),
            });
        }
        // `--integer` may name a field in place of the column that it is mapped to.
        let column = |name: &String| {
            let of_named = declarations.find(name).and_then(|name| mapped.get(name));
            map.iter()
                .find(|it| Some(it.0) == Field::named(name))
                .map(|it| &it.1)
                .or(of_named)
                .unwrap_or(name)
                .clone()
        };
        let reading = Reading {
            integer_columns: self.integer.iter().map(column).collect(),
            map,
            missing: self.missing.iter().map(|text| text.trim().to_owned()).collect(),
            advertisers: Vec::new(),
            has_zone: self.input_tz.is_some(),
            set,
            declarations,
            named,
            is_catalog: false,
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
            rows: self.rows.map(|path| path.trim().to_owned()),
            translations,
            price_places: self.price_unit.as_deref().map(price_places).transpose()?,
            delimiter: self.delimiter.as_deref().map(delimiter).transpose()?,
            encoding: self.encoding.as_deref().map(encoding).transpose()?,
            max_content_rows: usize::MAX,
            keeps_visitors: true,
            is_portable: super::marks::is_portable_asked(),

            respells: false,
            horizon: 0,
            max_diff_rows: usize::MAX,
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
        let names = |name: &str| name.split('.').count();
        let mut total = reading.named.len() - 1;
        for (flag, column) in reading.named_columns() {
            total += names(column) + joined_parts(column).into_iter().map(names).sum::<usize>();
            if total > MAX_NAMES {
                return Err(BadFlag {
                    flag,
                    cause: format!("the flags' paths may have {MAX_NAMES} steps in all"),
                });
            }
        }
        if reading
            .rows
            .as_ref()
            .is_some_and(|path| path.split('.').any(|name| normalize_name(name).is_empty()))
        {
            return Err(BadFlag {
                flag: "rows",
                cause: "give the dotted path of a list, such as data.events".into(),
            });
        }
        Ok(reading)
    }
}

impl Reading {
    /// Returns a copy that leaves the user, IP address and user agent out of events, unless `question` counts users or reads
    /// an extra dimension. Only those come after these fields in the winner rule, which chooses among copies of one id, so
    /// dropping them cannot change the result while no validity rule is on. Do not use it for diff files.
    pub fn only_for(&self, question: &QueryRequest) -> Self {
        Self { keeps_visitors: question.counts_users() || question.reads_extras(), ..self.clone() }
    }

    /// Makes the reader scan text without vector instructions, which must give the same result.
    pub fn portable(self) -> Self {
        Self { is_portable: true, ..self }
    }

    /// Returns the declared dimensions and the kept fields.
    pub fn declarations(&self) -> &Declarations {
        &self.declarations
    }

    /// Makes the reader reject rows that name an advertiser not in this list, and record the line of each accepted row.
    /// If the list has one advertiser, a row that names none gets that one.
    pub fn for_advertisers(self, advertisers: &[String]) -> Self {
        Self { advertisers: advertisers.to_vec(), ..self }
    }

    /// Sets the time zone in which dates, and times without an offset, are read.
    pub fn in_zone(self, zone: TimeZone) -> Self {
        Self { zone, has_zone: true, ..self }
    }

    /// Returns the column that `--map` takes a field from.
    pub(super) fn mapped(&self, field: Field) -> Option<&str> {
        self.map.iter().find(|(other, _)| *other == field).map(|(_, column)| column.as_str())
    }

    /// Makes the reader also output each accepted row as a JSON line that has the same meaning without any flags, so
    /// that it can be sent to a server.
    pub fn respelled(self) -> Self {
        Self { respells: true, ..self }
    }

    /// Returns a reading that also rejects events before the minute `horizon` as expired.
    pub fn with_horizon(&self, horizon: Minute) -> Cow<'_, Self> {
        if horizon == 0 { Cow::Borrowed(self) } else { Cow::Owned(Self { horizon, ..self.clone() }) }
    }

    /// Makes the reader refuse a diff file that has more rows, or whose values take over 64 bytes for each of those rows.
    pub fn with_max_diff_rows(self, max_diff_rows: usize) -> Self {
        Self { max_diff_rows, ..self }
    }

    /// Makes the reader refuse a file whose table of rows for `--id-from content` would not fit a quarter of `bytes`.
    pub fn within_memory(self, bytes: usize) -> Self {
        // A row takes 21 bytes, and up to three times that while the table grows.
        Self { max_content_rows: bytes / 4 / 64, ..self }
    }

    /// Returns whether ids come from the text of the rows. `content` may still turn out to be a column of the file.
    pub(super) fn id_from_content(&self) -> bool {
        matches!(&self.id_columns[..], [only] if only == "content" || only == "content-hash")
    }

    /// Returns the end of a message about text that could not be decoded.
    pub(super) fn undecodable(&self) -> String {
        match self.encoding {
            Some(encoding) => format!("is not {}; check --encoding", encoding.name()),
            None => {
                "is not UTF-8; name the file's encoding, as in --encoding windows-1252, or save it as UTF-8"
                    .into()
            }
        }
    }

    /// Returns a reading without `--encoding`, for text that is known to be UTF-8.
    pub(crate) fn in_utf8(&self) -> Self {
        Self { encoding: None, ..self.clone() }
    }

    pub(crate) fn makes_ids_from_rows(&self) -> bool {
        self.id_from_row
    }

    /// Returns a (flag, column) pair for each column that a flag names.
    pub(super) fn named_columns(&self) -> impl Iterator<Item = (&'static str, &String)> {
        (self.map.iter().map(|(_, column)| ("map", column)))
            .chain(self.named.iter().filter_map(|it| Some(("map", it.column.as_ref()?))))
            .chain(self.id_columns.iter().map(|column| ("id-from", column)))
            .chain(self.conditions.iter().map(|condition| ("where", &condition.column)))
            .chain(self.integer_columns.iter().map(|column| ("integer", column)))
            .chain(self.epoch_column.iter().map(|column| ("epoch-from", column)))
    }
}

/// What `--map` or `--set` assigns to the built-in fields, and to the others by their names.
type Assignments = (Vec<(Field, String)>, HashMap<&'static str, String>);

fn assignments(
    flag: &'static str,
    texts: &[String],
    declarations: &Declarations,
) -> Result<Assignments, BadFlag> {
    let (mut built_in, mut named) = Assignments::default();
    for text in texts {
        let bad = |cause| BadFlag { flag, cause };
        let (name, value) =
            text.split_once('=').ok_or_else(|| bad(format!("{text:?} is not of the form field=…")))?;
        let is_repeated = if let Some(name) = declarations.find(name) {
            named.insert(name, value.trim().to_owned()).is_some()
        } else {
            let field = Field::parse(name).map_err(bad)?;
            built_in.push((field, value.trim().to_owned()));
            built_in.iter().filter(|(other, _)| *other == field).count() > 1
        };
        if is_repeated {
            return Err(bad(format!("{name} is given twice")));
        }
    }
    Ok((built_in, named))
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

fn price_places(unit: &str) -> Result<u32, BadFlag> {
    match unit.trim().to_lowercase().as_str() {
        "micros" => Ok(6),
        "cents" => Ok(2),
        "whole" => Ok(0),
        _ => Err(BadFlag { flag: "price-unit", cause: format!("{unit:?} is not micros, cents or whole") }),
    }
}

fn delimiter(text: &str) -> Result<u8, BadFlag> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        b"space" => Ok(b' '),
        b"\\001" | b"\\x01" => Ok(1),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err(BadFlag {
            flag: "delimiter",
            cause: "give one ASCII character other than a quote, or tab or space".into(),
        }),
    }
}

fn encoding(label: &str) -> Result<&'static Encoding, BadFlag> {
    // These are the names that Python and Java users know, and that the WHATWG's list of labels lacks.
    let known = match label.to_lowercase().as_str() {
        "latin-1" | "latin_1" => "latin1",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        "utf-8-sig" => "utf-8",
        _ => label,
    };
    let find = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    find(known).or_else(|| find(&known.replace('_', "-"))).ok_or_else(|| BadFlag {
        flag: "encoding",
        cause: format!(
            "unknown encoding {label:?}; give a label such as windows-1252, shift_jis, gbk or utf-16le"
        ),
    })
}
