//! Softmax and its logarithms, which do not overflow. Half-precision floats are computed in f32.

use std::sync::Arc;

use gradlo_kernels::Softmax;
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::gradient::{Gradient, Reversible, by_definition};
use super::operand::Fixed;
use super::reduce::{Reduction, reductions};
use crate::autodiff::{Backward, Pull, Tangents};
use crate::error::OrPanic;
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, bind, fused};
use crate::shape::Type;
use crate::{Axes, KeepDims, Tensor};

reductions! {
    /// log Σ eˣ over all elements, or −∞ if there are none. Booleans and integers give f32.
    logsumexp, logsumexp_along: |x, axes| {
        let (wide, dtype) = (x.to_float().widened_float(), x.dtype().as_float());
        let offset = offset(&wide, axes);
        let total = (wide - &offset).exp().reduce(Reduction::Sum, axes);
        (total.log() + offset.reshaped(total.shape())).cast(dtype)
    };
}

impl Tensor {
    /// eˣ / Σ eˣ along `axis`. To mask an element, make it −∞.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([1e4f32, 1e4, -1e4]).softmax(-1).to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Self {
        let at = self.ty().check_float().and_then(|()| self.ty().axis(axis)).or_panic("softmax");
        along(Softmax { is_log: false }, self, at)
    }

    /// The logarithm of [`Tensor::softmax`], which stays finite where that rounds to 0.
    #[must_use]
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Self {
        let at =
            self.ty().check_float().and_then(|()| self.ty().axis(axis)).or_panic("log_softmax");
        along(Softmax { is_log: true }, self, at)
    }
}

/// The largest element, with the axes kept. It cancels, and so needs no derivative.
#[track_caller]
fn largest(x: &Tensor, axes: &[usize]) -> Tensor {
    let reduction = if x.size() == 0 { Reduction::Sum } else { Reduction::Max };
    x.stop_gradient().reduce(reduction, axes).kept(x.ty(), axes, true)
}

#[track_caller]
pub(super) fn offset(x: &Tensor, axes: &[usize]) -> Tensor {
    let largest = largest(x, axes);
    largest.is_finite().select(&largest, Fixed(0))
}

/// The elements less their maximum, so that no exponential overflows.
#[track_caller]
pub(super) fn shifted(x: &Tensor, axis: usize) -> Tensor {
    x - largest(x, &[axis])
}

/// Along the last axis it is a composite.
#[track_caller]
fn along(softmax: Softmax, x: &Tensor, axis: usize) -> Tensor {
    if axis + 1 == x.ndim() { bind(Whole(softmax), &[x]) } else { fused!(define(softmax, x, axis)) }
}

#[track_caller]
fn define(softmax: Softmax, x: &Tensor, axis: usize) -> Tensor {
    let shifted = shifted(&x.widened_float(), axis);
    let exps = shifted.exp();
    let total = exps.sum_along(KeepDims(axis as isize));
    if softmax.is_log { shifted - total.log() } else { exps / total }.cast(x.dtype())
}

/// Shorter rows leave most of a vector empty.
fn has_kernel(x: &Type) -> bool {
    x.shape[x.rank() - 1] >= 8
}

impl Composite for Softmax {
    fn name(&self) -> &'static str {
        if self.is_log { "log_softmax" } else { "softmax" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[0].clone()])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        smallvec![define(*self, &inputs[0], inputs[0].ndim() - 1)]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Gradient::rule(*self, 1))
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        Some(smallvec![batch.bind(Whole(*self))])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let flops = has_kernel(&results[0]).then(|| 5 * results[0].len())?;
        code.counted(flops, |code| {
            code.float_kernel(self.name(), *self, inputs, results, |softmax, call| {
                softmax.forward(call.output(), call.input(0), call.width(0), call.threads());
            })
        })
    }
}

impl Reversible for Softmax {
    fn gradient(&self, pull: &Pull) -> Tangents {
        by_definition(self, pull)
    }

    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        // A result of half precision has too few bits to work from.
        let wins = has_kernel(&results[0]) && results[0].dtype == crate::DType::F32;
        let (name, flops) =
            (format!("{}, gradient", self.name()), wins.then(|| 4 * results[0].len())?);
        code.counted(flops, |code| {
            code.float_kernel(&name, *self, &inputs[1..], results, |softmax, call| {
                softmax.pull(
                    call.output(),
                    [call.input(0), call.input(1)],
                    call.width(0),
                    call.threads(),
                );
            })
        })
    }

    fn batch_gradient(&self, batch: &Batch, gradient: Whole<Gradient<Self>>) -> Option<Tensors> {
        Some(smallvec![batch.bind(gradient)])
    }
}
