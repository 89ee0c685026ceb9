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
    Axes, Borrowed, Collectives, Compiled, DType, Device, Element, Error, ErrorKind, Jit, KeepDims,
    Loss, Mesh, Operand, Options, Param, Pullback, Result, Rng, Runtime, Sizes, Tensor, Tree,
    Values, axis_index, device_count, devices, grad, init, jit, jvp, local_device_count,
    local_devices, process_count, process_index, signature, test_devices, tree, value_and_grad,
    vjp,
};
pub use gradlo_distributed::{pmap, replicate};
#[doc(inline)]
pub use {gradlo_datasets as datasets, gradlo_nn as nn, gradlo_optim as optim};

/// What most programs need: `use gradlo::prelude::*;`.
pub mod prelude {
    pub use crate::datasets::{Batch, Dataset, Loader, Mnist};
    pub use crate::nn::{Linear, cross_entropy};
    pub use crate::optim::{Optimizer, sgd};
    pub use crate::{
        Collectives, DType, Jit, KeepDims, Mesh, Options, Param, Rng, Tensor, Tree, axis_index,
        grad, jit, jvp, pmap, replicate, value_and_grad, vjp,
    };
}

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/guide.md"))]
struct Manual;
