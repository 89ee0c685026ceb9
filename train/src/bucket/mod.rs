//! Checkpoints in Google Cloud Storage and in S3.

mod lease;

use std::path::Path as LocalPath;
use std::sync::{Arc, LazyLock, mpsc};

use futures_util::TryStreamExt;
use gradlo_core::bytes::{unreadable, unwritable};
use gradlo_core::{Error, ErrorKind, Result};
use lease::Lease;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, ObjectStore, ObjectStoreExt, PutPayload, RetryConfig, WriteMultipart,
};
use tokio::runtime::{Builder, Runtime};

use crate::Storage;

/// A larger file is sent in parts of this size, [`AT_ONCE`] at a time.
const PART: usize = 16 << 20;
const AT_ONCE: usize = 8;
const LOCK: &str = ".lock";

/// A folder in a bucket as a [`Storage`]: `gs://bucket/folder` or `s3://bucket/folder`.
///
/// Credentials come from the `GOOGLE_*` or `AWS_*` variables, or else from the machine's service
/// account. Its lock is a lease, so a run that follows a killed one waits 12 seconds for it.
#[derive(Debug)]
pub(crate) struct Bucket {
    address: String,
    store: Arc<dyn ObjectStore>,
    folder: Path,
    lease: Option<Lease>,
}

impl Bucket {
    /// The bucket must exist.
    pub fn new(address: &str) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Usage, format!("cannot open {address}: {cause}"))
        };
        let (scheme, rest) = address.split_once("://").unwrap_or_default();
        let (bucket, folder) = rest.split_once('/').unwrap_or((rest, ""));
        let is_bucket = gradlo_core::bytes::is_plain(bucket, "-._");
        #[allow(deprecated, reason = "the default provider is a large C library to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Plain HTTP is used only where the user names such an endpoint.
        let settings = [(ClientConfigKey::AllowHttp, "true"), (ClientConfigKey::Timeout, "4m")];
        let store = |retry: RetryConfig| {
            let store = match &scheme.to_lowercase()[..] {
                "s3" if is_bucket => (settings.into_iter())
                    .fold(AmazonS3Builder::from_env(), |builder, (key, value)| {
                        builder.with_config(AmazonS3ConfigKey::Client(key), value)
                    })
                    .with_bucket_name(bucket)
                    .with_retry(retry)
                    .build()
                    .map(|store| Arc::new(store) as Arc<dyn ObjectStore>),
                "gs" if is_bucket => (settings.into_iter())
                    .fold(GoogleCloudStorageBuilder::from_env(), |builder, (key, value)| {
                        builder.with_config(GoogleConfigKey::Client(key), value)
                    })
                    // Files are deleted one by one, for which it would use a second API.
                    .with_config(GoogleConfigKey::DisableBulkDelete, "true")
                    .with_bucket_name(bucket)
                    .with_retry(retry)
                    .build()
                    .map(|store| Arc::new(store) as _),
                _ => return Err(invalid(&"write it as gs://BUCKET/FOLDER or s3://BUCKET/FOLDER")),
            };
            store.map_err(|error| invalid(&error))
        };
        let (hasty, path) =
            (store(RetryConfig::default())?, Path::parse(folder).map_err(|error| invalid(&error))?);
        // A wrong address or key shows in seconds. Later, an outage of three minutes is sat out.
        let lock = path.clone().join(LOCK);
        wait(async move { if_found(hasty.get(&lock).await).map(drop) })
            .map_err(|error| unreadable(address.as_ref(), error))?;
        Ok(Self {
            address: address.trim_end_matches('/').into(),
            store: store(RetryConfig { max_retries: 1000, ..RetryConfig::default() })?,
            folder: path,
            lease: None,
        })
    }

    fn object(&self, name: &str) -> (Arc<dyn ObjectStore>, Path) {
        (self.store.clone(), name.split('/').fold(self.folder.clone(), Path::join))
    }

    fn shown(&self, name: &str) -> std::path::PathBuf {
        LocalPath::new(&self.address).join(name)
    }

    /// A holder of the lock changes nothing once it has lost that.
    fn change(
        &self,
        name: &str,
        work: impl Future<Output = Outcome<()>> + Send + 'static,
    ) -> Result<()> {
        let held = self.lease.iter().try_for_each(Lease::check);
        held.and_then(|()| wait(work)).map_err(|error| unwritable(&self.shown(name), error))
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

impl Storage for Bucket {
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let ((store, path), bytes) = (self.object(name), PutPayload::from(bytes.to_vec()));
        self.change(name, async move {
            if bytes.content_length() <= PART {
                return Ok(store.put(&path, bytes).await.map(drop)?);
            }
            let mut upload =
                WriteMultipart::new_with_chunk_size(store.put_multipart(&path).await?, PART);
            for mut rest in bytes {
                while !rest.is_empty() {
                    if let Err(error) = upload.wait_for_capacity(AT_ONCE).await {
                        // Parts that are left behind are billed.
                        let _ = upload.abort().await;
                        return Err(error.into());
                    }
                    upload.put(rest.split_to(PART.min(rest.len())));
                }
            }
            Ok(upload.finish().await.map(drop)?)
        })
    }

    fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let (store, path) = self.object(name);
        wait(async move {
            let Some(found) = if_found(store.get(&path).await)? else { return Ok(None) };
            Ok(Some(found.bytes().await?.into()))
        })
        .map_err(|error| unreadable(&self.shown(name), error))
    }

    fn list(&self) -> Result<Vec<String>> {
        let (store, folder) = (self.store.clone(), self.folder.clone());
        wait(async move {
            let all: Vec<_> = store.list(Some(&folder)).try_collect().await?;
            let names = all.iter().filter_map(|object| object.location.prefix_match(&folder));
            Ok(names.map(|parts| Path::from_iter(parts).into()).collect())
        })
        .map_err(|error| unreadable(self.address.as_ref(), error))
    }

    fn delete(&self, name: &str) -> Result<()> {
        let (store, path) = self.object(name);
        self.change(name, async move { if_found(store.delete(&path).await).map(drop) })
    }

    fn lock(&mut self) -> Result<()> {
        let (store, path) = self.object(LOCK);
        let lease = Lease::take(store, path);
        self.lease = Some(lease.map_err(|error| unwritable(self.address.as_ref(), error))?);
        Ok(())
    }
}

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    let runtime = builder.worker_threads(4).thread_name("gradlo-bucket").enable_all().build();
    runtime.expect("the system has no more threads")
});

/// Unlike `block_on`, this also works for a caller that is inside a runtime of its own.
fn wait<T: Send + 'static>(work: impl Future<Output = Outcome<T>> + Send + 'static) -> Outcome<T> {
    let (sender, outcome) = mpsc::channel();
    RUNTIME.spawn(async move { sender.send(work.await).is_ok() });
    outcome.recv()?
}

fn if_found<T>(result: object_store::Result<T>) -> Outcome<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}
