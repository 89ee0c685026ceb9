//! Brings a tensor's values to the devices that a program runs on.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Data, Tensor};
use crate::Result;
use crate::cache::lock;
use crate::runtime::{Sharding, Shards};

impl Tensor {
    /// The values as `sharding` lays them out. A copy made for this lives as long as the tensor,
    /// so weights that are passed to every call travel once.
    pub(crate) fn shards(&self, sharding: &Sharding) -> Result<Cow<'_, Shards>> {
        if let Data::Device(shards) = self.data()
            && shards.sharding.serves(sharding)
        {
            return Ok(Cow::Borrowed(shards));
        }
        let copies = &self.resolved().0.copies;
        if let Some(copy) = lock(copies).iter().find(|copy| copy.sharding.serves(sharding)) {
            return Ok(Cow::Owned(copy.clone()));
        }
        let copy = Shards::upload(&self.to_host()?.memory, self.ty(), sharding)?;
        lock(copies).push(copy.clone());
        Ok(Cow::Owned(copy))
    }

    /// Whether it lies as `sharding` says, or this process can lay it out so.
    pub(crate) fn can_lie_as(&self, sharding: &Sharding) -> bool {
        matches!(self.data(), Data::Device(shards) if shards.sharding.serves(sharding))
            || self.is_whole_here()
    }

    /// An equal tensor that lives as `sharding` says.
    pub(crate) fn placed(&self, sharding: &Sharding) -> Result<Self> {
        Ok(Self::from_parts(self.ty().clone(), Data::Device(self.shards(sharding)?.into_owned())))
    }

    /// Whether a program on `sharding` may overwrite the buffers, since nothing else can see them.
    pub(crate) fn is_sole_owner(&self, sharding: &Sharding) -> bool {
        let Data::Device(shards) = &self.0.data else { return false };
        // Weak references come first: one could become a clone between the two counts.
        Arc::weak_count(&self.0) == 0
            && !self.has_clones()
            && shards.is_unshared()
            && shards.sharding.serves(sharding)
            && shards.buffers.len() == sharding.mesh.local_replicas().len()
    }

    /// Whether a run that then failed has taken the buffers.
    pub(crate) fn was_donated(&self) -> bool {
        matches!(&self.0.data, Data::Device(shards) if shards.were_donated())
    }
}
