//! Stacking, splitting, repeating and rolling, written in slices, joins and broadcasts.

use std::borrow::Borrow;

use super::axes::new_axis;
use crate::Tensor;
use crate::error::{OrPanic, ensure};
use crate::graph::fused;
use crate::shape::{self, Dims, Type};
use crate::transform::transform;

impl Tensor {
    /// Joins tensors of one shape and dtype along a new axis.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::stack(&[Tensor::zeros([3]), Tensor::ones([3])], -1).shape(), [3, 2]);
    /// ```
    #[track_caller]
    pub fn stack(parts: impl IntoIterator<Item: Borrow<Self>>, axis: isize) -> Self {
        let parts = Vec::from_iter(parts);
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();
        let axis = check_stack(&parts, axis).or_panic("stack");
        fused!({
            let mut expanded = Vec::new();
            for part in parts {
                expanded.push(part.expanded(axis));
            }
            Self::concat(&expanded, axis as isize)
        })
    }

    /// The entries along `axis`, each without that axis.
    #[track_caller]
    pub fn unstack(&self, axis: isize) -> Vec<Self> {
        transform("unstack", || {
            let axis = self.ty().axis(axis)?;
            let entry = |at| self.cut(axis, at..at + 1).regrouped(axis, 1, &[]);
            Ok((0..self.shape()[axis]).map(entry).collect())
        })
    }

    /// Cuts `axis` into `N` parts of equal size.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let [queries, _keys, _values] = Tensor::zeros([5, 12]).split(-1);
    /// assert_eq!(queries.shape(), [5, 4]);
    /// ```
    #[track_caller]
    pub fn split<const N: usize>(&self, axis: isize) -> [Self; N] {
        transform("split", || {
            let (ty, at) = (self.ty(), self.ty().axis(axis)?);
            let divides = N > 0 && ty.shape[at].is_multiple_of(N);
            ensure!(divides, "axis {axis} of {ty} does not divide into {N} equal parts");
            let size = ty.shape[at] / N;
            Ok(std::array::from_fn(|part| self.cut(at, part * size..(part + 1) * size)))
        })
    }

    /// Repeats each entry along `axis`, so that `[1, 2]` twice is `[1, 1, 2, 2]`.
    #[must_use]
    #[track_caller]
    pub fn repeat(&self, times: usize, axis: isize) -> Self {
        let axis = self.ty().axis(axis).or_panic("repeat");
        let size = self.shape()[axis].max(1).saturating_mul(times);
        self.ty().resized(axis, size).check_limits().or_panic("repeat");
        fused!({
            let entries = self.expanded(axis + 1);
            entries.broadcast_to(&entries.ty().resized(axis + 1, times).shape).merged(axis)
        })
    }

    /// Repeats the whole tensor along its last axes, so that `[1, 2]` twice is `[1, 2, 1, 2]`.
    /// More counts than axes add axes in front.
    #[must_use]
    #[track_caller]
    pub fn tile(&self, times: impl AsRef<[usize]>) -> Self {
        let rank = self.ndim().max(times.as_ref().len());
        let [times, sizes] =
            [times.as_ref(), self.shape()].map(|last| [&vec![1; rank - last.len()], last].concat());
        let shape: Dims = times.iter().zip(&sizes).map(|(a, b)| a.saturating_mul(*b)).collect();
        self.ty().with_shape(&shape).check_limits().or_panic("tile");
        fused!({
            let mut tiled = self.reshaped(&sizes);
            for (axis, &times) in times.iter().enumerate() {
                let whole = tiled.expanded(axis);
                tiled = whole.broadcast_to(&whole.ty().resized(axis, times).shape).merged(axis);
            }
            tiled
        })
    }

    /// Moves the entries along `axis` by `shift` places. Those that pass one end come in at the
    /// other.
    #[must_use]
    #[track_caller]
    pub fn roll(&self, shift: isize, axis: isize) -> Self {
        let at = self.ty().axis(axis).or_panic("roll");
        let size = self.shape()[at];
        let kept = size - shift.checked_rem_euclid(size as isize).unwrap_or(0) as usize;
        fused!(Self::concat([&self.cut(at, kept..size), &self.cut(at, 0..kept)], axis))
    }

    /// Each entry along `axis` less the one before it, so there is one entry fewer. Booleans give
    /// whether they differ.
    #[must_use]
    #[track_caller]
    pub fn diff(&self, axis: isize) -> Self {
        let at = self.ty().axis(axis).or_panic("diff");
        let size = self.shape()[at];
        fused!({
            let later = self.cut(at, size.min(1)..size);
            let earlier = self.cut(at, 0..size.saturating_sub(1));
            if self.dtype() == crate::DType::Bool { later ^ earlier } else { later - earlier }
        })
    }

    /// The tensors, broadcast to one shape.
    #[track_caller]
    pub fn broadcast_together<const N: usize>(tensors: [&Self; N]) -> [Self; N] {
        transform("broadcast_together", || {
            let shape = shape::broadcast_all(&tensors.map(Self::ty))?;
            Ok(tensors.map(|tensor| tensor.broadcast_to(&shape)))
        })
    }

    /// The coordinates of all points of a grid: result `i` repeats vector `i`, which runs along
    /// axis `i`. That is NumPy's `indexing="ij"`.
    #[track_caller]
    pub fn meshgrid<const N: usize>(vectors: [&Self; N]) -> [Self; N] {
        transform("meshgrid", || {
            let shape = vectors.map(Self::size);
            for ty in vectors.map(Self::ty) {
                ensure!(ty.rank() == 1, "{ty} is not a vector");
                ty.with_shape(&shape).check_limits()?;
            }
            Ok(std::array::from_fn(|at| vectors[at].broadcast_in(&shape, Dims::from_elem(at, 1))))
        })
    }
}

fn check_stack(parts: &[&Tensor], axis: isize) -> Result<usize, String> {
    let first: &Type = parts.first().ok_or("needs at least one tensor")?.ty();
    for ty in parts.iter().map(|part| part.ty()) {
        first.check_same_dtype(ty)?;
        ensure!(first.fits(ty), "{first} and {ty} differ in shape");
    }
    new_axis(first, axis)
}
