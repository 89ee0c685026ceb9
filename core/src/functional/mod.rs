//! What layers, losses and optimizers build on, beyond the public operations.

mod devices;

pub use devices::{BatchDevices, Shard, rng_for, sum_over_rows};

use crate::error::OrPanic;
use crate::graph::{self, Fusion, fused};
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
