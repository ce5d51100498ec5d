//! Opens a source in any format, and yields chunks of whole rows that any thread can parse.

use clicktally_dataflow::Id;

use super::content_ids::{ContentIds, hash};
use super::error::Problem;
use super::json_rows::JsonRows;
use super::layout::Layout;
use super::rewrite::rewrite;
use super::row::{Header, Row, Seen};
use super::source::{Content, Source};
use super::syntax::{Part, Syntax, TextRows};
use super::text::Text;
use super::{json, parquet};

/// A reader that yields the chunks of one source in order.
pub(super) struct Chunks<'a> {
    source: &'a Source,
    reader: Reader,
    rows: u64,
    content_ids: ContentIds,
    /// The header or the Parquet schema, which is known before any row is read. JSON and Avro have none.
    pub(super) header: Option<Header>,
}

enum Reader {
    Text(Text, Syntax),
    Parquet(Box<parquet::Reader>),
}

pub(super) struct Chunk<'a> {
    /// The number of rows in the file before this chunk.
    pub(super) rows_before: u64,
    pub(super) body: Body<'a>,
    /// The id of each row. It is filled only for `--id-from content`.
    content_ids: Vec<Id<'static>>,
}

pub(super) enum Body<'a> {
    Text(TextRows<'a>),
    Parquet(parquet::Batch),
}

impl<'a> Chunks<'a> {
    pub(super) fn open(source: &'a Source, layout: &Layout<'_>) -> Result<Self, Problem> {
        Self::of(source, source.open(layout.reading.encoding)?.0, layout)
    }

    /// Reads the `content` that `source` was opened to.
    pub(super) fn of(source: &'a Source, content: Content, layout: &Layout<'_>) -> Result<Self, Problem> {
        let refuse_rows = || match layout.reading.rows.is_some() && !layout.is_diff {
            true => {
                Err(Problem::Format("--rows finds a list in JSON or Avro, and this file is a table".into()))
            }
            false => Ok(()),
        };
        let (reader, header) = match content {
            Content::Parquet(file) => {
                refuse_rows()?;
                let (reader, header) = parquet::Reader::open(file, source.max_bytes, layout)?;
                (Reader::Parquet(Box::new(reader)), Some(header))
            }
            Content::Avro(stream) => {
                (Reader::Text(Text::open(stream, false, None)?, Syntax::Json(JsonRows::Lines(b'\n'))), None)
            }
            Content::Text { stream, is_transcoded } => {
                let mut text = Text::open(stream, is_transcoded, source.size_bytes())?;
                let (syntax, header) = text.sniff(source.name(), layout)?;
                (Reader::Text(text, syntax), header)
            }
        };
        header.iter().try_for_each(|_| refuse_rows())?;
        Ok(Self { source, reader, rows: 0, content_ids: ContentIds::default(), header })
    }

    pub(super) fn next(&mut self, layout: &Layout<'_>) -> Result<Option<Chunk<'static>>, Problem> {
        let body = match &mut self.reader {
            Reader::Text(text, syntax) => text.next(syntax, layout)?.map(Body::Text),
            Reader::Parquet(reader) => {
                self.source.set_read_bytes(
                    (reader.progress() * self.source.size_bytes().unwrap_or(0) as f64) as u64,
                );
                reader.next()?.map(Body::Parquet)
            }
        };
        let Some(body) = body else { return Ok(None) };
        let hashes = layout.content.map(|_| body.hashes()).unwrap_or_default();
        let ids = hashes
            .into_iter()
            .map(|(row, file)| self.content_ids.next(row, file, layout.reading.max_content_rows));
        let chunk = Chunk { rows_before: self.rows, body, content_ids: ids.collect::<Result<_, _>>()? };
        self.rows += chunk.rows() as u64;
        Ok(Some(chunk))
    }
}

impl Body<'_> {
    fn parse(&self, rows_before: u64, layout: &Layout<'_>, visit: impl FnMut(Row<'_>)) -> Seen {
        match self {
            Self::Text(text) => Seen { present: text.parse(layout, visit), ..Seen::default() },
            Self::Parquet(batch) => Seen { warnings: batch.parse(rows_before, layout, visit), present: 0 },
        }
    }

    /// Returns the hash of each row, with the number of its file among concatenated ones. The hash of a row in a wrapper
    /// covers the rest of the wrapper too.
    fn hashes(&self) -> Vec<(u128, u64)> {
        let text = match self {
            Self::Text(text) => text,
            Self::Parquet(batch) => return batch.hashes.iter().map(|&row| (row, 0)).collect(),
        };
        let mut hashes = Vec::new();
        for (part, rows) in text.parts() {
            let outer = part.outer.as_ref().and_then(|outer| outer.hash).map(u128::to_le_bytes);
            let row_hash =
                |row: &[u8]| hash([row.trim_ascii()].into_iter().chain(outer.as_ref().map(|it| &it[..])));
            hashes.extend(
                rows.iter().map(|(_, range)| (row_hash(&text.bytes[range.clone()]), part.later_headers)),
            );
        }
        hashes
    }
}

impl<'a> Chunk<'a> {
    /// Returns a chunk of JSON rows that the caller has already delimited, each with the number to report as its line.
    pub(super) fn of_json(bytes: &'a [u8], rows: Vec<(u64, std::ops::Range<usize>)>) -> Self {
        let parts = vec![Part::new(0, &Syntax::Json(JsonRows::Lines(b'\n')), 0)];
        let body = Body::Text(TextRows { bytes: bytes.into(), rows, parts, is_transcoded: false });
        Self { rows_before: 0, body, content_ids: Vec::new() }
    }

    pub(super) fn rows(&self) -> usize {
        match &self.body {
            Body::Text(text) => text.rows.len(),
            Body::Parquet(batch) => batch.rows,
        }
    }

    /// Splits each row into cells and passes it to `visit`.
    pub(super) fn parse(&self, layout: &Layout<'_>, mut visit: impl FnMut(Row<'_>)) -> Seen {
        let (rewrites, mut ids, mut derived) = (layout.rewrites_cells(), self.content_ids.iter(), 0);
        let seen = match rewrites {
            true => self.body.parse(self.rows_before, layout, |row| {
                derived |= rewrite(row, ids.next().copied(), layout, &mut visit)
            }),
            false => self.body.parse(self.rows_before, layout, visit),
        };
        Seen { present: seen.present | derived, ..seen }
    }

    /// Returns the column names of the first JSON row that has any, for use in error messages.
    pub(super) fn columns(&self) -> Vec<String> {
        let Body::Text(text) = &self.body else { return Vec::new() };
        text.rows.iter().find_map(|(_, row)| json::columns(&text.bytes[row.clone()])).unwrap_or_default()
    }
}
