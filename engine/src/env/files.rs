//! Helpers for the files of a data folder: versioned preambles, atomic and durable creation, and the folder's lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The length of a [`Format`]'s preamble: 12 magic bytes and a 32-bit version.
pub(crate) const PREAMBLE_BYTES: u64 = 16;

/// The reason why a data folder, or a file in it, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// An operation on a file or folder failed.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A file is damaged or missing, so continuing would give wrong counts.
    #[error("{}: corrupt at offset {offset}: {what}; {cure}", path.display())]
    Corrupt {
        /// The damaged file.
        path: PathBuf,
        /// The byte offset at which the damaged part starts.
        offset: u64,
        /// A description of the damage.
        what: String,
        /// Advice to the operator on how to recover.
        cure: &'static str,
    },
    /// Another process holds the lock on this data folder.
    #[error("{}: the data folder is locked by another clicktally; stop that one, or use another folder", .0.display())]
    Locked(PathBuf),
    /// A file is in a format version that this release cannot read, because a later release wrote it.
    #[error("{}: {name} format {version} is newer than this release reads; upgrade clicktally", path.display())]
    Version {
        /// The unreadable file.
        path: PathBuf,
        /// The kind of file, such as `log` or `checkpoint`.
        name: &'static str,
        /// The format version that the file declares.
        version: u32,
    },
}

impl FileError {
    /// Returns a function, for `map_err`, that attaches `path` to an I/O error.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        Self::other(error)
    }
}

/// A file format, identified by the magic bytes and the version that start each of its files.
pub(crate) struct Format {
    pub(crate) name: &'static str,
    pub(crate) magic: &'static [u8; 12],
    pub(crate) version: u32,
    /// Advice to the operator on how to recover from a corrupt file of this format.
    pub(crate) cure: &'static str,
}

impl Format {
    pub(crate) fn preamble(&self) -> Vec<u8> {
        [&self.magic[..], &self.version.to_le_bytes()].concat()
    }

    /// Reads a preamble and returns its version. Fails unless it has this format's magic and this or an older version.
    pub(crate) fn check(&self, reader: impl io::Read, path: &Path) -> Result<u32, FileError> {
        let mut preamble = Vec::new();
        io::copy(&mut reader.take(PREAMBLE_BYTES), &mut preamble).map_err(FileError::at(path))?;
        match preamble.strip_prefix(self.magic).and_then(|it| it.try_into().ok()).map(u32::from_le_bytes) {
            Some(version) if (1..=self.version).contains(&version) => Ok(version),
            Some(version @ 1..) => {
                Err(FileError::Version { path: path.to_owned(), name: self.name, version })
            }
            _ => Err(self.corrupt(path, 0, format!("it does not start as a {} file does", self.name))),
        }
    }

    pub(crate) fn corrupt(&self, path: &Path, offset: u64, what: impl ToString) -> FileError {
        FileError::Corrupt { path: path.to_owned(), offset, what: what.to_string(), cure: self.cure }
    }
}

/// Returns the number and the path of each file in a folder that is named `<number>.<extension>`, sorted by number.
pub(crate) fn numbered(folder: &Path, extension: &str) -> Result<Vec<(u64, PathBuf)>, FileError> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(FileError::at(folder))? {
        let path = entry.map_err(FileError::at(folder))?.path();
        let number = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
        files.extend(number.filter(|_| path.extension() == Some(extension.as_ref())).map(|it| (it, path)));
    }
    files.sort();
    Ok(files)
}

/// Creates a file atomically, by syncing a temporary file and renaming it. The caller must sync the folder to make the
/// name durable.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let draft = path.with_file_name("next.tmp");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&draft, path).map(|()| file)
}

/// Creates a folder if it is missing, and syncs its parent so that its name is durable.
pub(crate) fn create_folder(folder: &Path) -> Result<(), FileError> {
    fs::create_dir_all(folder).and_then(|()| sync_folder(&folder.join(".."))).map_err(FileError::at(folder))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Creates a data folder if it is missing, and locks it for as long as the returned file is open. The operating system
/// releases the lock when the process ends, even after a crash.
pub(crate) fn lock_folder(folder: &Path) -> Result<File, FileError> {
    create_folder(folder)?;
    let path = folder.join("lock");
    let file = File::create(&path).map_err(FileError::at(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(FileError::Locked(folder.to_owned())),
        Err(TryLockError::Error(error)) => Err(FileError::at(&path)(error)),
    }
}
