//! Deep learning in Rust with JAX's model of computation: tensors, transformations that compose,
//! and one program for any number of devices. It compiles through StableHLO and PJRT.
//!
//! ```
//! use gradlo::prelude::*;
//!
//! #[derive(Tree)]
//! struct State { model: Linear, optimizer: Optimizer<Linear> }
//!
//! fn train_step(state: &mut State, x: Tensor, labels: Tensor) -> Tensor {
//!     let (loss, grads) = value_and_grad(&state.model, |model| {
//!         cross_entropy(&model.forward(&x), &labels).mean()
//!     });
//!     state.optimizer.update(&mut state.model, grads.pmean());
//!     loss.pmean()
//! }
//!
//! fn main() -> gradlo::Result<()> {
//!     let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(8))?);
//!     let mut rng = Rng::new(0);
//!     let model = Linear::new(&mut rng, 4, 4);
//!     let mut state = State { optimizer: Optimizer::new(&model, sgd(0.5).momentum(0.9)), model };
//!     let x = rng.normal([64, 4]);
//!     let step = replicate(&mesh, train_step);
//!     for _ in 0..50 {
//!         step.call(&mut state, &x, x.argmax(-1))?;
//!     }
//!     assert!(step.call(&mut state, &x, x.argmax(-1))?.item::<f32>()? < 0.2);
//!     Ok(())
//! }
//! ```

pub use gradlo_core::{
    At, Axes, Borrowed, ByPath, Collectives, Compiled, ConvOptions, Cost, DType, Device, Element,
    Ellipsis, Error, ErrorKind, Indices, Interpolation, Jit, KeepDims, Kernel, KernelCall,
    LocalShard, Loss, MapAxes, Mesh, NewAxis, Operand, Options, PadMode, Padding, Param, Platform,
    Profile, ProfileRow, Pullback, Result, Rng, Runtime, Select, Side, Sizes, Spec, Step, Tensor,
    Tree, Triangle, Values, Weights, axis_index, barrier, bf16, cond, custom_jvp, custom_vjp,
    device_count, devices, einsum, eval_shape, f16, find_nans, grad, hessian, init, jacfwd, jacrev,
    jit, jvp, local_device_count, local_devices, process_allgather, process_broadcast,
    process_count, process_index, profile, remat, scan, scan_reverse, signature, test_devices,
    tree, value_and_grad, vjp, vmap, vmap_along, while_loop, without_deadline,
};
pub use gradlo_distributed::{fully_shard, pmap, replicate, shard_map};
#[doc(inline)]
pub use {
    gradlo_datasets as datasets, gradlo_models as models, gradlo_nn as nn, gradlo_optim as optim,
    gradlo_train as train,
};

/// What most programs need: `use gradlo::prelude::*;`.
pub mod prelude {
    pub use crate::datasets::{Batch, Dataset, Loader, Mnist};
    pub use crate::models::{LanguageModel, Pretrained};
    pub use crate::nn::{Activations, Linear, Mode, Recurrent, cross_entropy};
    pub use crate::optim::{Optimizer, Schedule, adam, adamw, sgd};
    pub use crate::{
        Collectives, DType, Ellipsis, Jit, KeepDims, Mesh, NewAxis, Options, Param, Rng, Select,
        Spec, Step, Tensor, Tree, Weights, axis_index, cond, custom_jvp, custom_vjp, einsum,
        eval_shape, fully_shard, grad, hessian, jacfwd, jacrev, jit, jvp, pmap, remat, replicate,
        scan, scan_reverse, shard_map, value_and_grad, vjp, vmap, vmap_along, while_loop,
    };
}

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/install.md")]
#[doc = include_str!("../docs/from-jax-and-pytorch.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/transformations.md")]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/optimizers.md")]
#[doc = include_str!("../docs/data.md")]
#[doc = include_str!("../docs/checkpoints.md")]
#[doc = include_str!("../docs/hosts.md")]
#[doc = include_str!("../docs/debugging.md")]
#[doc = include_str!("../docs/kernels.md")]
struct Manual;
