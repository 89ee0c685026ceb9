//! A tensor's buffers on the devices of a mesh.

use std::sync::Arc;

use gradlo_pjrt::{Buffer, HostMemory};

use super::Sharding;
use crate::shape::Type;
use crate::{Error, Result};

/// One buffer for each device of the mesh, in its order.
#[derive(Clone)]
pub(crate) struct Shards {
    pub sharding: Sharding,
    pub buffers: Arc<[Buffer]>,
}

impl Shards {
    pub fn upload(memory: &HostMemory, whole: &Type, sharding: &Sharding) -> Result<Self> {
        let _span =
            tracing::debug_span!("transfer", to = "device", bytes = whole.bytes()).entered();
        let part = sharding.local(whole);
        let buffers = sharding.mesh.devices().iter().enumerate().map(|(replica, device)| {
            let (memory, offset) = match &sharding.runs(whole, replica)[..] {
                [run] => (memory.clone(), run.start),
                runs => {
                    let runs: Vec<_> =
                        runs.iter().map(|run| &(**memory).as_ref()[run.clone()]).collect();
                    (Arc::new(runs.concat()) as HostMemory, 0)
                }
            };
            device.client().upload(memory, offset, part.dtype.pjrt(), &part.shape, device.raw)
        });
        let failed = |error| Error::run(format!("cannot put {whole} on a device: {error}"));
        Ok(Self {
            sharding: sharding.clone(),
            buffers: buffers.collect::<Result<_, _>>().map_err(failed)?,
        })
    }

    pub fn wait(&self) -> Result<()> {
        self.buffers.iter().try_for_each(|buffer| buffer.ready()?.wait()).map_err(run_failed)
    }

    /// Copies the whole tensor to `target`.
    pub fn download(&self, whole: &Type, target: &mut [u8]) -> Result<()> {
        let _span = tracing::debug_span!("transfer", to = "host", bytes = whole.bytes()).entered();
        for replica in
            (0..self.buffers.len()).filter(|&at| self.sharding.is_first_with_its_part(at))
        {
            let (buffer, runs) = (&self.buffers[replica], self.sharding.runs(whole, replica));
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

pub(super) fn run_failed(error: gradlo_pjrt::Error) -> Error {
    Error::run(format!("the run failed: {error}"))
}
