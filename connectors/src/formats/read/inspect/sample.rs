//! Reads the first rows of a file without requiring any column, and lists every column and dotted path in them.

use super::super::chunks::{Body, Chunks};
use super::super::error::Problem;
use super::super::flags::Reading;
use super::super::json_rows::JsonRows;
use super::super::layout::{Layout, clean};
use super::super::parquet_records::first_rows;
use super::super::paths::{children, is_json};
use super::super::source::{Content, Source};
use super::super::syntax::Syntax;

/// The number of rows that are sampled.
const SAMPLED_ROWS: usize = 1000;

/// The most columns that are listed.
const MAX_COLUMNS: usize = 500;

/// How many steps a listed path has at most.
const MAX_STEPS: usize = 6;

#[derive(Default)]
pub(super) struct Sample {
    pub(super) format: String,
    /// The names in the header, if the file is delimited text.
    pub(super) header: Option<Vec<String>>,
    pub(super) is_table: bool,
    pub(super) columns: Vec<Column>,
    pub(super) rows: usize,
    /// Whether some of the text could not be decoded.
    pub(super) is_lossy: bool,
}

pub(super) struct Column {
    pub(super) name: String,
    /// Each value that is not missing, with the index of its row.
    pub(super) values: Vec<(usize, String)>,
}

impl Column {
    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        self.values.iter().map(|(_, value)| value.as_str())
    }

    /// Returns the different values in the order of their first use.
    pub(super) fn distinct(&self) -> Vec<&str> {
        let mut seen = foldhash::HashSet::default();
        self.texts().filter(|value| seen.insert(*value)).collect()
    }
}

impl Sample {
    pub(super) fn take(source: &Source, reading: &Reading) -> Result<Self, Problem> {
        let mut layout = Layout::new(reading, false);
        layout.is_lenient = true;
        let (content, layers) = source.open(reading.encoding)?;
        let mut sample = Self::default();
        match content {
            Content::Parquet(file) => {
                (sample.format, sample.is_table) = ("Parquet".into(), true);
                first_rows(file, SAMPLED_ROWS)?.iter().for_each(|row| sample.add_row(children(row)));
            }
            Content::Avro(_) => {
                sample.add_text(Chunks::of(source, content, &layout)?, &layout)?;
                sample.format = "Avro".into();
            }
            Content::Text { .. } => sample.add_text(Chunks::of(source, content, &layout)?, &layout)?,
        }
        if !layers.is_empty() {
            sample.format += &format!(", compressed with {}", layers.join(" and "));
        }
        for (name, value) in &source.partition {
            (0..sample.rows).for_each(|row| sample.add(row, name.clone(), value, MAX_STEPS));
        }
        Ok(sample)
    }

    fn add_text(&mut self, mut chunks: Chunks<'_>, layout: &Layout<'_>) -> Result<(), Problem> {
        let names = chunks.header.clone().map(|header| header.columns);
        (self.is_table, self.format) = (names.is_some(), "text without rows".into());
        names.iter().flatten().for_each(|name| self.add(0, name.clone(), "", 0));
        let Some(Body::Text(text)) = chunks.next(layout)?.map(|chunk| chunk.body) else { return Ok(()) };
        for (part, rows) in text.parts() {
            for (_, range) in rows.iter().take(SAMPLED_ROWS - self.rows) {
                let row = String::from_utf8_lossy(&text.bytes[range.clone()]);
                self.is_lossy |= row.contains(char::REPLACEMENT_CHARACTER)
                    && (text.is_transcoded || row.len() != range.len());
                let (names, cells) = match &part.syntax {
                    Syntax::Csv(it) if it.columns.is_empty() => (&layout.reading.columns, it.split(&row)),
                    Syntax::Csv(it) => (&it.columns, it.split(&row)),
                    Syntax::Log(it) => (&it.columns, it.split(&row).unwrap_or_default()),
                    Syntax::Json(_) => {
                        self.add_row(children(&row));
                        continue;
                    }
                };
                self.add_row(names.iter().cloned().zip(cells.into_iter().map(Into::into)));
            }
        }
        self.is_lossy |= names.iter().flatten().any(|name| name.contains(char::REPLACEMENT_CHARACTER));
        self.format = match &text.parts[0].syntax {
            Syntax::Csv(dialect) => {
                self.header = names;
                format!("CSV, split at {:?}", char::from(dialect.delimiter))
            }
            Syntax::Json(JsonRows::Lines(_)) => "JSON lines".into(),
            Syntax::Json(_) => "JSON".into(),
            Syntax::Log(log) => if log.is_w3c { "W3C extended log" } else { "access log" }.into(),
        };
        Ok(())
    }

    fn add_row(&mut self, cells: impl IntoIterator<Item = (String, String)>) {
        cells.into_iter().for_each(|(name, value)| self.add(self.rows, name, &value, MAX_STEPS));
        self.rows += 1;
    }

    /// Adds a value, and what a path of up to `steps` can reach in it. The first item stands for a whole list.
    fn add(&mut self, row: usize, name: String, value: &str, steps: usize) {
        let value = clean(value);
        let has_parts = steps > 0 && (is_json(value) || (!value.contains(' ') && !value.ends_with("==")));
        let mut parts = if has_parts { children(value) } else { Vec::new() };
        parts.retain(|(key, value)| !key.is_empty() && !value.is_empty());
        parts.truncate(if value.starts_with('[') { 1 } else { MAX_COLUMNS });
        if !(is_json(value) && (value.len() == 2 || !parts.is_empty())) {
            let index =
                self.columns.iter().position(|column| column.name == name).unwrap_or(self.columns.len());
            if index == self.columns.len() && index < MAX_COLUMNS {
                self.columns.push(Column { name: name.clone(), values: Vec::new() });
            }
            if let Some(column) = self.columns.get_mut(index).filter(|_| !value.is_empty()) {
                column.values.push((row, value.to_owned()));
            }
        }
        parts.iter().for_each(|(key, value)| self.add(row, format!("{name}.{key}"), value, steps - 1));
    }

    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
