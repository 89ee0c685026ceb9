//! Adding, dropping and moving axes, written in `reshape` and `transpose`.

use crate::Tensor;
use crate::error::{OrPanic, ensure};
use crate::shape::{Axes, Dims, Type};

impl Tensor {
    /// The same elements along one axis.
    #[must_use]
    #[track_caller]
    pub fn flatten(&self) -> Self {
        self.reshaped(&[self.size()])
    }

    /// Adds an axis of size 1, which becomes axis `axis` of the result.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::zeros([2, 3]).expand_dims(-1).shape(), [2, 3, 1]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn expand_dims(&self, axis: isize) -> Self {
        self.expanded(new_axis(self.ty(), axis).or_panic("expand_dims"))
    }

    /// Drops axes of size 1.
    #[must_use]
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Self {
        self.reshaped(&squeezed(self.ty(), axes.axes()).or_panic("squeeze"))
    }

    /// Moves an axis to another place, and keeps the order of the others.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::zeros([8, 3, 32, 32]).moveaxis(1, -1).shape(), [8, 32, 32, 3]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn moveaxis(&self, from: isize, to: isize) -> Self {
        let ty = self.ty();
        self.moved(ty.axis(from).or_panic("moveaxis"), ty.axis(to).or_panic("moveaxis"))
    }

    /// Exchanges two axes.
    #[must_use]
    #[track_caller]
    pub fn swapaxes(&self, a: isize, b: isize) -> Self {
        let mut order: Dims = (0..self.ndim()).collect();
        order.swap(self.ty().axis(a).or_panic("swapaxes"), self.ty().axis(b).or_panic("swapaxes"));
        self.permuted(&order)
    }

    /// Exchanges the last two axes.
    #[must_use]
    #[track_caller]
    pub fn matrix_transpose(&self) -> Self {
        self.ty().check_matrix().or_panic("matrix_transpose");
        self.swapaxes(-2, -1)
    }

    #[track_caller]
    pub(crate) fn moved(&self, from: usize, to: usize) -> Self {
        if from == to {
            return self.clone();
        }
        let mut order = self.ty().other_axes(&[from]);
        order.insert(to, from);
        self.permuted(&order)
    }

    #[track_caller]
    pub(super) fn expanded(&self, axis: usize) -> Self {
        let mut shape = self.ty().shape.clone();
        shape.insert(axis, 1);
        self.reshaped(&shape)
    }

    /// Gives axis `axis` and the `count - 1` after it the sizes `sizes`.
    #[track_caller]
    pub(super) fn regrouped(&self, axis: usize, count: usize, sizes: &[usize]) -> Self {
        self.reshaped(&[&self.shape()[..axis], sizes, &self.shape()[axis + count..]].concat())
    }

    /// Makes one axis of `axis` and the next.
    #[track_caller]
    pub(super) fn merged(&self, axis: usize) -> Self {
        self.regrouped(axis, 2, &[self.shape()[axis] * self.shape()[axis + 1]])
    }
}

/// Resolves the place of an axis that is to be added.
pub(super) fn new_axis(ty: &Type, axis: isize) -> Result<usize, String> {
    let grown = ty.with_shape(&[&ty.shape[..], &[1]].concat());
    grown.check_limits()?;
    grown.axis(axis).map_err(|_| format!("{ty} has no place for a new axis {axis}"))
}

fn squeezed(ty: &Type, axes: &[isize]) -> Result<Dims, String> {
    let axes = ty.axes(axes)?;
    for &axis in &axes {
        ensure!(ty.shape[axis] == 1, "axis {axis} of {ty} does not have size 1");
    }
    Ok(ty.other_axes(&axes).iter().map(|&axis| ty.shape[axis]).collect())
}
