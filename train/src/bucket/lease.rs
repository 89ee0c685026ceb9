//! The lock of a bucket. Its holder keeps rewriting an object, and whoever sees that stand still
//! may take it. So no clocks are compared, and a killed run leaves nothing to clear.

use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::{Outcome, RUNTIME, if_found, wait};
use crate::storage::IN_USE;

const RENEWAL: Duration = Duration::from_secs(3);
const EXPIRY: Duration = Duration::from_secs(12);

#[derive(Debug)]
pub(super) struct Lease {
    claim: Arc<Claim>,
    renewal: JoinHandle<()>,
}

/// The object holds its owner's random name, and a count.
#[derive(Debug)]
struct Claim {
    store: Arc<dyn ObjectStore>,
    path: Path,
    owner: String,
}

impl Lease {
    pub fn take(store: Arc<dyn ObjectStore>, path: Path) -> Outcome<Self> {
        let claim = Arc::new(Claim { store, path, owner: gradlo_job::Secret::generate() });
        let own = claim.clone();
        wait(async move { own.take().await })?;
        let own = claim.clone();
        let renewal = RUNTIME.spawn(async move {
            for count in 1.. {
                sleep(RENEWAL).await;
                if let Ok(version) = own.held().await {
                    let _ = own.write(count, PutMode::Update(version)).await;
                }
            }
        });
        Ok(Self { claim, renewal })
    }

    /// Fails if another run has taken it, as one may after this one was cut off.
    pub fn check(&self) -> Outcome<()> {
        let claim = self.claim.clone();
        wait(async move { claim.held().await.map(drop) })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
        let claim = self.claim.clone();
        let release = async move {
            claim.held().await?;
            Ok(claim.store.delete(&claim.path).await?)
        };
        let _ = wait(async move { tokio::time::timeout(RENEWAL, release).await? });
    }
}

impl Claim {
    async fn take(&self) -> Outcome<()> {
        let first = self.read().await?.map(|(text, _)| text);
        let start = Instant::now();
        let mode = loop {
            match self.read().await? {
                None => break PutMode::Create,
                Some((text, _)) if Some(&text) != first.as_ref() => return Err(IN_USE.into()),
                Some((_, version)) if start.elapsed() >= EXPIRY => break PutMode::Update(version),
                Some(_) => sleep(RENEWAL / 6).await,
            }
        };
        // A write that was sent twice fails, though its first try has won.
        match self.write(0, mode).await {
            Ok(()) | Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        self.held().await.map(drop)
    }

    async fn held(&self) -> Outcome<UpdateVersion> {
        match self.read().await? {
            Some((text, version)) if text.starts_with(self.owner.as_bytes()) => Ok(version),
            Some(_) => Err(IN_USE.into()),
            None => Err("its lock has been removed, so another run may have written there".into()),
        }
    }

    async fn read(&self) -> Outcome<Option<(Vec<u8>, UpdateVersion)>> {
        let Some(found) = if_found(self.store.get(&self.path).await)? else { return Ok(None) };
        let (e_tag, version) = (found.meta.e_tag.clone(), found.meta.version.clone());
        Ok(Some((found.bytes().await?.into(), UpdateVersion { e_tag, version })))
    }

    async fn write(&self, count: u64, mode: PutMode) -> Result<(), Error> {
        let text = format!("{} {count}", self.owner);
        self.store.put_opts(&self.path, text.into(), mode.into()).await.map(drop)
    }
}
