//! A tensor's buffers on the devices of a mesh.

use std::sync::Arc;

use gradlo_pjrt::{Buffer, HostMemory};

use crate::shape::Type;
use crate::{Error, Mesh, Result, Tensor};

/// How a tensor lies on a mesh.
#[derive(Clone)]
pub(crate) struct Sharding {
    pub mesh: Mesh,
    /// Whether each device has its own part of the first axis. If not, each has all.
    pub split: bool,
}

impl Sharding {
    fn parts(&self) -> usize {
        if self.split { self.mesh.size() } else { 1 }
    }

    /// Checks that the tensor at `path` can be laid out so.
    pub fn check(&self, tensor: &Tensor, path: &str) -> Result<()> {
        let devices = self.parts();
        match tensor.shape().first() {
            Some(rows) if !rows.is_multiple_of(devices) => Err(Error::usage(format!(
                "a batch of {rows} does not divide among {devices} devices, in {}. Use a multiple \
                 of {devices}, or pad the batch and mask the padding",
                crate::tree::describe(path, tensor)
            ))),
            _ => Ok(()),
        }
    }

    /// The type of one device's part.
    pub fn local(&self, whole: &Type) -> Type {
        let mut part = whole.clone();
        part.shape.iter_mut().take(1).for_each(|rows| *rows /= self.parts());
        part
    }

    /// The type of all parts together, as it is outside the mesh.
    pub fn global(&self, part: &Type) -> Type {
        let mut whole = Type::new(part.dtype, &part.shape);
        whole.shape.iter_mut().take(1).for_each(|rows| *rows *= self.parts());
        whole
    }

    /// Whether the first buffers of this layout are those that `wanted` needs.
    pub fn serves(&self, wanted: &Self) -> bool {
        self.parts() == wanted.parts()
            && (self.mesh == wanted.mesh || self.mesh.devices().starts_with(wanted.mesh.devices()))
    }
}

/// One buffer for each device of the mesh, in its order.
#[derive(Clone)]
pub(crate) struct Shards {
    pub sharding: Sharding,
    pub buffers: Arc<[Buffer]>,
}

impl Shards {
    pub fn upload(memory: &HostMemory, whole: &Type, sharding: &Sharding) -> Result<Self> {
        let part = sharding.local(whole);
        let buffers = sharding.mesh.devices().iter().enumerate().map(|(index, device)| {
            let offset = index % sharding.parts() * part.bytes();
            device.client().upload(
                memory.clone(),
                offset,
                part.dtype.pjrt(),
                &part.shape,
                device.raw,
            )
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
    pub fn download(&self, target: &mut [u8]) -> Result<()> {
        let parts = target.chunks_mut((target.len() / self.sharding.parts()).max(1));
        self.buffers
            .iter()
            .zip(parts)
            .try_for_each(|(buffer, part)| buffer.download(part))
            .map_err(run_failed)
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
