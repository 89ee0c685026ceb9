//! Sorting. The primitive gives only the order, so derivatives are those of indexing.
//!
//! All sorts are stable. NaN is above every number, and −0 equals 0.

use super::iota;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, fused, nonlinear};
use crate::shape::Type;
use crate::transform::transform;
use crate::{DType, Tensor};

impl Tensor {
    /// The elements along `axis` in rising order, with NaN last.
    #[must_use]
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Self {
        fused!(self.take_along_axis(&self.order("sort", axis, false), axis))
    }

    /// The elements along `axis` in falling order, with NaN first.
    #[must_use]
    #[track_caller]
    pub fn sort_descending(&self, axis: isize) -> Self {
        fused!(self.take_along_axis(&self.order("sort_descending", axis, true), axis))
    }

    /// The i32 indices that [`Tensor::sort`] takes its elements from. Equal ones keep their order.
    #[must_use]
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Self {
        self.order("argsort", axis, false)
    }

    /// The i32 indices that [`Tensor::sort_descending`] takes its elements from. Equal ones keep
    /// their order.
    #[must_use]
    #[track_caller]
    pub fn argsort_descending(&self, axis: isize) -> Self {
        self.order("argsort_descending", axis, true)
    }

    /// The first `k` of [`Tensor::sort_descending`] along the last axis, and their i32 indices.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let (values, indices) = Tensor::new([1, 9, 4, 9]).top_k(3);
    /// assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i32>()?), (vec![9, 9, 4], vec![1, 3, 2]));
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn top_k(&self, k: usize) -> (Self, Self) {
        transform("top_k", || {
            let (ty, axis) = (self.ty(), check_sortable(self.ty(), -1)?);
            ensure!(k <= ty.shape[axis], "the last axis of {ty} has fewer than {k} elements");
            let indices = bind(Order { axis, is_descending: true, len: k }, &[self]);
            Ok((self.take_along_axis(&indices, -1), indices))
        })
    }

    #[track_caller]
    fn order(&self, name: &str, axis: isize, is_descending: bool) -> Self {
        let axis = check_sortable(self.ty(), axis).or_panic(name);
        bind(Order { axis, is_descending, len: self.shape()[axis] }, &[self])
    }

    /// Integers in the order that the elements are sorted in.
    #[track_caller]
    pub(super) fn sort_keys(&self) -> Self {
        if !self.dtype().is_float() {
            return self.clone();
        }
        let x = self.widened_float();
        let (dtype, highest) = match x.dtype() {
            DType::F64 => (DType::I64, i64::MAX),
            _ => (DType::I32, i32::MAX.into()),
        };
        let bits = x.reinterpreted(dtype);
        let magnitude = &bits & Fixed(highest);
        x.is_nan().select(Fixed(highest), bits.less(Fixed(0)).select(-&magnitude, &magnitude))
    }
}

pub(super) fn check_sortable(ty: &Type, axis: isize) -> Result<usize, String> {
    let at = ty.axis(axis)?;
    ensure!(ty.shape[at] < 1 << 31, "axis {axis} of {ty} is too long for i32 indices");
    Ok(at)
}

/// The first `len` indices of the sorted order.
#[derive(Hash)]
pub(super) struct Order {
    axis: usize,
    is_descending: bool,
    len: usize,
}

impl Primitive for Order {
    fn name(&self) -> &'static str {
        "sort"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].resized(self.axis, self.len).with_dtype(DType::I32))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let (ty, axis) = (&inputs[0].ty, self.axis);
        if code.target.has_kernels && ty.dtype.size() <= 4 {
            let last = ty.rank() - 1;
            let keys = code.define(inputs, |x| {
                let keys = x[0].moved(axis, last).sort_keys().cast(DType::I32);
                let keys = if ty.dtype == DType::U32 { keys ^ Fixed(i32::MIN) } else { keys };
                if self.is_descending { !keys } else { keys }
            });
            let rows = keys.ty.resized(last, self.len);
            let order = code.kernel("sort", (), &[&keys], &[rows], |(), call| {
                gradlo_kernels::smallest(
                    call.output(),
                    call.input(0),
                    call.width(0),
                    call.threads(),
                );
            });
            return code.define(&[&order[0]], |order| order[0].moved(last, axis));
        }
        if self.len < ty.shape[axis] && ty.dtype.accumulator() == DType::F32 {
            // XLA selects f32 values without sorting all. It tells apart zeros and NaNs by sign.
            let keys = code.define(inputs, |x| {
                let x = x[0].widened_float();
                x.is_nan().select(Fixed(f32::NAN), x.equal(Fixed(0)).select(Fixed(0), &x))
            });
            let (k, types) = (self.len, [result.with_dtype(DType::F32), result.clone()]);
            return code
                .general("chlo.top_k", &[&keys], &[], format_args!("k = {k} : i64"), &types)
                .remove(1);
        }
        let keys = code.define(inputs, |x| x[0].sort_keys());
        let indices = code.define(&[], |_| iota(DType::I32, &ty.shape, axis));
        let scalars = [&keys, &keys, &indices, &indices].map(|all| all.ty.with_shape(&[]));
        let comes_first = code.region(&scalars, |code, pairs| {
            vec![code.compare(if self.is_descending { "GT" } else { "LT" }, pairs[0], pairs[1])]
        });
        let attributes = format_args!("dimension = {axis} : i64, is_stable = true");
        let types = [keys.ty.clone(), indices.ty.clone()];
        let sorted =
            code.general("stablehlo.sort", &[&keys, &indices], &[comes_first], attributes, &types);
        code.define(&[&sorted[1]], |order| order[0].cut(axis, 0..self.len))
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
