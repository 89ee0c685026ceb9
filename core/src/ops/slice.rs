//! Cutting ranges out of axes and spreading them out again, reversing axes, and joining tensors.

use std::borrow::Borrow;
use std::ops::{Bound, Range, RangeBounds};

use super::gather::Windows;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::{
    Batch, Input, Lowering, Primitive, Ssa, array, bind, fused, is_staging, linear,
};
use crate::shape::{Dims, Type};
use crate::{Axes, Tensor, autodiff};

impl Tensor {
    /// The part in `range` along `axis`. A range that passes the end is a mistake. See
    /// [`Tensor::slice`] for more ways.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::arange(5).slice_along(1..3, 0).to_vec::<i32>()?, [1, 2]);
    /// assert_eq!(Tensor::arange(5).slice_along(..=1, 0).to_vec::<i32>()?, [0, 1]);
    /// assert_eq!(Tensor::arange(5).slice_along(3.., 0).to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn slice_along(&self, range: impl RangeBounds<usize>, axis: isize) -> Self {
        let axis = self.ty().axis(axis).or_panic("slice_along");
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let range = match range.end_bound() {
            Bound::Included(last) => start..last.saturating_add(1),
            Bound::Excluded(&end) => start..end,
            Bound::Unbounded => start..self.shape()[axis],
        };
        assert!(
            range.start <= range.end && range.end <= self.shape()[axis],
            "slice_along: {range:?} is out of range for axis {axis} of {}",
            self.ty()
        );
        let mut spans = Span::whole(self.shape());
        spans[axis] = Span { start: range.start, len: range.len(), step: 1 };
        self.picked_anywhere(spans)
    }

    /// Joins tensors along `axis`. They must agree in dtype and in all other sizes.
    #[track_caller]
    pub fn concat(parts: impl IntoIterator<Item: Borrow<Self>>, axis: isize) -> Self {
        let parts = Vec::from_iter(parts);
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();
        let first = parts.first().ok_or_else(|| "needs at least one tensor".to_string());
        bind(Concat(first.and_then(|first| first.ty().axis(axis)).or_panic("concat")), &parts)
    }

    /// Reverses the order of the elements along some axes.
    #[must_use]
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Self {
        self.flipped(self.ty().axes(axes.axes()).or_panic("flip"))
    }

    #[track_caller]
    pub(super) fn flipped(&self, axes: Dims) -> Self {
        if axes.is_empty() { self.clone() } else { bind(Flip(axes), &[self]) }
    }

    /// As [`Tensor::slice_along`], for a range that is known to fit.
    #[track_caller]
    pub(super) fn cut(&self, axis: usize, range: Range<usize>) -> Self {
        let mut spans = Span::whole(self.shape());
        spans[axis] = Span { start: range.start, len: range.len(), step: 1 };
        self.picked(spans)
    }

    /// The elements at one span for each axis.
    #[track_caller]
    pub(super) fn picked(&self, spans: Vec<Span>) -> Self {
        if spans == Span::whole(self.shape()) { self.clone() } else { bind(Slice(spans), &[self]) }
    }

    /// As [`Tensor::picked`], at a place that the user chose. Outside `jit` that is an argument, so
    /// a loop over the parts of a tensor does not compile a program for each.
    #[track_caller]
    pub(super) fn picked_anywhere(&self, spans: Vec<Span>) -> Self {
        let is_block = spans.iter().all(|span| span.step == 1 && span.len > 0);
        if is_staging() || !is_block || spans.iter().all(|span| span.start == 0) {
            return self.picked(spans);
        }
        let starts = spans.iter().map(|span| span.start as i64).collect();
        let windows = Windows { batch: 0, sizes: each(&spans, |span| span.len) };
        fused!(windows.gather(self, &Self::from_vec(starts, [spans.len()])))
    }

    /// A tensor of `shape` that holds this one at `spans`, and `fill` elsewhere.
    #[track_caller]
    pub(super) fn spread(&self, spans: Vec<Span>, shape: &[usize], fill: Scalar) -> Self {
        match shape == self.shape() {
            true => self.clone(),
            false => bind(Spread { spans, shape: shape.into(), fill }, &[self]),
        }
    }
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) struct Span {
    pub start: usize,
    pub len: usize,
    pub step: usize,
}

