//! Softmax cross-entropy with integer labels, as a composite.

use std::sync::Arc;

use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::gradient::{Gradient, Reversible};
use super::operand::Fixed;
use super::softmax::shifted;
use super::take::check_labels;
use crate::autodiff::{Backward, Pull};
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::{DType, Tensor};

/// `-log softmax(logits)[label]` for each example, from floats `[…, classes]` and integers `[…]`.
///
/// A label outside `0..classes` is a mistake if the labels are on the host. On a device it makes
/// that example's loss NaN, and its gradient too unless the loss is masked out.
///
/// ```
/// # use gradlo::prelude::*;
/// let losses = cross_entropy(&Tensor::zeros([1, 4]), &Tensor::new([2]));
/// assert!((losses.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Tensor {
    check(logits.ty(), labels).or_panic("cross_entropy");
    bind(Whole(CrossEntropy), &[logits, labels])
}

fn check(logits: &Type, labels: &Tensor) -> Result<(), String> {
    logits.check_float()?;
    let ty = labels.ty();
    let Some((&classes @ 1..0x8000_0000, examples)) = logits.shape.split_last() else {
        return Err(format!("the logits {logits} need a last axis of 1 to 2^31 - 1 classes"));
    };
    ensure!(
        ty.dtype.is_integer() && ty.shape[..] == *examples,
        "the logits {logits} need integer labels of shape {examples:?}, not {ty}"
    );
    check_labels(labels, classes)
}

#[derive(Clone, Hash)]
struct CrossEntropy;

impl Composite for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[1].with_dtype(inputs[0].dtype)])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let logits = shifted(&inputs[0].widened_float(), inputs[1].ndim());
        let hot = inputs[1].matches_class(logits.shape());
        let loss = logits.exp().sum_along(-1).log() - hot.select(&logits, Fixed(0)).sum_along(-1);
        // Added and not selected, so that a loss which is masked out has derivatives of zero.
        let poison = hot.max_along(-1).select(Fixed(0), Fixed(f64::NAN));
        smallvec![(&loss + poison.cast(loss.dtype())).cast(inputs[0].dtype())]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Gradient::rule(Self, 1))
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        Some(smallvec![batch.bind(Whole(Self))])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let labels = code.cast(inputs[1], DType::I64);
        code.counted(5 * inputs[0].ty.len(), |code| {
            code.float_kernel(self.name(), (), &[inputs[0], &labels], results, |(), call| {
                gradlo_kernels::cross_entropy(
                    call.output(),
                    call.input(0),
                    call.input(1),
                    call.threads(),
                );
            })
        })
    }
}

impl Reversible for CrossEntropy {
    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let inputs = [inputs[0], &code.cast(inputs[1], DType::I64), inputs[3]];
        code.counted(6 * results[0].len(), |code| {
            code.float_kernel("cross_entropy, gradient", (), &inputs, results, |(), call| {
                let (out, threads) = (call.output(), call.threads());
                gradlo_kernels::cross_entropy_gradient(
                    out,
                    call.input(0),
                    call.input(1),
                    call.input(2),
                    threads,
                );
            })
        })
    }

    fn batch_gradient(&self, batch: &Batch, gradient: Whole<Gradient<Self>>) -> Option<Tensors> {
        Some(smallvec![batch.bind(gradient)])
    }

    fn gradient(&self, &Pull { inputs, cotangents, .. }: &Pull) -> Vec<Option<Tensor>> {
        let (logits, shape) = (inputs[0].widened_float(), inputs[0].shape());
        let errors = logits.softmax(-1) - inputs[1].matches_class(shape).cast(logits.dtype());
        let labels = inputs[1].cast(DType::I64);
        let is_valid =
            labels.greater_equal(Fixed(0)) & labels.less(Fixed(shape[labels.ndim()] as u64));
        let scale = |cotangent: &Tensor| {
            let cotangent =
                (is_valid | cotangent.equal(Fixed(0))).select(cotangent, Fixed(f64::NAN));
            (errors * cotangent.widened_float().broadcast_from_start(shape)).cast(inputs[0].dtype())
        };
        vec![cotangents[0].as_ref().map(scale), None]
    }
}
