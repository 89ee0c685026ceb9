//! Softmax and its logarithms, which do not overflow. Half-precision floats are computed in f32.

use super::operand::Fixed;
use super::reduce::{Reduction, reductions};
use crate::error::OrPanic;
use crate::graph::fused;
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
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Self {
        let at = self.ty().check_float().and_then(|()| self.ty().axis(axis)).or_panic("softmax");
        fused!({
            let exps = shifted(&self.widened_float(), at).exp();
            (&exps / exps.sum_along(KeepDims(axis))).cast(self.dtype())
        })
    }

    /// The logarithm of [`Tensor::softmax`], which stays finite where that rounds to 0.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Self {
        let at =
            self.ty().check_float().and_then(|()| self.ty().axis(axis)).or_panic("log_softmax");
        fused!({
            let shifted = shifted(&self.widened_float(), at);
            (&shifted - shifted.exp().sum_along(KeepDims(axis)).log()).cast(self.dtype())
        })
    }
}

/// The largest element, with the axes kept. It cancels, and so needs no derivative.
#[track_caller]
fn largest(x: &Tensor, axes: &[usize]) -> Tensor {
    let reduction = if x.size() == 0 { Reduction::Sum } else { Reduction::Max };
    x.stop_gradient().reduce(reduction, axes).kept(x.ty(), axes, true)
}

#[track_caller]
fn offset(x: &Tensor, axes: &[usize]) -> Tensor {
    let largest = largest(x, axes);
    largest.is_finite().select(&largest, Fixed(0))
}

/// The elements less their maximum, so that no exponential overflows.
#[track_caller]
pub(super) fn shifted(x: &Tensor, axis: usize) -> Tensor {
    x - largest(x, &[axis])
}
