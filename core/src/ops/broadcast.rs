//! Repeating a tensor along new or unit axes.

use super::reduce::Reduction;
use crate::Tensor;
use crate::error::ensure;
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, array, bind};
use crate::shape::{Dims, Type};

impl Tensor {
    /// Repeats the tensor to fill `shape`. Counted from the last axis, each of its sizes must be
    /// that of `shape` or 1.
    #[must_use]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Self {
        let shape = shape.as_ref();
        self.broadcast_in(shape, (shape.len().saturating_sub(self.ndim())..shape.len()).collect())
    }

    /// Broadcasts to a shape that starts with this tensor's, as from examples to their classes.
    #[track_caller]
    pub(super) fn broadcast_from_start(&self, shape: &[usize]) -> Self {
        self.broadcast_in(shape, (0..self.ndim()).collect())
    }

    /// Broadcasts with this tensor's axes at the positions `axes` of `shape`, in rising order.
    #[track_caller]
    pub(super) fn broadcast_in(&self, shape: &[usize], axes: Dims) -> Self {
        if shape == self.shape() {
            self.clone()
        } else {
            bind(Broadcast { shape: shape.into(), axes }, &[self])
        }
    }
}

#[derive(Hash)]
pub(super) struct Broadcast {
    shape: Dims,
    pub axes: Dims,
}

impl Primitive for Broadcast {
    fn name(&self) -> &'static str {
        "broadcast_to"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (ty, shape) = (inputs[0], &self.shape);
        let fits = |(&size, &axis): (&usize, &usize)| size == 1 || size == shape[axis];
        ensure!(
            ty.rank() == self.axes.len() && ty.shape.iter().zip(&self.axes).all(fits),
            "cannot broadcast {ty} to {shape:?}: counted from the last axis, its sizes must be \
             equal or 1"
        );
        Ok(ty.with_shape(shape))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let axes = format_args!("broadcast_dimensions = {}", array(&self.axes));
        code.emit("stablehlo.broadcast_in_dim", inputs, axes, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.broadcast_in(&self.shape, self.axes.clone()))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let original = &inputs[0].ty().shape;
        let is_repeated = |&axis: &usize| {
            !self
                .axes
                .iter()
                .zip(original)
                .any(|(&at, &size)| at == axis && size == self.shape[axis])
        };
        let repeated: Dims = (0..self.shape.len()).filter(is_repeated).collect();
        vec![Some(cotangent.reduce(Reduction::Sum, &repeated).reshaped(original))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        let axes = [&[0], &batch.axes(&self.axes)[..]].concat();
        batch.get(0).broadcast_in(&batch.shape(&self.shape), axes.into())
    }
}
