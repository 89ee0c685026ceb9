//! Makes sure that all processes of a mesh run the same program on the same values.
//!
//! A call's fingerprint covers its program, and the values that each process has brought to it. For
//! a new one the processes meet and compare. One that they have agreed on goes into the job's
//! ledger, which costs no round trip.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex};

use gradlo_job::Job;
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::Xxh3;

use super::Sharding;
use super::shards::{Origin, Shards};
use crate::cache::lock;
use crate::graph::{Graph, Target};
use crate::{Error, Mesh, Result};

/// The fingerprints that each set of processes has agreed on. All of them forget at the same call.
static AGREED: LazyLock<Mutex<FxHashMap<Vec<usize>, FxHashSet<u64>>>> =
    LazyLock::new(Mutex::default);
const REMEMBERED: usize = 1 << 12;

pub(crate) struct Pact {
    /// The function, such as `replicate at main.rs:12`.
    label: Arc<str>,
    program: u64,
    /// The path and type of each input.
    inputs: Vec<String>,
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
        let neutral = Target { mesh: mesh.clone(), kernel_threads: None, is_bridged: false };
        let (mut hasher, (label, inputs)) = (Xxh3::new(), describe());
        (graph.clone().lower(&neutral, &[]).program(), mesh).hash(&mut hasher);
        shardings.iter().for_each(|sharding| sharding.cuts.hash(&mut hasher));
        Some(Self { label: label.into(), program: hasher.finish(), inputs })
    }

    /// All processes get the same error, if any.
    pub fn keep(&self, job: &'static Job, mesh: &Mesh, inputs: &[&Shards]) -> Result<()> {
        let (members, mut parts) = (mesh.processes(), Vec::new());
        let mut checksum = |(at, shards): (usize, &&Shards)| match &shards.origin {
            Origin::Trusted => 0,
            Origin::Whole(checksum) => *checksum,
            Origin::Parts(own) => {
                parts.extend(own.iter().map(|&(part, checksum)| ((at, part), checksum)));
                1
            }
        };
        let (checksums, mut hasher) =
            (Vec::from_iter(inputs.iter().enumerate().map(&mut checksum)), Xxh3::new());
        (self.program, &checksums).hash(&mut hasher);
        let (fingerprint, mut agreed) = (hasher.finish(), lock(&AGREED));
        if parts.is_empty() && agreed.get(members).is_some_and(|all| all.contains(&fingerprint)) {
            job.enter(members, fingerprint, self.label.clone());
            return Ok(());
        }
        let all = job.meet(members, &self.label, &(fingerprint, parts)).map_err(Error::run)?;
        if let Some(other) = all.iter().position(|theirs| theirs.0 != all[0].0) {
            // Only the two that differ have anything to say.
            let is_asked = [members[0], members[other]].contains(&job.index());
            let own = is_asked.then(|| (self.program, self.inputs.clone(), checksums));
            let all = job.meet(members, &self.label, &own).map_err(Error::run)?;
            let pair = [0, other].map(|at| (members[at], all[at].clone().unwrap_or_default()));
            return Err(Error::usage(difference(pair)));
        }
        let mut seen = HashMap::new();
        for (process, &(key, checksum)) in members
            .iter()
            .zip(&all)
            .flat_map(|(at, (_, parts))| parts.iter().map(move |part| (at, part)))
        {
            let (first, theirs) = *seen.entry(key).or_insert((process, checksum));
            if theirs != checksum {
                return Err(Error::usage(format!(
                    "processes {first} and {process} hold the same rows of {}, and have given \
                     them different values. Give each process the rows that Mesh::local_rows names",
                    self.inputs[key.0]
                )));
            }
        }
        let known = agreed.entry(members.into()).or_default();
        if known.len() == REMEMBERED {
            known.clear();
        }
        known.insert(fingerprint);
        Ok(())
    }
}

/// The program, the inputs and their checksums.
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
            "{input} has other values on process {second} than on process {first}. Start all from \
             the same seed or checkpoint, or use gradlo::broadcast. If it is each process's own \
             share of a batch, join those with Mesh::shard_local"
        ),
        None => format!(
            "process {second} has traced another program than process {first}. All must run the \
             same build, with the same settings"
        ),
    }
}
