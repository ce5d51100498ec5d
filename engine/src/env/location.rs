//! Where an archive or a shared log is, and the errors of using it.

use std::path::PathBuf;
use std::{fmt, io};

use object_store::path::Path;

/// The location of an archive. It parses from a path, `file:///path` or `s3://bucket/prefix`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Location {
    /// A folder on the local file system.
    Folder(PathBuf),
    /// An S3 bucket, and a key prefix within it.
    S3(String, String),
}

impl std::str::FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HOW: &str = "give a folder or s3://bucket/prefix, with the endpoint and keys in AWS_ variables";
        match text.split_once("://") {
            None if !text.is_empty() && !text.to_ascii_lowercase().starts_with("s3:") => {
                Ok(Self::Folder(text.into()))
            }
            Some(("file", path)) if path.starts_with('/') => Ok(Self::Folder(path.into())),
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
                let is_valid =
                    !bucket.is_empty() && bucket.chars().all(is_plain) && Path::parse(prefix).is_ok();
                is_valid.then(|| Self::S3(bucket.into(), prefix.trim_matches('/').into())).ok_or(HOW)
            }
            _ => Err(HOW),
        }
    }
}

impl Location {
    /// Returns the location with this name under this one.
    pub(crate) fn join(&self, name: &str) -> Self {
        match self {
            Self::Folder(path) => Self::Folder(path.join(name)),
            Self::S3(bucket, prefix) => {
                Self::S3(bucket.clone(), format!("{prefix}/{name}").trim_matches('/').into())
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3(bucket, prefix) => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// The reason why an archive cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    /// The archive is on S3, and no environment variable names a source of credentials.
    #[error(
        "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an instance's role"
    )]
    NoCredentials,
    /// Only one of the two variables of a source of S3 credentials is set. The text names the one that is missing.
    #[error("the S3 credentials lack {0}; set it, or unset the variable that goes with it")]
    HalfCredentials(&'static str),
    /// The object store refused a request or could not be reached.
    #[error(
        "{0}; check the location and its free space, and for S3 AWS_ENDPOINT, AWS_ALLOW_HTTP and the keys"
    )]
    Store(#[from] object_store::Error),
    /// A request timed out after this many seconds.
    #[error("no answer within {0} s")]
    Silent(u64),
    /// A local I/O operation failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Encoding a Parquet file failed, which indicates a bug.
    #[error("Parquet could not be written: {0}")]
    Parquet(#[from] parquet::errors::ParquetError),
    /// A file is corrupt, or is not in a format that this release reads.
    #[error(
        "{path} cannot be read: {what}; put it back from a backup, or from an earlier version in the bucket"
    )]
    Damaged {
        /// The file's path: relative to the archive, or as given if the file was read on its own.
        path: String,
        /// A description of the damage.
        what: String,
    },
    /// Files are missing from the archive. The text says which epoch or events could not be found.
    #[error("it lacks {0}; put the missing files back, or name the archive that has them")]
    Incomplete(String),
    /// The archive does not belong to this data folder.
    #[error("{0}")]
    Foreign(String),
    /// This folder has lost the shared log that it had.
    #[error("the folder {} no longer has this log; mount it, or put it back", .0.display())]
    Unmounted(std::path::PathBuf),
    /// The archive belongs to a shared log, whose writer may now be another server.
    #[error("this server may no longer be the shared log's writer")]
    Fenced,
}

impl ArchiveError {
    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Store(object_store::Error::NotFound { .. }))
    }
}
