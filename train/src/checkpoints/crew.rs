//! The processes that write checkpoints together. Process 0 leads: it alone locks, commits and
//! deletes.

use gradlo_core::{Error, ErrorKind, Result};
use gradlo_job::Job;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Storage;

/// The default is one process alone.
#[derive(Clone, Default)]
pub(super) struct Crew {
    job: Option<&'static Job>,
    /// Where they meet, also from other threads.
    place: String,
}

impl Crew {
    /// Locks the storage, and checks that all processes see the same one.
    pub fn gather(storage: &mut dyn Storage) -> Result<Self> {
        // This joins the job, if the program has not done so yet.
        gradlo_core::process_count()?;
        let mut crew = Self { job: gradlo_core::functional::joined_job(), place: String::new() };
        let Some(job) = crew.job else { return storage.lock().map(|()| crew) };
        crew.place =
            crew.in_order("the opening of checkpoints", gradlo_job::Secret::generate())?.remove(0);
        let probe = format!(".probe-{}", &crew.place[..16]);
        crew.lead(|| storage.lock().and_then(|()| storage.put(&probe, b"")))?;
        let seen = crew.meet(storage.get(&probe).map(|found| found.is_some()));
        crew.lead(|| storage.delete(&probe))?;
        match seen?.iter().position(|&is_seen| !is_seen) {
            Some(blind) => Err(Error::new(
                ErrorKind::Io,
                format!(
                    "process {blind} (on {}) does not see what process 0 writes to {storage}. \
                     Checkpoints need a place that all hosts share",
                    job.hosts()[blind]
                ),
            )),
            None => Ok(crew),
        }
    }

    pub fn index(&self) -> usize {
        self.job.map_or(0, Job::index)
    }

    pub fn count(&self) -> usize {
        self.job.map_or(1, Job::count)
    }

    /// Starts the deadline anew, so that it covers one file and not all.
    pub fn note_progress(&self) {
        self.job.iter().for_each(|job| job.note_progress());
    }

    /// The value of each process, at a call that all make in the program's own order.
    pub fn in_order<T: Serialize + DeserializeOwned>(&self, label: &str, own: T) -> Result<Vec<T>> {
        match self.job {
            Some(job) => job.meet(&job.all(), label, &own).map_err(failed),
            None => Ok(vec![own]),
        }
    }

    /// The value of each process, or for all an error if any has one.
    pub fn meet<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        let Some(job) = self.job else { return own.map(|own| vec![own]) };
        let failure = own.as_ref().err().cloned();
        let all = job.meet_at(&self.place, &own.map_err(|error| error.to_string()));
        let theirs = |(process, outcome): (usize, Result<T, String>)| {
            outcome.map_err(|cause| {
                Error::new(ErrorKind::Io, format!("on process {process}, {cause}"))
            })
        };
        failure.map_or(Ok(()), Err)?;
        all.map_err(failed)?.into_iter().enumerate().map(theirs).collect()
    }

    /// Process 0 does the work, and all wait for its outcome.
    pub fn lead(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.meet(if self.index() == 0 { work() } else { Ok(()) }).map(drop)
    }
}

fn failed(cause: String) -> Error {
    Error::new(ErrorKind::Run, cause)
}
