//! Uploads checkpoints to the shared log's store, deletes old ones, and downloads the latest.
//!
//! A checkpoint's files are stored in pieces, under the writer's term. Its manifest is written last, and commits it. A
//! writer deletes only the pieces of its own term and of earlier ones, so a former writer cannot harm a later one's.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::SharedLogError;
use super::object::{pack, unpack};
use super::store::Store;
use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, create_folder};

const MANIFESTS: &str = "checkpoints";
const PIECES: &str = "pieces";
/// The most bytes in one piece, which is held in memory while it is transferred.
const PIECE_BYTES: u64 = 8 << 20;

/// A file in a manifest.
#[derive(Clone, Serialize, Deserialize)]
struct StoredFile {
    /// The path in the data folder.
    path: PathBuf,
    /// The name, the size and the CRC-32 of each piece.
    pieces: Vec<(String, u64, u32)>,
}

/// Uploads the checkpoints of one term.
pub(crate) struct Uploader {
    term: u64,
    pieces: u64,
    /// The files of this term that are in the store, by their path and size.
    stored: BTreeMap<(PathBuf, u64), StoredFile>,
    /// The files of the next manifest.
    files: Vec<StoredFile>,
}

impl Uploader {
    pub(crate) fn new(term: u64) -> Self {
        Self { term, pieces: 0, stored: BTreeMap::new(), files: Vec::new() }
    }

    /// Starts a manifest.
    pub(crate) fn begin(&mut self) {
        self.files.clear();
    }

    /// Adds a file to the manifest. It is not uploaded again if it `is_fixed`, so that its path and size imply its bytes.
    pub(crate) fn add(
        &mut self,
        store: &Store,
        (path, size_bytes): (&Path, u64),
        is_fixed: bool,
        reader: &mut dyn Read,
    ) -> io::Result<()> {
        let key = (path.to_owned(), size_bytes);
        if !is_fixed || !self.stored.contains_key(&key) {
            let mut file = StoredFile { path: path.to_owned(), pieces: Vec::new() };
            for start in (0..size_bytes).step_by(PIECE_BYTES as usize) {
                let mut bytes = vec![0; PIECE_BYTES.min(size_bytes - start) as usize];
                reader.read_exact(&mut bytes)?;
                self.pieces += 1;
                let name = format!("{PIECES}/{:020}-{:010}", self.term, self.pieces);
                file.pieces.push((name.clone(), bytes.len() as u64, crc32fast::hash(&bytes)));
                store.objects.put(&name, bytes).map_err(io::Error::other)?;
            }
            self.stored.insert(key.clone(), file);
        }
        self.files.push(self.stored[&key].clone());
        Ok(())
    }

    /// Writes the manifest as that of `epoch`, which must not be before the term. Deletes every checkpoint but this and
    /// the one before, which a server may be downloading, and returns the epoch of the older one.
    pub(crate) fn commit(&mut self, store: &Store, epoch: u64) -> Result<u64, SharedLogError> {
        store
            .objects
            .put(&format!("{MANIFESTS}/{epoch:020}-{:020}", self.term), pack(&self.files, &[]).into())?;
        let mut old = store.numbered(MANIFESTS)?;
        old.retain(|(other, _)| *other <= epoch);
        let (kept, mut needed) = (old.split_off(old.len().saturating_sub(2)), BTreeSet::new());
        store.objects.delete_all(old.into_iter().map(|(_, path)| path).collect())?;
        for (_, path) in &kept {
            needed.extend(manifest(store, path)?.into_iter().flat_map(|it| it.pieces).map(|(name, ..)| name));
        }
        self.stored.retain(|_, file| file.pieces.iter().all(|(name, ..)| needed.contains(name)));
        let pieces = store.numbered(PIECES)?.into_iter().filter(|(term, _)| *term <= self.term);
        store.objects.delete_all(pieces.map(|(_, name)| name).filter(|it| !needed.contains(it)).collect())?;
        Ok(kept.first().map_or(0, |(epoch, _)| *epoch))
    }
}

fn manifest(store: &Store, path: &str) -> Result<Vec<StoredFile>, SharedLogError> {
    Ok(unpack(path, &store.objects.read_whole(path)?)?.0)
}

/// Writes the files of the latest checkpoint into the data folder, once `make_room` has been called. Returns its epoch,
/// or `None` if the store has no checkpoint.
pub(crate) fn download(
    store: &Store,
    folder: &Path,
    make_room: impl FnOnce() -> Result<(), FileError>,
) -> Result<Option<u64>, SharedLogError> {
    let Some((epoch, path)) = store.numbered(MANIFESTS)?.pop() else { return Ok(None) };
    let (files, mut folders) = (manifest(store, &path)?, BTreeSet::new());
    let size_bytes: u64 = files.iter().flat_map(|file| &file.pieces).map(|(_, size, _)| size).sum();
    tracing::info!(epoch, size_bytes, "downloading the shared log's checkpoint");
    make_room()?;
    for StoredFile { path, pieces } in files {
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(io::Error::other(format!("a checkpoint names the file {}", path.display())).into());
        }
        let path = folder.join(path);
        if let Some(parent) = path.parent().filter(|parent| folders.insert(parent.to_path_buf())) {
            create_folder(parent)?;
        }
        let mut file = File::open(&path, Mode::Replace).map_err(FileError::at(&path))?;
        for (name, _, checksum) in pieces {
            let bytes = store.objects.read_whole(&name)?;
            if crc32fast::hash(&bytes) != checksum {
                let cure = "put it back from an earlier version in the bucket, or restart the writer, which uploads anew";
                return Err(io::Error::other(format!("the checksum of {name} does not match; {cure}")).into());
            }
            file.write_all(&bytes).map_err(FileError::at(&path))?;
        }
        file.sync().map_err(FileError::at(&path))?;
    }
    folders.iter().try_for_each(|it| fs::sync_folder(it).map_err(FileError::at(it)))?;
    Ok(Some(epoch))
}
