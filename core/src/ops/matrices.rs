//! Triangles, diagonals and products of vectors, written in other operations.

use super::iota;
use super::operand::Fixed;
use super::reduce::Reduction;
use super::slice::Span;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::fused;
use crate::shape::{self, Type};
use crate::{DType, Tensor};

impl Tensor {
    /// Zeros all above a diagonal of the last two axes: the main one for an `offset` of 0, and one
    /// further up for each 1 more.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let causal = Tensor::full([2, 2], true).tril(0);
    /// assert_eq!(causal.to_vec::<bool>()?, [true, false, true, true]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn tril(&self, offset: isize) -> Self {
        self.ty().check_matrix().or_panic("tril");
        fused!(self.masked(&self.diagonals().less_equal(offset as i64)))
    }

    /// As [`Tensor::tril`], and zeros all below the diagonal.
    #[must_use]
    #[track_caller]
    pub fn triu(&self, offset: isize) -> Self {
        self.ty().check_matrix().or_panic("triu");
        fused!(self.masked(&self.diagonals().greater_equal(offset as i64)))
    }

    /// The diagonal that each element of the last two axes is on.
    #[track_caller]
    pub(super) fn diagonals(&self) -> Self {
        let matrix = &self.shape()[self.ndim() - 2..];
        iota(DType::I64, matrix, 1) - iota(DType::I64, matrix, 0)
    }

    #[track_caller]
    fn masked(&self, keeps: &Self) -> Self {
        keeps.select(self, super::constant(Scalar::zero(self.dtype())))
    }

    /// A diagonal of the last two axes, as [`Tensor::tril`] counts them, in the place of those.
    #[must_use]
    #[track_caller]
    pub fn diagonal(&self, offset: isize) -> Self {
        self.ty().check_matrix().or_panic("diagonal");
        let axis = self.ndim() - 2;
        let (rows, columns) = (self.shape()[axis], self.shape()[axis + 1]);
        let (row, column) = (offset.min(0).unsigned_abs(), offset.max(0).unsigned_abs());
        let len = rows.saturating_sub(row).min(columns.saturating_sub(column));
        let start = if len == 0 { 0 } else { row * columns + column };
        let mut spans = Span::whole(&self.shape()[..axis]);
        spans.push(Span { start, len, step: if len > 1 { columns + 1 } else { 1 } });
        fused!(self.merged(axis).picked(spans))
    }

    /// Square matrices with the last axis as their diagonal, and zeros elsewhere.
    #[must_use]
    #[track_caller]
    pub fn diag_embed(&self) -> Self {
        let axis = self.ty().axis(-1).or_panic("diag_embed");
        let shape = [self.shape(), &self.shape()[axis..]].concat();
        self.ty().with_shape(&shape).check_limits().or_panic("diag_embed");
        fused!({
            let square = self.broadcast_from_start(&shape);
            square.masked(&square.diagonals().equal(Fixed(0)))
        })
    }

    /// The sum of the main diagonal of the last two axes.
    #[must_use]
    #[track_caller]
    pub fn trace(&self) -> Self {
        self.ty().check_matrix().or_panic("trace");
        fused!(self.diagonal(0).sum_along(-1))
    }

    /// The products of all pairs of elements of two vectors, from `[m]` and `[n]` to `[m, n]`.
    #[must_use]
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Self {
        let (a, b) = (self.ty(), other.ty());
        a.check_number().and_then(|()| a.check_same_dtype(b)).or_panic("outer");
        assert!(a.rank() == 1 && b.rank() == 1, "outer: {a} and {b} must be vectors");
        fused!(self.expanded(1) * other)
    }

    /// The dot products of the vectors along the last axis. The other axes broadcast.
    #[must_use]
    #[track_caller]
    pub fn vecdot(&self, other: &Self) -> Self {
        check_vectors(self.ty(), other.ty()).or_panic("vecdot");
        fused!({
            let products = self.widened_float() * other.widened_float();
            products.reduce(Reduction::Sum, &[products.ndim() - 1]).cast(self.dtype())
        })
    }

    /// The cross products of the vectors of 3 along the last axis. The other axes broadcast.
    #[must_use]
    #[track_caller]
    pub fn cross(&self, other: &Self) -> Self {
        let len = check_vectors(self.ty(), other.ty()).or_panic("cross");
        assert!(len == 3, "cross: the last axis of {} must have size 3", self.ty());
        fused!(self.roll(-1, -1) * other.roll(1, -1) - self.roll(1, -1) * other.roll(-1, -1))
    }
}

/// The length of the vectors.
fn check_vectors(a: &Type, b: &Type) -> Result<usize, String> {
    a.check_number()?;
    a.check_same_dtype(b)?;
    let len = a.shape[a.axis(-1)?];
    ensure!(b.shape.last() == Some(&len), "the last axes of {a} and {b} differ in size");
    shape::broadcast_all(&[a, b]).map(|_| len)
}
