//! Collectives between the CPU devices of a job. The devices of one process meet in its memory, and
//! the last to arrive makes one call of MPICH for all of them.

#![allow(unsafe_code)]

mod group;
mod library;
mod local;
pub(crate) mod pmi;
mod rendezvous;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex};

use group::Group;
pub use group::{Collective, Summand};
use library::Library;
pub use local::{LocalRun, Share};

use crate::{Job, Result, lock};

/// Device `d` belongs to process `d / devices_each`.
pub struct Network {
    job: &'static Job,
    library: &'static Library,
    devices_each: usize,
    groups: Mutex<HashMap<Vec<u32>, Arc<Group>>>,
}

impl Network {
    /// Loads MPICH from `path`. All processes call this together, and once.
    pub fn start(job: &'static Job, path: &Path, devices_each: usize) -> Result<Self> {
        let library = Library::start(job, path)?;
        Ok(Self { job, library, devices_each, groups: Mutex::default() })
    }

    /// Makes groups of devices ready for [`run`](Self::run). All their processes call this
    /// together, with the same list.
    pub fn prepare(&self, groups: &[Vec<u32>]) -> Result<()> {
        for devices in groups {
            let owners: Vec<_> =
                devices.iter().map(|&id| id as usize / self.devices_each).collect();
            if owners.contains(&self.job.index()) && !lock(&self.groups).contains_key(devices) {
                let group = Group::new(self.library, &owners, self.job.index())?;
                lock(&self.groups).insert(devices.clone(), Arc::new(group));
            }
        }
        Ok(())
    }

    /// The part of the device at `position` in a collective of `devices`, whose buffers all have
    /// the same sizes. Its thread must count as [busy](Job::busy). A failure ends the job.
    pub fn run(
        &self,
        collective: Collective,
        (devices, position): (&[u32], usize),
        input: &[u8],
        output: &mut [u8],
    ) {
        let _paused = self.job.paused();
        let group = lock(&self.groups).get(devices).expect("the group was prepared").clone();
        let lent = (vec![input], vec![output]);
        let joined = group.rendezvous.join(group.slot(position), lent, |all| {
            let (inputs, outputs): &mut (Vec<_>, Vec<_>) =
                &mut all.into_iter().map(|mut own| (own.0[0], own.1.remove(0))).unzip();
            let _blocked = self.job.blocked();
            let work = AssertUnwindSafe(|| group.perform(collective, inputs, outputs));
            if let Err(cause) = catch_unwind(work).unwrap_or(Err("a panic".into())) {
                self.job.fail(&format!("has failed in a collective: {cause}"));
                // No device may go on with what its buffer holds now.
                loop {
                    std::thread::park();
                }
            }
            self.job.note_progress();
        });
        joined.expect("a job is ended, never abandoned");
    }
}
