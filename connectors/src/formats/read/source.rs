//! Opens input sources, and turns their bytes into text or a Parquet file.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use encoding_rs::Encoding;
use walkdir::{DirEntry, WalkDir};

use super::avro;
use super::compression::{Stream, damaged, decompress, foreign_format, limited, peek};
use super::error::{Problem, ReadError};

/// A file, standard input, or bytes in memory.
#[derive(Debug, Clone)]
pub struct Source {
    name: String,
    origin: Origin,
    read_bytes: Arc<AtomicU64>,
    /// The columns and values given by Hive-style folder names in the path, such as `country=US/`, innermost first.
    pub(super) partition: Vec<(String, String)>,
    /// The limit on the source's size after decompression.
    pub(super) max_bytes: u64,
}

#[derive(Debug, Clone)]
enum Origin {
    Path(PathBuf),
    Stdin,
    Memory(Bytes),
}

/// An opened source, after decompression.
pub(super) enum Content {
    /// Text without a byte-order mark, assumed but not checked to be UTF-8. `is_transcoded` means that the file has
    /// another encoding.
    Text {
        stream: Stream,
        is_transcoded: bool,
    },
    /// The records of an Avro container file, as JSON lines.
    Avro(Stream),
    Parquet(File),
}

impl Source {
    /// Returns the sources that a path names. `-` is standard input. A folder gives its files, recursively and sorted
    /// by name, skipping names that start with `.` or `_`, such as the marker files of batch jobs.
    pub fn expand(path: &Path) -> Result<Vec<Self>, ReadError> {
        if path == Path::new("-") {
            return Ok(vec![Self::new("stdin".into(), Origin::Stdin)]);
        }
        let (files, unreadable) = files_in(path);
        unreadable.into_iter().next().map_or(Ok(()), Err)?;
        let sources: Vec<_> = files.iter().map(|path| Self::file(path)).collect();
        if sources.is_empty() {
            return Err(Self::file(path).error(Problem::Format("the folder holds no files".into())));
        }
        Ok(sources)
    }

    /// Creates a source for one file. Folders in its path named like `country=US` supply column values for its rows.
    pub fn file(path: &Path) -> Self {
        let folders =
            path.parent().into_iter().flatten().filter_map(|folder| folder.to_str()?.split_once('='));
        let value = |text| match text {
            "__HIVE_DEFAULT_PARTITION__" => String::new(),
            // Bytes that are not UTF-8 stay escaped, so that different values stay different.
            text => {
                percent_encoding::percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned()
            }
        };
        let partition = folders.rev().map(|(column, text)| (column.to_owned(), value(text))).collect();
        Self { partition, ..Self::new(path.display().to_string(), Origin::Path(path.to_owned())) }
    }

    /// Creates a source for bytes in memory, with `name` for use in messages. Reading fails with
    /// [`io::ErrorKind::FileTooLarge`] if the bytes decompress to more than `max_bytes`.
    pub fn memory(name: &str, bytes: Bytes, max_bytes: u64) -> Self {
        Self { max_bytes, ..Self::new(name.to_owned(), Origin::Memory(bytes)) }
    }

    /// Returns the source's path, if it is a file.
    pub fn path(&self) -> Option<&Path> {
        if let Origin::Path(path) = &self.origin { Some(path) } else { None }
    }

