//! What all files in a data folder share: a preamble that names their format, and durable names.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The length of a [`Format`]'s preamble.
pub(crate) const PREAMBLE_BYTES: u64 = 16;

/// A file in a data folder that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// The system refused.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Going on would give wrong counts.
    #[error("{}: corrupt at offset {offset}: {what}; {cure}", path.display())]
    Corrupt {
        /// The file.
        path: PathBuf,
        /// Where the part at fault starts.
        offset: u64,
        /// What is wrong with it.
        what: String,
        /// What to do about it.
        cure: &'static str,
    },
    /// Another process has the folder.
    #[error("{}: the data folder is locked by another clicktally; stop that one, or use another folder", .0.display())]
    Locked(PathBuf),
    /// A later release wrote it.
    #[error("{}: {name} format {version} is newer than this release reads; upgrade clicktally", path.display())]
    Version {
        /// The file.
        path: PathBuf,
        /// What it is.
        name: &'static str,
        /// Its format.
        version: u32,
    },
}

impl FileError {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        Self::other(error)
    }
}

/// A sort of file.
pub(crate) struct Format {
    pub(crate) name: &'static str,
    pub(crate) magic: &'static [u8; 12],
    pub(crate) version: u32,
    /// What to do about one that is corrupt.
    pub(crate) cure: &'static str,
}

impl Format {
    pub(crate) fn preamble(&self) -> Vec<u8> {
        [&self.magic[..], &self.version.to_le_bytes()].concat()
    }

    /// Reads a preamble, checks that it is this format's in this version or an older one, and returns the version.
    pub(crate) fn check(&self, reader: impl io::Read, path: &Path) -> Result<u32, FileError> {
        let mut preamble = Vec::new();
        io::copy(&mut reader.take(PREAMBLE_BYTES), &mut preamble).map_err(FileError::at(path))?;
        match preamble.strip_prefix(self.magic).and_then(|it| it.try_into().ok()).map(u32::from_le_bytes) {
            Some(version) if (1..=self.version).contains(&version) => Ok(version),
            Some(version) => Err(FileError::Version { path: path.to_owned(), name: self.name, version }),
            None => Err(self.corrupt(path, 0, format!("it does not start as a {} file does", self.name))),
        }
    }

    pub(crate) fn corrupt(&self, path: &Path, offset: u64, what: impl ToString) -> FileError {
        FileError::Corrupt { path: path.to_owned(), offset, what: what.to_string(), cure: self.cure }
    }
}

/// The files in a folder that are named `<number>.<extension>`, in order.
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

/// Gives a file its name only with all its bytes. The name is durable once its folder is synced.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let draft = path.with_file_name("next.tmp");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&draft, path).map(|()| file)
}

/// Creates a folder if need be, and makes its name durable.
pub(crate) fn create_folder(folder: &Path) -> Result<(), FileError> {
    fs::create_dir_all(folder).and_then(|()| sync_folder(&folder.join(".."))).map_err(FileError::at(folder))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Creates a data folder if need be, and locks it. The system releases that when the process ends, however it ends.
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
