//! The smooth activations of transformers, as composites.

use std::f64::consts::FRAC_2_PI;
use std::sync::Arc;

use gradlo_kernels::Activation;
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::gradient::{Gradient, Reversible, by_definition};
use super::operand::Fixed;
use crate::Tensor;
use crate::autodiff::{Backward, Pull, Tangents};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, bind};
use crate::shape::Type;

/// The approximation of GELU by tanh, of each float.
#[track_caller]
pub fn gelu_tanh(x: &Tensor) -> Tensor {
    bind(Whole(Activation::GeluTanh), &[x])
}

/// `x · sigmoid(x)` of each float.
#[track_caller]
pub fn silu(x: &Tensor) -> Tensor {
    bind(Whole(Activation::Silu), &[x])
}

/// XLA fuses fewer elements with their neighbours at less cost.
const KERNEL_FROM: usize = 1 << 13;

impl Composite for Activation {
    fn name(&self) -> &'static str {
        if *self == Self::Silu { "silu" } else { "gelu_tanh" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        inputs[0].check_float().map(|()| smallvec![inputs[0].clone()])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let x = &inputs[0];
        let inner = || (x + x.powi(3) * Fixed(0.044715)) * Fixed(FRAC_2_PI.sqrt());
        smallvec![match self {
            Self::GeluTanh => x * Fixed(0.5) * (inner().tanh() + Fixed(1)),
            Self::Silu => x * x.sigmoid(),
        }]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Gradient::rule(*self, 1))
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        Some(smallvec![batch.bind(Whole(*self))])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let len = Some(results[0].len()).filter(|&len| len >= KERNEL_FROM)?;
        code.counted(8 * len, |code| {
            code.float_kernel(self.name(), *self, inputs, results, |activation, call| {
                activation.apply(call.output(), call.input(0), None, call.threads());
            })
        })
    }
}

impl Reversible for Activation {
    fn gradient(&self, pull: &Pull) -> Tangents {
        by_definition(self, pull)
    }

    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let len = Some(results[0].len()).filter(|&len| len >= KERNEL_FROM)?;
        let (name, inputs) = (format!("{}, gradient", self.name()), [inputs[0], inputs[2]]);
        code.counted(12 * len, |code| {
            code.float_kernel(&name, *self, &inputs, results, |activation, call| {
                activation.apply(call.output(), call.input(0), Some(call.input(1)), call.threads());
            })
        })
    }

    fn batch_gradient(&self, batch: &Batch, gradient: Whole<Gradient<Self>>) -> Option<Tensors> {
        Some(smallvec![batch.bind(gradient)])
    }
}
