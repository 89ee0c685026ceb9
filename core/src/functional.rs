//! What layers, losses and optimizers build on, beyond the public operations.

use crate::error::OrPanic;
use crate::graph::{self, Fusion, fused};
use crate::mesh::AxisSet;
use crate::ops::{self, Fixed};
pub use crate::ops::{
    Attend, cross_entropy, dense, dense_transposed, gelu_tanh, moments, normalized, normalized_by,
    rescaled, silu,
};
use crate::tensor::Data;
use crate::{Param, Tensor, Tree};

/// Evaluates a block as one program outside `jit`, with all that it assigns. Unlike a closure, a
/// block lets panics keep the user's line.
#[doc(hidden)]
#[macro_export]
macro_rules! one_program {
    ($result:expr) => {{
        let program = $crate::functional::OneProgram::open();
        let result = $result;
        program.close();
        result
    }};
}

#[doc(hidden)]
pub struct OneProgram(Fusion, graph::SiteGuard);

impl OneProgram {
    #[track_caller]
    pub fn open() -> Self {
        Self(Fusion::open_remembering(), graph::SiteGuard::caller())
    }

    #[track_caller]
    pub fn close(self) {
        let Self(fusion, _site) = self;
        fusion.close_all();
    }
}

/// A tensor's dtype and shape, as messages show them: `f32[2, 3]`.
pub fn type_of(x: &Tensor) -> impl std::fmt::Display {
    x.ty().to_string()
}

/// How two trees differ in structure, shapes or dtypes, if they do.
pub fn check_alike<T: Tree>(a: &T, b: &T) -> Result<(), String> {
    crate::tree::check_alike(a, b)
}

/// A tree like `like` that holds these tensors, one for each of its own.
pub fn refilled<T: Tree>(like: &T, tensors: Vec<Tensor>) -> T {
    crate::tree::refilled(like, tensors)
}

/// A number that a parameter shares with its clones, and so with itself inside a transformation.
pub fn identity(param: &Param) -> u64 {
    param.id().0
}

/// Half-precision floats as f32, and other tensors as they are.
#[track_caller]
pub fn widened(x: &Tensor) -> Tensor {
    x.widened_float()
}

/// The rows of `table` at `ids`. Unlike in [`Tensor::take`], a negative one is out of range.
#[track_caller]
pub fn rows(operation: &str, table: &Tensor, ids: &Tensor) -> Tensor {
    let len = table.shape()[0];
    ids.ty().check_integer().and_then(|()| ops::check_labels(ids, len)).or_panic(operation);
    fused!({
        let ids = if ids.dtype().size() < 4 { ids.cast(crate::DType::I32) } else { ids.clone() };
        table.take(&ids.less(Fixed(0)).select(Fixed(len as u64), &ids), 0)
    })
}

/// Checks that labels which are on the host are `ignored`, or within `0..classes`.
#[track_caller]
pub fn check_labels(operation: &str, labels: &Tensor, classes: usize, ignored: Option<i32>) {
    ops::check_labels_but(labels, classes, ignored.map(i128::from)).or_panic(operation);
}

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

/// The job, if the runtime has started and joined one.
pub fn joined_job() -> Option<&'static gradlo_job::Job> {
    crate::Runtime::started()?.job()
}

/// A number that is the same in all processes whose tensors are the same. There is none in a
/// process that holds no part of the tensor.
pub fn own_checksum(x: &Tensor) -> crate::Result<Option<u64>> {
    match x.data() {
        Data::Device(shards) if shards.buffers.is_empty() => Ok(None),
        Data::Device(shards) if shards.sharding.mesh.spans_processes() => {
            Ok(Some(shards.origin.name))
        }
        _ => Ok(Some(xxhash_rust::xxh3::xxh3_64(x.to_host()?.bytes()))),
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
