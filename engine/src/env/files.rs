//! Helpers for the files of a data folder: versioned preambles, atomic and durable creation, and the folder's lock.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::current::current;
use super::fs::{self, File, Mode};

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
        let kind = if let FileError::Io { cause, .. } = &error { cause.kind() } else { io::ErrorKind::Other };
        Self::new(kind, error)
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
    for path in fs::list(folder).map_err(FileError::at(folder))? {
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
    let file = File::open(&draft, Mode::Replace)?;
    file.write_at(bytes, 0)?;
    file.sync()?;
    current().files.rename(&draft, path).map(|()| file)
}

/// Creates a folder and its missing parents, and makes their names durable.
pub(crate) fn create_folder(folder: &Path) -> Result<(), FileError> {
    if let Some(parent) = folder.parent().filter(|it| !it.as_os_str().is_empty() && !fs::exists(it)) {
        create_folder(parent)?;
    }
    current().files.create_folder(folder).map_err(FileError::at(folder))?;
    fs::sync_folder(&folder.join("..")).map_err(FileError::at(folder))
}

/// The lock on a data folder, which is released when it is dropped or the process ends, even by a crash.
///
/// The lock's file holds its own identity, such as its inode number. A copy of the folder therefore holds a wrong one,
/// which shows that it may be a restored backup.
pub(crate) struct FolderLock(File, PathBuf);

impl FolderLock {
    /// Locks a folder that exists.
    pub(crate) fn take(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join("lock");
        let file = File::open(&path, Mode::Update).map_err(FileError::at(&path))?;
        let is_ours = file.try_lock().map_err(FileError::at(&path))?;
        if is_ours { Ok(Self(file, path)) } else { Err(FileError::Locked(folder.to_owned())) }
    }

    /// Returns whether the folder has been copied or restored since [`Self::adopt`] was last called.
    pub(crate) fn is_copy(&self) -> Result<bool, FileError> {
        let (recorded, actual) = self.identities().map_err(FileError::at(&self.1))?;
        Ok(!recorded.is_empty() && recorded != actual)
    }

    /// Records that this folder is the original from now on.
    pub(crate) fn adopt(&self) -> Result<(), FileError> {
        let written = self.identities().and_then(|(_, actual)| {
            self.0.write_at(&actual, 0)?;
            self.0.sync()
        });
        match written {
            // A server must be able to start on a full disk. The next start tries again.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => Ok(()),
            written => written.map_err(FileError::at(&self.1)),
        }
    }

    /// Returns the identity that the file holds, and the one that it has, which is padded to a fixed length.
    fn identities(&self) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let mut recorded = Vec::new();
        self.0.reader(0).read_to_end(&mut recorded)?;
        Ok((recorded, format!("{:48}\n", self.0.identity()?).into_bytes()))
    }
}
