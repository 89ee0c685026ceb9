//! Indexing along one axis by a tensor, and the rules that all such indices follow.

use super::gather::{Windows, Write};
use super::iota;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::fused;
use crate::shape::{self, Dims, Type};
use crate::{DType, Tensor};

impl Tensor {
    /// The entries at `indices` along `axis`, which the axes of `indices` replace.
    ///
    /// Here and in all indexing, a negative index counts from the end. One that is out of range is
    /// a mistake if the indices are on the host. On a device it reads as NaN, as the most negative
    /// signed or largest unsigned integer, or as `true`, and a write to it is dropped.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let table = Tensor::new([[1, 2], [3, 4], [5, 6]]);
    /// assert_eq!(table.take(&Tensor::new([-1, 0]), 0).to_vec::<i32>()?, [5, 6, 1, 2]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn take(&self, indices: &Self, axis: isize) -> Self {
        let axis = self.ty().axis(axis).or_panic("take");
        check_indices(indices, self.ty(), axis, 1).or_panic("take");
        fused!({
            let (windows, picks) = (Windows::of_elements(0, 1), indices.ndim());
            let positions = position(indices, self.shape()[axis]).expanded(picks);
            let taken = windows.gather(&self.moved(axis, 0), &positions).regrouped(picks, 1, &[]);
            taken.moved_block(picks, axis)
        })
    }

    /// For each place in `indices`, the element whose index along `axis` stands there. The other
    /// axes broadcast. It is PyTorch's `gather`, and applies the result of [`Tensor::argsort`].
    #[must_use]
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Self, axis: isize) -> Self {
        let (axis, shape) = check_along(self.ty(), indices, axis).or_panic("take_along_axis");
        fused!({
            let (windows, operand, positions) = self.along(indices, axis, &shape);
            let last = self.ndim() - 1;
            windows.gather(&operand, &positions).regrouped(last + 1, 1, &[]).moved(last, axis)
        })
    }

    /// Undoes [`Tensor::take_along_axis`]: a copy with `values`, which broadcast to `indices`, put
    /// at those places. Of several at one place, the last wins. It is PyTorch's `scatter`.
    #[must_use]
    #[track_caller]
    pub fn put_along_axis(&self, indices: &Self, values: impl crate::Operand, axis: isize) -> Self {
        const NAME: &str = "put_along_axis";
        let (axis, shape) = check_along(self.ty(), indices, axis).or_panic(NAME);
        let [_, values] = super::operand::pair(self, &values).or_panic(NAME);
        check_values(values.ty(), &shape).or_panic(NAME);
        let fits = self.ty().resized(axis, shape[axis]).shape == shape;
        assert!(fits, "{NAME}: the indices {} reach beyond {}", indices.ty(), self.ty());
        fused!({
            let (windows, operand, positions) = self.along(indices, axis, &shape);
            let last = self.ndim() - 1;
            let values = values.broadcast_to(&shape).moved(axis, last).expanded(last + 1);
            windows.scatter(Write::Set, &operand, &positions, &values).moved(last, axis)
        })
    }

    /// The operand and the positions with `axis` last, and all other axes as the batch.
    #[track_caller]
    fn along(&self, indices: &Self, axis: usize, shape: &[usize]) -> (Windows, Self, Self) {
        let (size, last) = (self.shape()[axis], self.ndim() - 1);
        let operand = self.broadcast_to(self.ty().with_shape(shape).resized(axis, size).shape);
        let positions = position(indices, size).broadcast_to(shape).moved(axis, last);
        (Windows::of_elements(last, 1), operand.moved(axis, last), positions.expanded(last + 1))
    }

    /// The `len` entries along `axis` from `start` on, an integer scalar that may change from call
    /// to call. If any of them is out of range, all are, as [`Tensor::take`] describes.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let window = jit(|start: Tensor| Tensor::arange(9).dynamic_slice(&start, 2, 0));
    /// assert_eq!(window.call(4)?.to_vec::<i32>()?, [4, 5]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn dynamic_slice(&self, start: &Self, len: usize, axis: isize) -> Self {
        let axis = check_window(self.ty(), axis, start, len).or_panic("dynamic_slice");
        fused!({
            let (windows, positions) = self.window_at(axis, start, len);
            windows.gather(self, &positions)
        })
    }

    /// A copy with `values` in the place of the entries along `axis` from `start` on. If any of
    /// them is out of range, none is written.
    #[must_use]
    #[track_caller]
    pub fn dynamic_update_slice(&self, start: &Self, values: &Self, axis: isize) -> Self {
        let axis =
            check_update(self.ty(), axis, start, values.ty()).or_panic("dynamic_update_slice");
        fused!({
            let (windows, positions) = self.window_at(axis, start, values.shape()[axis]);
            windows.scatter(Write::Set, self, &positions, values)
        })
    }

    /// One window that is whole along all axes but `axis`.
    #[track_caller]
    fn window_at(&self, axis: usize, start: &Self, len: usize) -> (Windows, Self) {
        let sizes = self.ty().resized(axis, len).shape[..=axis].into();
        let start = position(start, self.shape()[axis]).reshaped(&[1]);
        let zero = crate::dtype::Scalar::zero(start.dtype());
        (Windows { batch: 0, sizes }, start.padded(&[(axis, 0)], zero))
    }

    /// f32 vectors along a new last axis of `classes`, with 1 at each integer of this tensor and 0
    /// elsewhere. One outside `0..classes` is a mistake on the host, and gives NaN on a device.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([2]).one_hot(3).to_vec::<f32>()?, [0.0, 0.0, 1.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Self {
        let shape = [self.shape(), &[classes]].concat();
        let checks = self.ty().check_integer().and_then(|()| check_labels(self, classes));
        checks.and_then(|()| Type::new(DType::F32, &shape).check_limits()).or_panic("one_hot");
        fused!({
            let hot = self.matches_class(&shape);
            hot.any_along(crate::KeepDims(-1)).select(hot.cast(DType::F32), Fixed(f32::NAN))
        })
    }

    /// Whether each class along the last axis of `shape` is its example's label. A label out of
    /// range matches none.
    #[track_caller]
    pub(super) fn matches_class(&self, shape: &[usize]) -> Self {
        let labels = self.cast(index_dtype(self.dtype(), shape[self.ndim()]));
        labels.broadcast_from_start(shape).equal(iota(labels.dtype(), shape, self.ndim()))
    }

    /// Moves the first `count` axes behind the next `behind`.
    #[track_caller]
    pub(super) fn moved_block(&self, count: usize, behind: usize) -> Self {
        let mut order: Dims = (0..self.ndim()).collect();
        order[..count + behind].rotate_left(count);
        self.permuted(&order)
    }
}