impl Span {
    pub fn whole(shape: &[usize]) -> Vec<Self> {
        shape.iter().map(|&len| Self { start: 0, len, step: 1 }).collect()
    }

    /// The position after the last.
    pub fn end(&self) -> usize {
        self.start + (self.len * self.step).saturating_sub(self.step - 1)
    }
}

fn each(spans: &[Span], field: impl Fn(&Span) -> usize) -> Dims {
    spans.iter().map(field).collect()
}

fn batched(spans: &[Span], batch: &Batch) -> Vec<Span> {
    [&Span::whole(&[batch.size]), spans].concat()
}

#[derive(Clone, Hash)]
struct Slice(Vec<Span>);

impl Primitive for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_shape(&each(&self.0, |span| span.len)))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let fields: [fn(&Span) -> usize; 3] = [|span| span.start, Span::end, |span| span.step];
        let fields = fields.map(|field| each(&self.0, field));
        let [start, limit, strides] = fields.each_ref().map(|field| array(field));
        let bounds =
            format_args!("start_indices = {start}, limit_indices = {limit}, strides = {strides}");
        code.emit("stablehlo.slice", inputs, bounds, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        linear(self, tangents)
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let ty = inputs[0].ty();
        vec![Some(cotangent.spread(self.0.clone(), &ty.shape, Scalar::zero(ty.dtype)))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self(batched(&self.0, batch)))
    }
}

#[derive(Clone, Hash)]
struct Spread {
    spans: Vec<Span>,
    shape: Dims,
    fill: Scalar,
}

impl Primitive for Spread {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_shape(&self.shape))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        if inputs[0].ty.len() == 0 {
            return code.constant(self.fill, &result.shape);
        }
        let high: Dims =
            self.shape.iter().zip(&self.spans).map(|(n, span)| n - span.end()).collect();
        let (low, gaps) =
            (each(&self.spans, |span| span.start), each(&self.spans, |span| span.step - 1));
        let (fill, [low, high, gaps]) =
            (code.constant(self.fill, &[]), [&low[..], &high, &gaps].map(array));
        let widths = format_args!(
            "edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {gaps}"
        );
        code.emit("stablehlo.pad", &[inputs[0], &fill], widths, result)
    }

    fn jvp(&self, _: &[Tensor], result: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        linear(&Self { fill: Scalar::zero(result.dtype()), ..self.clone() }, tangents)
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.picked(self.spans.clone()))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).spread(batched(&self.spans, batch), &batch.shape(&self.shape), self.fill)
    }
}

#[derive(Clone, Hash)]
struct Flip(Dims);

impl Primitive for Flip {
    fn name(&self) -> &'static str {
        "flip"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.emit(
            "stablehlo.reverse",
            inputs,
            format_args!("dimensions = {}", array(&self.0)),
            result,
        )
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        linear(self, tangents)
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(bind(self.clone(), &[cotangent]))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self(batch.axes(&self.0)))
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
                ty.rank() == first.rank() && ty.resized(axis, first.shape[axis]).fits(first),
                "cannot join {first} and {ty} along axis {axis}: their other sizes differ"
            );
        }
        Ok(first.resized(axis, inputs.iter().map(|ty| ty.shape[axis]).sum()))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let axis = format_args!("dimension = {} : i64", self.0);
        code.emit("stablehlo.concatenate", inputs, axis, result)
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        let parts: Vec<_> =
            tangents.iter().zip(inputs).map(|(dx, x)| autodiff::or_zeros(dx, x)).collect();
        Some(Tensor::concat(&parts, self.0 as isize))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let mut range = 0..0;
        let part = |input: &Input| {
            range = range.end..range.end + input.ty().shape[self.0];
            input.cotangent(|| cotangent.cut(self.0, range.clone()))
        };
        inputs.iter().map(part).collect()
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self(self.0 + 1))
    }
}
