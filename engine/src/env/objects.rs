//! A blocking client for the archive's object store, which is a local folder or an S3 bucket.

use std::future::Future;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, fs, io};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;
use walkdir::WalkDir;

/// The environment variables that select a source of S3 credentials. One must be set, because otherwise the client
/// would query the cloud's instance metadata address, and hang on a machine outside that cloud.
#[cfg(feature = "s3")]
const CREDENTIALS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
];
/// The timeout of one request. It allows for a file of 64 MiB at a few hundred KiB a second.
const TIMEOUT: Duration = Duration::from_secs(300);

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
            None if !text.is_empty() => Ok(Self::Folder(text.into())),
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

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3(bucket, prefix) => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// An object store, with a runtime of its own on which each call blocks.
pub(crate) struct Objects {
    store: Box<dyn ObjectStore>,
    runtime: Runtime,
    /// The timeout of each request.
    pub(crate) timeout: Duration,
}

impl Objects {
    /// Creates the client, and the folder of a local store. No request is sent, so the store may be unreachable.
    pub(crate) fn open(location: &Location) -> Result<Self, ArchiveError> {
        let store: Box<dyn ObjectStore> = match location {
            Location::Folder(path) => {
                super::files::create_folder(path).map_err(io::Error::from)?;
                Box::new(
                    LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true),
                )
            }
            Location::S3(bucket, prefix) => open_s3(bucket, prefix)?,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { store, runtime, timeout: TIMEOUT })
    }

    /// Writes an object atomically, and returns once it is durable.
    pub(crate) fn put(&self, path: &str, bytes: Vec<u8>) -> Result<(), ArchiveError> {
        self.run(self.store.put(&path.into(), bytes.into())).map(drop)
    }

    pub(crate) fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes, ArchiveError> {
        self.run(self.store.get_range(&path.into(), range))
    }

    /// Deletes an object. An object that is already missing is not an error.
    pub(crate) fn delete(&self, path: &str) -> Result<(), ArchiveError> {
        match self.run(self.store.delete(&path.into())) {
            Err(ArchiveError::Store(object_store::Error::NotFound { .. })) => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns the path and the size of each object under a folder, in no particular order.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, ArchiveError> {
        self.run(
            self.store.list(Some(&folder.into())).map_ok(|it| (it.location.into(), it.size)).try_collect(),
        )
    }

    fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T, ArchiveError> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(self.timeout, request).await });
        Ok(outcome.map_err(|_| ArchiveError::Silent(self.timeout.as_secs()))??)
    }
}

#[cfg(feature = "s3")]
fn open_s3(bucket: &str, prefix: &str) -> Result<Box<dyn ObjectStore>, ArchiveError> {
    use object_store::RetryConfig;
    use object_store::aws::AmazonS3Builder;
    use object_store::prefix::PrefixStore;

    if CREDENTIALS.iter().all(|name| std::env::var_os(name).is_none()) {
        return Err(ArchiveError::NoCredentials);
    }
    #[expect(deprecated, reason = "it builds in seconds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Retry only briefly here: the callers retry for much longer, and report the error while they do.
    let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    let timeout = object_store::aws::AmazonS3ConfigKey::Client(object_store::ClientConfigKey::Timeout);
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    let store = builder.with_config(timeout, format!("{}s", TIMEOUT.as_secs())).build()?;
    Ok(Box::new(PrefixStore::new(store, Path::parse(prefix).map_err(io::Error::other)?)))
}

#[cfg(not(feature = "s3"))]
fn open_s3(_bucket: &str, _prefix: &str) -> Result<Box<dyn ObjectStore>, ArchiveError> {
    Err(io::Error::other("this build has no S3; build it with --features s3").into())
}

/// Deletes the partial uploads that a crash left in a local archive. The store's listings omit these files, but other
/// readers, such as Spark, would read them.
pub(crate) fn delete_drafts(folder: &std::path::Path) -> io::Result<()> {
    for entry in WalkDir::new(folder) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.file_name().to_string_lossy().contains(".parquet#") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// The reason why an archive cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    /// The archive is on S3, and no environment variable names a source of credentials.
    #[error(
        "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an instance's role"
    )]
    NoCredentials,
    /// The object store refused a request or could not be reached.
    #[error("{0}; check the location, and for S3 AWS_ENDPOINT, AWS_ALLOW_HTTP and the keys")]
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
    #[error("{path} cannot be read: {what}")]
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
}
