//! The files in the data folder's `billing` folder. Each is a series of pages, to which pages are only appended.
//!
//! A replay writes the same bytes again, and the service's state holds a file's valid length. While the disk refuses a
//! page, the page stays in memory, where readers find it too.

use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use clicktally_dataflow::QueryError;
use clicktally_dataflow::format::encode;
use serde::Serialize;

use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, Format, PREAMBLE_BYTES, create_folder};
use crate::format::frame::{self, Frame, HEADER_BYTES};

const FORMAT: Format = Format {
    name: "statement",
    magic: b"clicktally-B",
    version: 2,
    cure: "move the folder `state` aside, and the next start writes this file anew if the archive and the log are whole; under raw retention they are not, so restore a backup instead",
};

/// Why a statement or an invoice cannot be made, written or read.
#[derive(Debug, thiserror::Error)]
pub enum BillingError {
    /// The counts cannot be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// A file of the `billing` folder is damaged.
    #[error(transparent)]
    File(#[from] FileError),
    /// Such a file, or a temporary one, cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The state of one file as of an epoch.
#[derive(Debug, Clone, Default)]
pub(crate) struct PageFile {
    name: String,
    /// The valid length of the file in bytes, which is where the next page goes.
    pub(crate) length: u64,
    /// The last bytes of that length, which are not durable yet.
    unwritten: Arc<Vec<u8>>,
}

impl PageFile {
    /// Returns the state of a file whose first `length` bytes are durable.
    pub(crate) fn new(name: &str, length: u64) -> Self {
        Self { name: name.to_owned(), length, unwritten: Arc::default() }
    }

    /// Returns whether all pages are durable.
    pub(crate) fn is_written(&self) -> bool {
        self.unwritten.is_empty()
    }

    /// Adds a page, which is still to be [written](Self::write).
    pub(super) fn append(&mut self, page: &impl Serialize) -> io::Result<()> {
        let (bytes, preamble) = (Arc::make_mut(&mut self.unwritten), FORMAT.preamble());
        let before = bytes.len();
        bytes.extend(preamble.iter().filter(|_| self.length == 0));
        let start = bytes.len();
        bytes.extend([0; HEADER_BYTES]);
        bytes.append(&mut encode(page));
        self.length += (bytes.len() - before) as u64;
        frame::write_header(&mut bytes[start..])
    }

    /// Makes the unwritten pages durable. This may be called again after an error.
    pub(crate) fn write(&mut self, data_folder: &Path) -> Result<(), FileError> {
        if self.is_written() {
            return Ok(());
        }
        let (folder, offset) = (data_folder.join("billing"), self.length - self.unwritten.len() as u64);
        let path = folder.join(&self.name);
        if offset == 0 {
            create_folder(&folder)?;
        }
        let file = File::open(&path, Mode::Update).map_err(FileError::at(&path))?;
        file.write_at(&self.unwritten, offset).and_then(|()| file.sync()).map_err(FileError::at(&path))?;
        if offset == 0 {
            fs::sync_folder(&folder).map_err(FileError::at(&folder))?;
        }
        self.unwritten = Arc::default();
        Ok(())
    }

    /// Decodes the pages from the one at `offset` on, and visits them until `visit` returns false.
    pub(super) fn read<T, E: From<BillingError>>(
        &self,
        data_folder: &Path,
        offset: u64,
        decode: impl Fn(&[u8]) -> io::Result<T>,
        mut visit: impl FnMut(T) -> Result<bool, E>,
    ) -> Result<(), E> {
        if self.length == 0 {
            return Ok(());
        }
        let (path, written_bytes) =
            (data_folder.join("billing").join(&self.name), self.length - self.unwritten.len() as u64);
        let opened = (written_bytes > 0).then(|| File::open(&path, Mode::Read)).transpose();
        let opened = opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => BillingError::from(FORMAT.corrupt(&path, 0, "it is missing")),
            _ => FileError::at(&path)(error).into(),
        })?;
        let reader_at = |offset: u64| {
            let written: Box<dyn Read> = match &opened {
                Some(file) => Box::new(file.reader(offset).take(written_bytes.saturating_sub(offset))),
                None => Box::new(io::empty()),
            };
            written.chain(&self.unwritten[offset.saturating_sub(written_bytes) as usize..])
        };
        FORMAT.check(reader_at(0), &path).map_err(BillingError::from)?;
        let (mut offset, mut payload) = (offset.max(PREAMBLE_BYTES), Vec::new());
        let mut file = BufReader::new(reader_at(offset));
        while offset < self.length {
            let corrupt = |why| BillingError::from(FORMAT.corrupt(&path, offset, why));
            if !matches!(frame::read(&mut file, &mut payload).map_err(BillingError::from)?, Frame::Whole) {
                return Err(corrupt("a checksum does not match").into());
            }
            if !visit(decode(&payload).map_err(|_| corrupt("a page cannot be decoded"))?)? {
                break;
            }
            offset += (HEADER_BYTES + payload.len()) as u64;
        }
        Ok(())
    }
}
