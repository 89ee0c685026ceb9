//! Softmax cross-entropy with integer labels, as a composite.

use std::sync::Arc;

use smallvec::smallvec;

use super::composite::{Backward, Composite, Whole};
use super::iota;
use super::operand::Fixed;
use crate::dtype::{Number, Scalar};
use crate::error::{OrPanic, ensure};
use crate::graph::{Lowering, Op, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::tensor::Data;
use crate::{DType, KeepDims, Tensor};

/// `-log softmax(logits)[label]` for each example, from floats `[…, classes]` and integers `[…]`.
///
/// A label outside `0..classes` is a mistake if the labels are on the host. On a device it makes
/// that example's loss NaN.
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
    if let Data::Host(host) = labels.data() {
        for (at, bytes) in host.bytes().chunks(ty.dtype.size()).enumerate() {
            let label = Scalar::from_bytes(ty.dtype, bytes).number();
            ensure!(
                matches!(label, Number::Int(label) if (0..classes as i128).contains(&label)),
                "the label {label} at position {at} is out of range for {classes} classes"
            );
        }
    }
    Ok(())
}

#[derive(Hash)]
struct CrossEntropy;

/// The logits less their maximum, so that no exponential overflows.
fn shifted(logits: &Tensor) -> Tensor {
    logits - logits.max_along(KeepDims(-1)).stop_gradient()
}

/// Whether each class is its example's label. A label out of range matches none.
fn one_hot(labels: &Tensor, shape: &[usize]) -> Tensor {
    let labels = if labels.dtype().size() < 4 { labels.cast(DType::I32) } else { labels.clone() };
    let classes = iota(labels.dtype(), shape, labels.ndim());
    labels.broadcast_from_start(shape).equal(classes)
}

impl Composite for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[1].with_dtype(inputs[0].dtype)])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let (logits, hot) = (shifted(&inputs[0]), one_hot(&inputs[1], inputs[0].shape()));
        let loss = logits.exp().sum_along(-1).log() - hot.select(&logits, Fixed(0)).sum_along(-1);
        // Added and not selected, so that the derivatives are those of `cotangents` for any label.
        let poison = hot.max_along(-1).select(Fixed(0), Fixed(f64::NAN));
        smallvec![&loss + poison.cast(loss.dtype())]
    }

    fn backward(&self) -> Option<&dyn Backward> {
        Some(self)
    }

    fn kernel(&self, _: &mut Lowering, _: &[&Ssa], _: &[Type]) -> Option<Vec<Ssa>> {
        None
    }

    fn fuse(&self, _: &dyn Op) -> Option<Arc<dyn Op>> {
        None
    }
}

impl Backward for CrossEntropy {
    fn cotangents(
        &self,
        inputs: &[&Tensor],
        _: &[&Tensor],
        cotangents: &[Option<Tensor>],
        _: &[bool],
    ) -> Vec<Option<Tensor>> {
        let (shape, exps) = (inputs[0].shape(), shifted(inputs[0]).exp());
        let errors =
            &exps / exps.sum_along(KeepDims(-1)) - one_hot(inputs[1], shape).cast(exps.dtype());
        let scale = |cotangent: &Tensor| errors * cotangent.broadcast_from_start(shape);
        vec![cotangents[0].as_ref().map(scale), None]
    }
}
