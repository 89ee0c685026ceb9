//! Makes sure that all processes of a mesh run the same program on the same values.
//!
//! Before each run they compare a fingerprint in the store. It covers the program and the
//! [`Origin`](super::shards::Origin) of each input, so no value on a device is read for it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use gradlo_job::Job;
use xxhash_rust::xxh3::Xxh3;

use super::{Sharding, Shards};
use crate::graph::{Graph, Target};
use crate::{Error, Mesh, Result};

pub(crate) struct Pact {
    /// The function, such as `replicate at main.rs:12`.
    label: String,
    program: u64,
    /// For each input, whether it is the process's own, as an argument of `pmap` is.
    is_own: Vec<bool>,
    /// The path and type of each input.
    pub inputs: Vec<String>,
}

/// A hash that is the same in all processes.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = Xxh3::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Pact {
    /// There is none for a mesh within one process.
    pub fn new(
        graph: &Graph,
        (mesh, shardings): (&Mesh, &[Sharding]),
        describe: impl FnOnce() -> (String, Vec<String>),
    ) -> Option<Self> {
        if !mesh.spans_processes() {
            return None;
        }
        // This text is the same on any host, whatever its devices and its cores.
        let neutral = Target {
            mesh: mesh.clone(),
            has_kernels: false,
            may_call_users: false,
            is_bridged: false,
        };
        let (module, (label, inputs)) = (graph.clone().lower(&neutral, &[]), describe());
        let cuts: Vec<_> = shardings.iter().map(|sharding| &sharding.cuts).collect();
        let is_own = shardings.iter().map(|sharding| !sharding.mesh.spans_processes()).collect();
        Some(Self { label, is_own, program: fingerprint((module.program(), mesh, cuts)), inputs })
    }

    /// Returns a name for this run. All processes get the same one, or the same error.
    pub fn keep(&self, job: &'static Job, mesh: &Mesh, inputs: &[&Shards]) -> Result<u64> {
        let (members, mut parts) = (mesh.processes(), Vec::new());
        for (at, shards) in inputs.iter().enumerate().filter(|(at, _)| !self.is_own[*at]) {
            let own = shards.origin.parts.iter().flat_map(|parts| parts.iter());
            parts.extend(own.map(|&(part, checksum)| ((at, part), checksum)));
        }
        let names: Vec<_> = inputs
            .iter()
            .zip(&self.is_own)
            .map(|(shards, &is_own)| if is_own { 0 } else { shards.origin.name })
            .collect();
        let own = (fingerprint((self.program, &names)), parts);
        let all = job.meet(members, &self.label, &own).map_err(Error::run)?;
        if let Some(other) = all.iter().position(|theirs| theirs.0 != all[0].0) {
            // Only the two that differ have anything to say.
            let is_asked = [members[0], members[other]].contains(&job.index());
            let own = is_asked.then(|| (self.program, self.inputs.clone(), names));
            let all = job.meet(members, &self.label, &own).map_err(Error::run)?;
            let pair = [0, other].map(|at| (members[at], all[at].clone().unwrap_or_default()));
            return Err(Error::usage(difference(pair)));
        }
        let mut seen = HashMap::new();
        for (process, (_, parts)) in members.iter().zip(&all) {
            for &(key @ (input, _), checksum) in parts {
                let (first, theirs) = *seen.entry(key).or_insert((process, checksum));
                if theirs != checksum {
                    return Err(Error::usage(format!(
                        "processes {first} and {process} hold the same rows of {}, and have given \
                         them different values. Give each process the rows that Mesh::local_rows \
                         names",
                        self.inputs[input]
                    )));
                }
            }
        }
        Ok(fingerprint((members, job.meetings(members))))
    }
}

/// The program, the inputs, and the names of their values.
type Details = (u64, Vec<String>, Vec<u64>);

fn difference([(first, ours), (second, theirs)]: [(usize, Details); 2]) -> String {
    if let Some((one, other)) = ours.1.iter().zip(&theirs.1).find(|(one, other)| one != other) {
        return format!(
            "process {second} passes {other}, where process {first} passes {one}. All must pass \
             the same shapes"
        );
    }
    let differing = ours.1.iter().zip(ours.2.iter().zip(&theirs.2)).find(|(_, (a, b))| a != b);
    match differing.filter(|_| ours.0 == theirs.0) {
        Some((input, _)) => format!(
            "{input} has other values on process {second} than on process {first}, or they got it \
             in different ways. Give all the same seeds and checkpoint, or use gradlo::process_broadcast. \
             If it is each process's own share of a batch, join those with Mesh::shard_local"
        ),
        None => format!(
            "process {second} has traced another program than process {first}. All must run the \
             same build, with the same settings"
        ),
    }
}
