//! Cutting a range out of an axis, and joining along one. Each is the other's transpose.

use std::ops::Range;

use crate::Tensor;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{Input, Lowering, Primitive, Ssa, array, bind};
use crate::shape::{Dims, Type};

impl Tensor {
    /// The part in `range` along `axis`. A range that passes the end is a mistake.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::arange(5).slice_along(0, 1..3).to_vec::<i32>()?, [1, 2]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn slice_along(&self, axis: isize, range: Range<usize>) -> Self {
        bind(Slice { axis: self.ty().axis(axis).or_panic("slice_along"), range }, &[self])
    }

    /// Joins tensors along `axis`. They must agree in dtype and in all other sizes.
    #[track_caller]
    pub fn concat<'a>(parts: impl IntoIterator<Item = &'a Tensor>, axis: isize) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let first = parts.first().ok_or_else(|| "needs at least one tensor".to_string());
        bind(Concat(first.and_then(|first| first.ty().axis(axis)).or_panic("concat")), &parts)
    }
}

fn resized(shape: &[usize], axis: usize, size: usize) -> Dims {
    let mut shape = Dims::from(shape);
    shape[axis] = size;
    shape
}

#[derive(Clone, Hash)]
struct Slice {
    axis: usize,
    range: Range<usize>,
}

impl Primitive for Slice {
    fn name(&self) -> &'static str {
        "slice_along"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (ty, Self { axis, range }) = (inputs[0], self);
        let inside = range.start <= range.end && range.end <= ty.shape[*axis];
        ensure!(inside, "{range:?} is out of range for axis {axis} of {ty}");
        Ok(ty.with_shape(&resized(&ty.shape, *axis, range.len())))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let start = resized(&vec![0; result.rank()], self.axis, self.range.start);
        let (limit, strides) =
            (resized(&result.shape, self.axis, self.range.end), vec![1; result.rank()]);
        let [start, limit, strides] = [&start[..], &limit, &strides].map(array);
        let bounds =
            format_args!("start_indices = {start}, limit_indices = {limit}, strides = {strides}");
        code.emit("stablehlo.slice", inputs, bounds, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(bind(self.clone(), &[tangents[0].as_ref()?]))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let ty = inputs[0].ty();
        let zeros =
            |size| Tensor::filled(&resized(&ty.shape, self.axis, size), Scalar::zero(ty.dtype));
        let (before, after) =
            (zeros(self.range.start), zeros(ty.shape[self.axis] - self.range.end));
        vec![Some(bind(Concat(self.axis), &[&before, cotangent, &after]))]
    }
}

#[derive(Hash)]
struct Concat(usize);

impl Primitive for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (first, axis) = (inputs[0], self.0);
        for ty in inputs {
            first.check_same_dtype(ty)?;
            ensure!(
                ty.rank() == first.rank()
                    && resized(&ty.shape, axis, first.shape[axis]) == first.shape,
                "cannot join {first} and {ty} along axis {axis}: their other sizes differ"
            );
        }
        Ok(first.with_shape(&resized(
            &first.shape,
            axis,
            inputs.iter().map(|ty| ty.shape[axis]).sum(),
        )))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.emit(
            "stablehlo.concatenate",
            inputs,
            format_args!("dimension = {} : i64", self.0),
            result,
        )
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        let or_zeros = |(tangent, input): (&Option<Tensor>, &Tensor)| {
            tangent.clone().unwrap_or_else(|| input.zeros_like())
        };
        let parts: Vec<_> = tangents.iter().zip(inputs).map(or_zeros).collect();
        Some(Tensor::concat(&parts, self.0 as isize))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let mut range = 0..0;
        let part = |input: &Input| {
            range = range.end..range.end + input.ty().shape[self.0];
            input.cotangent(|| cotangent.slice_along(self.0 as isize, range.clone()))
        };
        inputs.iter().map(part).collect()
    }
}
