//! One process's part of a checkpoint, as files that can be copied.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::checkpoint::{Checkpoint, Stamp};
use super::shared::{Committed, Shared};
use super::sstable::SsTable;
use crate::env::fs::{self, File, Mode};
use crate::env::{self, FileError};

/// The most bytes of an SSTable that are read at once.
pub(crate) const READ_BYTES: usize = 4 << 20;

/// A callback that takes a file's path, its size, and a reader of at least that many bytes.
pub(crate) type PutFile<'a> = dyn FnMut(&Path, u64, &mut dyn Read) -> io::Result<()> + 'a;

/// A function that fills a buffer from the SSTable with a given number, starting at a given offset.
pub(crate) type ReadAt = Box<dyn FnMut(u64, u64, &mut [u8]) -> io::Result<()>>;

/// The list of a part's files.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub(crate) stamp: Stamp,
    /// The bytes of the checkpoint file.
    pub(super) checkpoint: Vec<u8>,
    /// The size of each SSTable, by its number.
    pub(super) sizes: BTreeMap<u64, u64>,
}

/// A part on this machine or another. Its files are not deleted while it exists.
pub(crate) struct Part {
    pub(crate) contents: Contents,
    pub(crate) read_at: ReadAt,
}

impl Part {
    /// Returns the part with this stamp, if `folder` has it. Nothing else may change the folder meanwhile.
    pub(crate) fn in_folder(folder: &Path, stamp: Stamp) -> Result<Option<Self>, FileError> {
        let found = Checkpoint::all(folder)?.into_iter().find(|(_, it)| it.stamp == stamp);
        found.map(|(_, checkpoint)| Self::local(folder.to_owned(), &checkpoint, Vec::new())).transpose()
    }

    fn local(folder: PathBuf, checkpoint: &Checkpoint, held: Vec<Arc<SsTable>>) -> Result<Self, FileError> {
        let size = |&(_, number): &(_, u64)| {
            let path = SsTable::path(&folder, number);
            fs::size(&path).map(|size_bytes| (number, size_bytes)).map_err(FileError::at(&path))
        };
        let sizes = checkpoint.sstables.iter().map(size).collect::<Result<_, _>>()?;
        let read_at = move |number, offset, buffer: &mut [u8]| {
            // An SSTable's file is not deleted for as long as it is held.
            let (_held, path) = (&held, SsTable::path(&folder, number));
            let read = File::open(&path, Mode::Read).and_then(|file| file.reader(offset).read_exact(buffer));
            Ok(read.map_err(FileError::at(&path))?)
        };
        let contents = Contents { stamp: checkpoint.stamp, checkpoint: checkpoint.encode(), sizes };
        Ok(Self { contents, read_at: Box::new(read_at) })
    }

    /// Returns a reader of one SSTable. It reads nothing until it is used.
    pub(super) fn reader(&mut self, number: u64) -> impl Read {
        let size_bytes = self.contents.sizes.get(&number).copied().unwrap_or(0);
        let reader = SsTableReader { read_at: &mut self.read_at, number, offset: 0, size_bytes };
        BufReader::with_capacity(READ_BYTES.min(size_bytes as usize), reader)
    }

    /// Passes each file to `put`, with the path that it would have in `folder`. The checkpoint file comes last.
    pub(crate) fn copy(mut self, folder: &Path, put: &mut PutFile<'_>) -> io::Result<()> {
        for (number, size_bytes) in self.contents.sizes.clone() {
            put(&SsTable::path(folder, number), size_bytes, &mut self.reader(number))?;
        }
        let Contents { stamp, checkpoint, .. } = self.contents;
        put(&Checkpoint::path(folder, stamp.epoch), checkpoint.len() as u64, &mut &checkpoint[..])
    }
}

impl Shared {
    /// Returns this process's parts of the checkpoints that it keeps, newest first.
    pub(crate) fn parts(&self) -> Result<Vec<Part>, FileError> {
        let Committed { current, previous, sstables } = &*env::lock(&self.committed);
        let part = |checkpoint: &Checkpoint| {
            let held = checkpoint.sstables.iter().map(|(_, number)| Arc::clone(&sstables[number]));
            Part::local(self.folder.clone(), checkpoint, held.collect())
        };
        [current, previous].into_iter().filter(|it| it.stamp.epoch > 0).map(part).collect()
    }
}

struct SsTableReader<'a> {
    read_at: &'a mut ReadAt,
    number: u64,
    offset: u64,
    size_bytes: u64,
}

impl Read for SsTableReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(READ_BYTES).min((self.size_bytes - self.offset) as usize);
        (self.read_at)(self.number, self.offset, &mut buffer[..length])?;
        self.offset += length as u64;
        Ok(length)
    }
}