    /// Returns the name by which messages refer to the source.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the source's size before decompression, or `None` for a stream.
    pub fn size_bytes(&self) -> Option<u64> {
        match &self.origin {
            Origin::Path(path) => path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len()),
            Origin::Stdin => None,
            Origin::Memory(bytes) => Some(bytes.len() as u64),
        }
    }

    /// Returns how many of the [`Self::size_bytes`] have been read so far. For Parquet this is an estimate.
    pub fn read_bytes(&self) -> u64 {
        self.read_bytes.load(Ordering::Relaxed)
    }

    /// Returns a 128-bit hash of the decompressed bytes, in hex. Returns `None` for a stream, which can
    /// be read only once.
    pub(super) fn hash(&self) -> Result<Option<String>, Problem> {
        if self.size_bytes().is_none() {
            return Ok(None);
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.decompressed()?.0)?;
        Ok(Some(hasher.finalize().to_hex()[..32].to_owned()))
    }

    /// Returns whether the source is neither compressed, nor Parquet or Avro. Those formats reveal truncation, and plain
    /// text does not.
    pub(crate) fn is_plain_text(&self) -> io::Result<bool> {
        let (stream, layers) = self.decompressed()?;
        let head = peek(stream)?.0;
        Ok(layers.is_empty() && !head.starts_with(b"PAR1") && !head.starts_with(avro::MAGIC))
    }

    /// Opens the source, and also returns its layers of compression. A byte-order mark overrides `encoding`.
    pub(super) fn open(
        &self,
        encoding: Option<&'static Encoding>,
    ) -> Result<(Content, Vec<&'static str>), Problem> {
        let (stream, layers) = self.decompressed()?;
        let (head, mut stream) = peek(stream)?;
        if let Some(cause) = foreign_format(&head) {
            return Err(Problem::Format(cause.into()));
        }
        let content = match (head.get(..4).unwrap_or_default(), &self.origin) {
            (b"PAR1", Origin::Path(path)) if layers.is_empty() && path.is_file() => {
                Content::Parquet(File::open(path)?)
            }
            (b"PAR1", _) => {
                // Parquet is read from its footer, so a stream must be copied to a temporary file first.
                let mut file = tempfile::tempfile()?;
                io::copy(&mut stream, &mut file)?;
                file.rewind()?;
                Content::Parquet(file)
            }
            (avro::MAGIC, _) => Content::Avro(limited(avro::json_lines(stream)?, self.max_bytes)),
            _ => {
                let marked = Encoding::for_bom(&head).map(|(encoding, _)| encoding);
                let encoding = marked.or(encoding).filter(|&it| it != encoding_rs::UTF_8);
                let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
                let stream = decoder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(stream);
                Content::Text { is_transcoded: encoding.is_some(), stream: Box::new(stream) }
            }
        };
        Ok((content, layers))
    }

    pub(super) fn set_read_bytes(&self, bytes: u64) {
        self.read_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(super) fn error(&self, problem: Problem) -> ReadError {
        ReadError { file: self.name.clone(), problem }
    }

    fn new(name: String, origin: Origin) -> Self {
        Self { name, origin, read_bytes: Arc::default(), partition: Vec::new(), max_bytes: u64::MAX }
    }

    /// Opens the source, decompressing it if its magic bytes say so. Also returns its layers of compression.
    fn decompressed(&self) -> io::Result<(Stream, Vec<&'static str>)> {
        let stream: Stream = match &self.origin {
            Origin::Path(path) => Box::new(File::open(path)?),
            Origin::Stdin => Box::new(io::stdin()),
            Origin::Memory(bytes) => Box::new(Cursor::new(bytes.clone())),
        };
        self.set_read_bytes(0);
        let (magic, stream) = peek(Box::new(Counted(stream, Arc::clone(&self.read_bytes))))?;
        if magic.len() < 4
            && [".gz", ".zst", ".bz2", ".xz", ".parquet", ".avro"].iter().any(|it| self.name.ends_with(it))
        {
            return Err(damaged("it has no header"));
        }
        decompress(stream, self.max_bytes, self.path().is_some() || self.max_bytes == u64::MAX)
    }
}

/// Returns `path` itself or, for a folder, the files under it in order of name, except hidden ones (`.*` and `_*`).
/// Also returns an error for each folder that could not be listed.
pub(crate) fn files_in(path: &Path) -> (Vec<PathBuf>, Vec<ReadError>) {
    let is_hidden =
        |path: &Path| matches!(path.file_name().map(|it| it.as_encoded_bytes()), Some([b'.' | b'_', ..]));
    let is_shown = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let fail = |at: &Path, error: io::Error| Source::file(at).error(error.into());
    // A pipe such as /dev/stdin is a link that cannot be walked.
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => {}
        Ok(_) => return (vec![path.to_owned()], Vec::new()),
        Err(error) => return (Vec::new(), vec![fail(path, error)]),
    }
    let (mut files, mut unreadable) = (Vec::new(), Vec::new());
    for entry in WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown)
    {
        match entry {
            Ok(entry) => files.extend((!entry.file_type().is_dir()).then(|| entry.into_path())),
            // A broken link must not fail the whole folder. It is listed, and fails when it is read.
            Err(error) => match error.path().filter(|path| path.is_symlink() && !path.exists()) {
                Some(link) => files.extend((!is_hidden(link)).then(|| link.to_owned())),
                None if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
                None => {
                    let at = error.path().unwrap_or(path).to_owned();
                    unreadable.push(fail(
                        &at,
                        error
                            .into_io_error()
                            .unwrap_or(io::Error::other("it links to a folder that holds it")),
                    ));
                }
            },
        }
    }
    (files, unreadable)
}

/// A reader that adds the number of bytes it reads to a shared counter.
struct Counted(Stream, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read(buffer)?;
        self.1.fetch_add(bytes as u64, Ordering::Relaxed);
        Ok(bytes)
    }
}
