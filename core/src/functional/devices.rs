//! What layers and optimizers must know of the other devices: who has the rest of a batch or of a
//! parameter.

use crate::mesh::AxisSet;
use crate::{Param, Tensor, graph, ops};

/// The devices that hold other parts of the batch than this one.
#[derive(Clone, Copy, Debug)]
pub struct BatchDevices(AxisSet);

impl BatchDevices {
    /// Those on which `x` differs.
    pub fn of(x: &Tensor) -> Self {
        Self(graph::scope().map_or(AxisSet::NONE, |scope| scope.batch_axes & x.ty().varying))
    }

    /// Only those that have the same `weight`. The others have other channels, or another model.
    #[must_use]
    pub fn sharing(self, weight: &Tensor) -> Self {
        Self(self.0 - weight.ty().varying)
    }

    /// How many there are, with this one.
    pub fn count(self) -> usize {
        graph::scope().map_or(1, |scope| scope.mesh.count(self.0))
    }

    /// The mean of floats over them.
    #[track_caller]
    pub fn mean(self, x: &Tensor) -> Tensor {
        x.widen(self.0).mean_across(self.0)
    }
}

/// A generator whose draws also differ between devices that have the same part of the batch and
/// different `parts`, such as other heads. It is `None` if there are no such devices.
#[track_caller]
pub fn rng_for(rng: &mut crate::Rng, parts: &[&Tensor]) -> Option<crate::Rng> {
    let scope = graph::scope()?;
    let axes = parts.iter().map(|x| x.ty().varying).collect::<AxisSet>() - scope.batch_axes;
    (scope.mesh.count(axes) > 1).then(|| rng.split().fold_in(ops::device_index(axes)))
}

/// If a weight's rows are split over devices, what adds up their products with it.
pub fn sum_over_rows(weight: &Param) -> Option<impl Fn(&Tensor) -> Tensor> {
    let scope = graph::scope()?;
    let (_, _, over) = scope.cuts_of(weight.id(), weight).find(|cut| cut.0 + 2 == weight.ndim())?;
    Some(move |products: &Tensor| products.all_reduce(over))
}

/// How a parameter is split over the devices. Its methods take tensors of the parameter's shape.
#[derive(Clone, Debug)]
pub struct Shard {
    /// The axis, a shard's size along it, and the mesh axes that cut it.
    cuts: Vec<(usize, usize, AxisSet)>,
    whole: Vec<usize>,
}

impl Shard {
    /// Outside `shard_map`, every parameter is whole.
    pub fn of(param: &Param) -> Self {
        let mut shard = Self { cuts: Vec::new(), whole: param.shape().into() };
        let Some(scope) = graph::scope() else { return shard };
        for (axis, len, over) in scope.cuts_of(param.id(), param) {
            shard.cuts.push((axis, len, over));
            shard.whole[axis] *= scope.mesh.count(over);
        }
        shard
    }

    /// Whether it is split at all.
    pub fn is_split(&self) -> bool {
        !self.cuts.is_empty()
    }

    /// The shape of the whole parameter.
    pub fn whole_shape(&self) -> &[usize] {
        &self.whole
    }

    /// The sum of all elements of all shards.
    pub fn sum(&self, x: &Tensor) -> Tensor {
        x.sum().widen(self.axes()).all_reduce(self.axes())
    }

    /// The mean over the shards of floats of any shape.
    pub fn mean_across(&self, x: &Tensor) -> Tensor {
        x.widen(self.axes()).mean_across(self.axes())
    }

    fn axes(&self) -> AxisSet {
        self.cuts.iter().map(|&(_, _, over)| over).collect()
    }

    /// All shards, joined.
    pub fn gather(&self, x: &Tensor) -> Tensor {
        self.cuts.iter().fold(x.clone(), |x, &(axis, _, over)| x.gathered(over, axis))
    }

    /// This device's shard of a whole tensor.
    pub fn own_part(&self, whole: &Tensor) -> Tensor {
        self.cuts.iter().fold(whole.clone(), |x, &(axis, _, over)| x.own_part((axis, over)))
    }
}