impl Windows {
    /// Single elements along `indexed` axes.
    pub(super) fn of_elements(batch: usize, indexed: usize) -> Self {
        Self { batch, sizes: Dims::from_elem(1, indexed) }
    }
}

/// A signed dtype that holds such indices and the size of their axis.
fn index_dtype(indices: DType, size: usize) -> DType {
    let is_narrow = indices.size() < 4 || indices == DType::I32;
    if is_narrow && i32::try_from(size).is_ok() { DType::I32 } else { DType::I64 }
}

/// The indices as counted from the start of an axis of `size`.
#[track_caller]
pub(super) fn position(indices: &Tensor, size: usize) -> Tensor {
    let signed = indices.cast(index_dtype(indices.dtype(), size));
    match indices.dtype().is_unsigned() {
        // A u64 that turns negative stays out of range.
        true => signed,
        false => signed.less(Fixed(0)).select(&signed + Fixed(size as u64), &signed),
    }
}

/// The first integer that `is_valid` refuses, and its place, if the tensor is on the host.
fn first_invalid(indices: &Tensor, is_valid: impl Fn(i128) -> bool) -> Option<(usize, i128)> {
    indices.host_integers()?.enumerate().find(|&(_, index)| !is_valid(index))
}

pub(crate) fn check_labels(labels: &Tensor, classes: usize) -> Result<(), String> {
    check_labels_but(labels, classes, None)
}

pub(crate) fn check_labels_but(
    labels: &Tensor,
    classes: usize,
    ignored: Option<i128>,
) -> Result<(), String> {
    let is_valid = |label| (0..classes as i128).contains(&label) || Some(label) == ignored;
    match first_invalid(labels, is_valid) {
        Some((at, label)) => {
            Err(format!("the label {label} at position {at} is out of range for {classes} classes"))
        }
        None => Ok(()),
    }
}

/// Checks the starts of windows of `len` along an axis.
pub(super) fn check_indices(
    indices: &Tensor,
    of: &Type,
    axis: usize,
    len: usize,
) -> Result<(), String> {
    ensure!(
        indices.dtype().is_integer(),
        "the indices are {}, not integers. To choose by a mask, use select",
        indices.ty()
    );
    let size = of.shape[axis] as i128;
    let fits = |index| (0..=size - len as i128).contains(&(index + size * i128::from(index < 0)));
    match first_invalid(indices, fits) {
        Some((_, index)) if len == 1 => {
            Err(format!("the index {index} is out of range for axis {axis} of {of}"))
        }
        Some((_, index)) => {
            Err(format!("{len} entries from {index} are out of range for axis {axis} of {of}"))
        }
        None => Ok(()),
    }
}

/// Checks that values can be written to places of `shape`.
pub(super) fn check_values(values: &Type, shape: &[usize]) -> Result<(), String> {
    let fits = values.broadcasts_to(shape);
    ensure!(fits, "cannot broadcast the values {values} to the {shape:?} places that they go to");
    Ok(())
}

/// The axis, and the shape of the places.
fn check_along(ty: &Type, indices: &Tensor, axis: isize) -> Result<(usize, Dims), String> {
    let (axis, given) = (ty.axis(axis)?, indices.ty());
    check_indices(indices, ty, axis, 1)?;
    let shape = shape::broadcast(&ty.resized(axis, 1).shape, &given.shape);
    let mistake = || format!("the indices {given} must match {ty} in all axes but {axis}");
    Ok((axis, shape.filter(|_| given.rank() == ty.rank()).ok_or_else(mistake)?))
}

fn check_window(ty: &Type, axis: isize, start: &Tensor, len: usize) -> Result<usize, String> {
    let axis = ty.axis(axis)?;
    ensure!(start.ndim() == 0, "the start is {}, not a scalar", start.ty());
    ensure!(len <= ty.shape[axis], "axis {axis} of {ty} has fewer than {len} entries");
    check_indices(start, ty, axis, len).map(|()| axis)
}

fn check_update(ty: &Type, axis: isize, start: &Tensor, values: &Type) -> Result<usize, String> {
    let at = ty.axis(axis)?;
    ty.check_same_dtype(values)?;
    ensure!(
        values.rank() == ty.rank() && values.resized(at, ty.shape[at]).fits(ty),
        "the values {values} must match {ty} in all axes but {at}"
    );
    check_window(ty, axis, start, values.shape[at])
}
