//! The parts of a tensor that this process holds.

use super::{Data, Host, Tensor};
use crate::runtime::run_failed;
use crate::{Device, Error, Result, Runtime};

/// The part of a tensor that one device of this process holds.
#[derive(Clone)]
pub struct LocalShard {
    tensor: Tensor,
    device: Device,
    start: Vec<usize>,
    is_first: bool,
    /// Which of the tensor's buffers it is.
    buffer: usize,
}

impl Tensor {
    /// The part on each device of this process. A tensor that is on no mesh is one part.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(2))?);
    /// let second = &mesh.shard(&Tensor::arange(6))?.local_shards()?[1];
    /// assert_eq!((second.start(), second.values()?.to_vec::<i32>()?), (&[3][..], vec![3, 4, 5]));
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    pub fn local_shards(&self) -> Result<Vec<LocalShard>> {
        let Data::Device(shards) = self.data() else {
            let (device, start) =
                (Runtime::get()?.default_mesh().devices()[0], vec![0; self.ndim()]);
            let whole =
                LocalShard { tensor: self.clone(), device, start, is_first: true, buffer: 0 };
            return self.wait_for_values().map(|()| vec![whole]);
        };
        let (sharding, mesh) = (&shards.sharding, &shards.sharding.mesh);
        let shard = |(buffer, &replica): (usize, &usize)| LocalShard {
            tensor: self.clone(),
            device: mesh.devices()[replica],
            start: sharding.start(self.ty(), replica),
            is_first: sharding.is_first_with_its_part(replica),
            buffer,
        };
        Ok(mesh.local_replicas().iter().enumerate().map(shard).collect())
    }

    /// Whether this process holds all of the tensor, and so can read it or compute with it outside
    /// its mesh. If not, [`crate::process_allgather`] brings it here.
    pub fn is_whole_here(&self) -> bool {
        self.size() == 0
            || !matches!(self.data(), Data::Device(shards) if !shards.sharding.is_all_local())
    }

    pub(super) fn check_whole_here(&self) -> Result<()> {
        if self.is_whole_here() {
            return Ok(());
        }
        Err(Error::usage(format!(
            "{} has parts on the devices of other processes. Have every process call \
             gradlo::process_allgather on it, or read this one's parts with local_shards",
            self.ty()
        )))
    }
}

impl LocalShard {
    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The index of its first element in the whole tensor.
    pub fn start(&self) -> &[usize] {
        &self.start
    }

    /// Whether no earlier device of the mesh, in any process, holds the same part.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Waits for its values, and copies them to the host.
    pub fn values(&self) -> Result<Tensor> {
        let Data::Device(shards) = self.tensor.data() else { return Ok(self.tensor.clone()) };
        let part = shards.sharding.local(self.tensor.ty());
        let (ty, buffer) = (self.tensor.ty().with_shape(&part.shape), &shards.buffers[self.buffer]);
        let host = Host::written(&ty, |bytes| buffer.download(bytes).map_err(run_failed))?;
        Ok(Tensor::from_parts(ty, Data::Host(host)))
    }
}

impl std::fmt::Debug for LocalShard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} from {:?} on {}", self.tensor.ty(), self.start, self.device)
    }
}
