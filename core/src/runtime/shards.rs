//! A tensor's buffers on this process's devices of a mesh.

use std::sync::Arc;

use gradlo_pjrt::{Buffer, HostMemory};
use xxhash_rust::xxh3::xxh3_64;

use super::Sharding;
use crate::profile::{Kind, Timed};
use crate::shape::Type;
use crate::{Error, Result};

/// One buffer for each local device of the mesh, in its order.
#[derive(Clone)]
pub(crate) struct Shards {
    pub sharding: Sharding,
    pub buffers: Arc<[Buffer]>,
    pub origin: Origin,
}

/// What the processes of a mesh compare before a run. Within one process it is empty.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// It is the same in all processes if they mean the same values: the checksum of those that
    /// each had whole, or else a name for the run or the batch that they come from.
    pub name: u64,
    /// If each process gave its own parts, and others hold them too: their numbers and checksums.
    pub parts: Option<Arc<[(usize, u64)]>>,
}

impl Shards {
    pub fn upload(memory: &HostMemory, whole: &Type, sharding: &Sharding) -> Result<Self> {
        let bytes = &(**memory).as_ref()[..whole.bytes()];
        let name = if sharding.mesh.spans_processes() { xxh3_64(bytes) } else { 0 };
        let origin = Origin { name, parts: None };
        Self::filled(whole, sharding, origin, |replica| match &sharding.runs(whole, replica)[..] {
            [run] => (memory.clone(), run.start),
            runs => {
                let runs: Vec<_> = runs.iter().map(|run| &bytes[run.clone()]).collect();
                (Arc::new(runs.concat()) as HostMemory, 0)
            }
        })
    }

    /// From this process's own parts, which lie one after another.
    pub fn upload_local(
        memory: &HostMemory,
        whole: &Type,
        sharding: &Sharding,
        name: u64,
    ) -> Result<Self> {
        let (parts, len) = (sharding.local_parts(), sharding.local(whole).bytes());
        let checksum = |(at, &part)| (part, xxh3_64(&(**memory).as_ref()[at * len..][..len]));
        let checksums = || parts.iter().enumerate().map(checksum).collect();
        let origin = Origin { name, parts: sharding.is_part_shared_by_processes().then(checksums) };
        Self::filled(whole, sharding, origin, |replica| {
            (memory.clone(), len * parts.partition_point(|&part| part < sharding.part(replica)))
        })
    }

    /// `source` gives the memory of a replica's part, and where in it that starts.
    fn filled(
        whole: &Type,
        sharding: &Sharding,
        origin: Origin,
        source: impl Fn(usize) -> (HostMemory, usize),
    ) -> Result<Self> {
        let _span =
            tracing::debug_span!("transfer", to = "device", bytes = whole.bytes()).entered();
        let _timed = Timed::start(Kind::Host, || "copying to a device".into());
        let part = sharding.local(whole);
        let buffers = sharding.mesh.local_replicas().iter().map(|&replica| {
            let ((memory, offset), device) = (source(replica), sharding.mesh.devices()[replica]);
            device.client().upload(memory, offset, part.dtype.pjrt(), &part.shape, device.raw)
        });
        let failed = |error| Error::run(format!("cannot put {whole} on a device: {error}"));
        let buffers = buffers.collect::<Result<_, _>>().map_err(failed)?;
        Ok(Self { sharding: sharding.clone(), buffers, origin })
    }

    pub fn wait(&self) -> Result<()> {
        self.buffers.iter().try_for_each(|buffer| buffer.ready()?.wait()).map_err(run_failed)
    }

    /// Copies the whole tensor to `target`.
    pub fn download(&self, whole: &Type, target: &mut [u8]) -> Result<()> {
        let mut missing = vec![true; self.sharding.parts()];
        self.download_some(whole, target, |replica| {
            std::mem::replace(&mut missing[self.sharding.part(replica)], false)
        })
    }

    /// Copies the parts of the chosen local replicas to their places in `target`.
    pub fn download_some(
        &self,
        whole: &Type,
        target: &mut [u8],
        mut is_chosen: impl FnMut(usize) -> bool,
    ) -> Result<()> {
        let _span = tracing::debug_span!("transfer", to = "host", bytes = whole.bytes()).entered();
        let _timed = Timed::start(Kind::Copy, || "copying to the host".into());
        let local = self.sharding.mesh.local_replicas().iter().zip(&*self.buffers);
        for (&replica, buffer) in local.filter(|(replica, _)| is_chosen(**replica)) {
            let runs = self.sharding.runs(whole, replica);
            if let [run] = &runs[..] {
                buffer.download(&mut target[run.clone()]).map_err(run_failed)?;
                continue;
            }
            let mut part = vec![0; runs.len() * runs[0].len()];
            buffer.download(&mut part).map_err(run_failed)?;
            let pieces = part.chunks(runs[0].len()).zip(runs);
            pieces.for_each(|(piece, run)| target[run].copy_from_slice(piece));
        }
        Ok(())
    }

    pub fn is_unshared(&self) -> bool {
        Arc::strong_count(&self.buffers) == 1
    }

    pub fn were_donated(&self) -> bool {
        self.buffers.iter().any(Buffer::is_donated)
    }
}

pub(crate) fn run_failed(error: gradlo_pjrt::Error) -> Error {
    Error::run(format!("the run failed: {error}"))
}
