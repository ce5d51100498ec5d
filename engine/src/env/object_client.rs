//! A blocking client for a real object store, which is a local folder or an S3 bucket.

use std::future::Future;
use std::ops::Range;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStoreExt, PutMode};
use tokio::runtime::Runtime;
use walkdir::WalkDir;

use super::interfaces::ObjectStore;
use super::location::{ArchiveError, Location};

/// The timeout of one request. It allows for a file of 64 MiB at a few hundred KiB a second.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);

/// An object store, with a runtime of its own on which each call blocks.
pub(super) struct Client {
    store: Box<dyn object_store::ObjectStore>,
    runtime: Runtime,
}

impl Client {
    pub(super) fn open(location: &Location) -> Result<Self, ArchiveError> {
        let store: Box<dyn object_store::ObjectStore> = match location {
            Location::Folder(path) => {
                super::files::create_folder(path).map_err(io::Error::from)?;
                Box::new(
                    LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true),
                )
            }
            Location::S3(bucket, prefix) => open_s3(bucket, prefix)?,
        };
        Ok(Self { store, runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()? })
    }

    fn run<T>(
        &self,
        timeout: Duration,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, ArchiveError> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(timeout, request).await });
        Ok(outcome.map_err(|_| ArchiveError::Silent(timeout.as_secs()))??)
    }
}

impl ObjectStore for Client {
    fn put(&self, path: &str, bytes: Vec<u8>, timeout: Duration) -> Result<(), ArchiveError> {
        self.run(timeout, self.store.put(&path.into(), bytes.into())).map(drop)
    }

    fn get(&self, path: &str, range: Range<u64>, timeout: Duration) -> Result<Bytes, ArchiveError> {
        self.run(timeout, self.store.get_range(&path.into(), range))
    }

    fn create(&self, path: &str, bytes: Bytes, timeout: Duration) -> Result<bool, ArchiveError> {
        match self.run(timeout, self.store.put_opts(&path.into(), bytes.into(), PutMode::Create.into())) {
            Err(ArchiveError::Store(object_store::Error::AlreadyExists { .. })) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    fn get_whole(&self, path: &str, timeout: Duration) -> Result<Bytes, ArchiveError> {
        self.run(timeout, async { self.store.get(&path.into()).await?.bytes().await })
    }

    fn delete(&self, path: &str, timeout: Duration) -> Result<(), ArchiveError> {
        self.run(timeout, self.store.delete(&path.into()))
    }

    fn list(&self, folder: &str, timeout: Duration) -> Result<Vec<(String, u64)>, ArchiveError> {
        let (_context, mut all) = (self.runtime.enter(), Vec::new());
        let mut objects = self.store.list(Some(&folder.into()));
        while let Some(object) = self.run(timeout, objects.try_next())? {
            all.push((object.location.into(), object.size));
        }
        Ok(all)
    }
}

/// Checks that the variables name one whole source of credentials. Otherwise the client would go on to ask the cloud's
/// instance metadata address, which hangs outside that cloud and inside it may give another identity than was meant.
#[cfg(feature = "s3")]
fn check_credentials(is_set: impl Fn(&str) -> bool) -> Result<(), ArchiveError> {
    const SOURCES: [&[&str]; 5] = [
        &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
        &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
        &["AWS_METADATA_ENDPOINT"],
    ];
    // The client tries the sources in this order.
    let source = SOURCES.iter().find(|names| names.iter().any(|name| is_set(name)));
    let missing = source.ok_or(ArchiveError::NoCredentials)?.iter().find(|name| !is_set(name));
    missing.map_or(Ok(()), |name| Err(ArchiveError::HalfCredentials(name)))
}

#[cfg(feature = "s3")]
fn open_s3(bucket: &str, prefix: &str) -> Result<Box<dyn object_store::ObjectStore>, ArchiveError> {
    use object_store::RetryConfig;
    use object_store::aws::AmazonS3Builder;
    use object_store::path::Path;
    use object_store::prefix::PrefixStore;

    check_credentials(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))?;
    #[expect(deprecated, reason = "it builds in seconds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Retry only briefly here: the callers retry for much longer, and report the error while they do.
    let retry = RetryConfig { max_retries: 2, ..RetryConfig::default() };
    let timeout = object_store::aws::AmazonS3ConfigKey::Client(object_store::ClientConfigKey::Timeout);
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    // Objects are deleted one at a time, and some stores lack the bulk request that the client would use even so.
    let builder = builder.with_disable_bulk_delete(true);
    // Every object has checksums of its own, so a signature over its bytes would only cost time.
    let builder = builder.with_unsigned_payload(true);
    let store = builder.with_config(timeout, format!("{}s", TIMEOUT.as_secs())).build()?;
    Ok(Box::new(PrefixStore::new(store, Path::parse(prefix).map_err(io::Error::other)?)))
}

#[cfg(not(feature = "s3"))]
fn open_s3(_bucket: &str, _prefix: &str) -> Result<Box<dyn object_store::ObjectStore>, ArchiveError> {
    Err(io::Error::other("this build has no S3; build it with --features s3").into())
}

/// Deletes the partial uploads that a crash left in a local archive. The store's listings omit these files, but other
/// readers, such as Spark, would read them.
pub(super) fn delete_drafts(folder: &std::path::Path) -> io::Result<()> {
    for entry in WalkDir::new(folder) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.file_name().to_string_lossy().contains(".parquet#") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
