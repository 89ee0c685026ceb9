//! Finding the positions of elements.

use super::iota;
use super::operand::Fixed;
use super::reduce::Reduction;
use super::sort::check_sortable;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, fused, nonlinear};
use crate::shape::Type;
use crate::{DType, Tensor};

/// Where [`Tensor::searchsorted`] puts a value among the elements that equal it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Before them.
    Left,
    /// After them.
    Right,
}

impl Tensor {
    /// The i32 index of the largest element along `axis`: the first of equals, or the first NaN.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([[1, 7, 7], [9, 2, 3]]).argmax(-1).to_vec::<i32>()?, [1, 0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Self {
        self.first_extreme(Reduction::Max, axis)
    }

    /// The i32 index of the smallest element along `axis`: the first of equals, or the first NaN.
    #[must_use]
    #[track_caller]
    pub fn argmin(&self, axis: isize) -> Self {
        self.first_extreme(Reduction::Min, axis)
    }

    #[track_caller]
    fn first_extreme(&self, reduction: Reduction, axis: isize) -> Self {
        let mut op = FirstExtreme { reduction, axis: 0 };
        op.axis = check_searchable(self.ty(), axis).or_panic(op.name());
        bind(op, &[self])
    }

    /// For each of `values`, the i32 index at which it would keep this sorted vector sorted.
    ///
    /// ```
    /// # use gradlo::{Side, prelude::*};
    /// let places = Tensor::new([1, 3, 3, 8]).searchsorted(&Tensor::new([3, 9]), Side::Left);
    /// assert_eq!(places.to_vec::<i32>()?, [1, 4]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn searchsorted(&self, values: &Self, side: Side) -> Self {
        check_sorted(self.ty(), values.ty()).or_panic("searchsorted");
        fused!({
            let (keys, values, size) = (self.sort_keys(), values.sort_keys(), self.size() as u64);
            // The count of elements before each value, found bit by bit.
            let mut count = Self::full(values.shape(), 0i32);
            for bit in (0..u64::BITS - size.leading_zeros()).rev() {
                let more = &count + Fixed(1i32 << bit);
                let last = keys.take(&(&more - Fixed(1)), 0);
                let is_before =
                    if side == Side::Left { last.less(&values) } else { last.less_equal(&values) };
                count = (is_before & more.less_equal(Fixed(size))).select(&more, &count);
            }
            count
        })
    }

    /// Whether each element equals any of `candidates`.
    #[must_use]
    #[track_caller]
    pub fn isin(&self, candidates: &Self) -> Self {
        check_sorted(&candidates.ty().with_shape(&[candidates.size()]), self.ty()).or_panic("isin");
        fused!({
            let sorted = candidates.flatten().sort(0);
            let at = sorted.searchsorted(self, Side::Left);
            at.less(Fixed(sorted.size() as u64)) & sorted.take(&at, 0).equal(self)
        })
    }
}

#[derive(Clone, Copy, Hash)]
struct FirstExtreme {
    reduction: Reduction,
    axis: usize,
}

impl Primitive for FirstExtreme {
    fn name(&self) -> &'static str {
        if self.reduction == Reduction::Max { "argmax" } else { "argmin" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let shape = &inputs[0].shape;
        let others = [&shape[..self.axis], &shape[self.axis + 1..]].concat();
        Ok(inputs[0].with_shape(&others).with_dtype(DType::I32))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (ty, Self { reduction, axis }) = (&inputs[0].ty, *self);
        let has_long_rows = axis + 1 == ty.rank() && ty.shape[axis] >= 32 && ty.len() >= 1 << 12;
        if has_long_rows && code.target.has_kernels_for(ty.dtype) {
            code.count(ty, 1);
            let (x, results) = (code.cast(inputs[0], DType::F32), std::slice::from_ref(result));
            let is_largest = reduction == Reduction::Max;
            let mut made = code.kernel(self.name(), is_largest, &[&x], results, |&is, call| {
                gradlo_kernels::first_extreme(call.output(), call.input(0), is, call.threads());
            });
            return made.remove(0);
        }
        code.define(inputs, |x| {
            let x = &x[0];
            let is_extreme = x.equal(x.reduce(reduction, &[axis]).expanded(axis)) | x.is_nan();
            let indices = is_extreme.select(iota(DType::I32, x.shape(), axis), Fixed(i32::MAX));
            indices.reduce(Reduction::Min, &[axis])
        })
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        None
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { axis: self.axis + 1, ..*self })
    }
}

fn check_searchable(ty: &Type, axis: isize) -> Result<usize, String> {
    let at = check_sortable(ty, axis)?;
    ensure!(ty.shape[at] > 0, "axis {axis} of {ty} is empty");
    Ok(at)
}

fn check_sorted(sorted: &Type, values: &Type) -> Result<(), String> {
    ensure!(sorted.rank() == 1, "{sorted} is not a vector: use vmap to search in many");
    check_sortable(sorted, 0)?;
    sorted.check_same_dtype(values)
}
