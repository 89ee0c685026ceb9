//! The core of gradlo: tensors, the graph, transformations, StableHLO, devices and trees.
//!
//! Programs use it through the `gradlo` crate. The other gradlo crates build on [`layout`],
//! [`functional`], [`bytes`] and [`machine`].

mod autodiff;
pub mod bytes;
mod cache;
mod dtype;
mod error;
pub mod functional;
mod graph;
mod hosts;
mod jit;
mod kernel;
pub mod machine;
mod mesh;
mod ops;
mod profile;
mod random;
mod runtime;
mod shape;
mod system;
mod tensor;
mod transform;
pub mod tree;
mod weights;

pub use autodiff::{Loss, Pullback, grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use gradlo_macros::Tree;
pub use graph::find_nans;
pub use half::{bf16, f16};
pub use hosts::{barrier, process_allgather, process_broadcast, without_deadline};
pub use jit::{Compiled, Cost, Jit, Spec, jit, layout, signature};
pub use kernel::{Kernel, KernelCall};
pub use mesh::Mesh;
pub use ops::{
    At, Collectives, ConvOptions, Ellipsis, Indices, Interpolation, NewAxis, Operand, PadMode,
    Padding, Side, Sizes, Step, Triangle, axis_index, einsum,
};
pub use profile::{Profile, ProfileRow, profile};
pub use random::Rng;
pub use runtime::{
    Device, Options, Platform, Runtime, device_count, devices, init, local_device_count,
    local_devices, process_count, process_index,
};
pub use shape::{Axes, KeepDims};
pub use tensor::{LocalShard, Tensor, Values};
pub use transform::{
    ByPath, MapAxes, cond, custom_jvp, custom_vjp, eval_shape, remat, scan, scan_reverse, vmap,
    vmap_along, while_loop,
};
pub use tree::{Borrowed, Param, Select, Tree};
pub use weights::Weights;

/// What the exported macros expand to.
#[doc(hidden)]
pub mod __private {
    pub use inventory::submit;

    pub use crate::runtime::TestDevices;
}
