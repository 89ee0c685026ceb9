//! Means and the position of a maximum, written in other operations.

use super::iota;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::Fusion;
use crate::shape::Type;
use crate::{Axes, DType, KeepDims, Tensor};

impl Tensor {
    /// The mean of all elements, or NaN if there are none. Booleans and integers give f32.
    ///
    /// Inside `replicate` or `pmap` it covers this device's part; `pmean` averages those.
    #[track_caller]
    pub fn mean(&self) -> Self {
        self.mean_along(&self.all_axes()[..])
    }

    /// As [`Tensor::mean`], along some axes.
    #[track_caller]
    pub fn mean_along(&self, axes: impl Axes) -> Self {
        let resolved = self.ty().axes(axes.axes()).or_panic("mean");
        let count: u64 = resolved.iter().map(|&axis| self.shape()[axis] as u64).product();
        let fusion = Fusion::open();
        fusion.close(self.to_float().sum_along(axes) / Fixed(count))
    }

    /// The mean of the elements that the boolean `mask` marks, or 0 if it marks none. The mask has
    /// this tensor's shape, or its leading sizes, such as one entry for each example.
    ///
    /// Inside `replicate` or `pmap` it is the mean over all devices, however unevenly the marks are
    /// spread, and so are its gradients.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let losses = Tensor::new([1.0f32, 3.0, f32::NAN]);
    /// assert_eq!(losses.masked_mean(&Tensor::new([true, true, false])).item::<f32>()?, 2.0);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn masked_mean(&self, mask: &Self) -> Self {
        check_mask(self.ty(), mask.ty()).or_panic("masked_mean");
        let fusion = Fusion::open();
        let axes = self.ty().varying | mask.ty().varying;
        let (values, mask) = (self.to_float(), mask.widen(axes));
        let total = mask.broadcast_from_start(self.shape()).select(values, Fixed(0));
        let total = total.sum().all_reduce(axes);
        let marks = mask.cast(total.dtype()).sum().all_reduce(axes);
        let count = marks * Fixed(self.shape()[mask.ndim()..].iter().product::<usize>() as u64);
        fusion.close(total / count.equal(Fixed(0)).select(Fixed(1), &count))
    }

    /// The i32 index of the largest element along `axis`: the first of equals, or the first NaN.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([[1, 7, 7], [9, 2, 3]]).argmax(-1).to_vec::<i32>()?, [1, 0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Self {
        let at = check_searchable(self.ty(), axis).or_panic("argmax");
        let fusion = Fusion::open();
        let is_largest = self.equal(self.max_along(KeepDims(axis))) | self.not_equal(self);
        let negated = is_largest.select(-iota(DType::I32, self.shape(), at), Fixed(i32::MIN));
        fusion.close(-negated.max_along(axis))
    }
}

fn check_mask(values: &Type, mask: &Type) -> Result<(), String> {
    ensure!(mask.dtype == DType::Bool, "the mask is {mask}, not bool: compare or cast it first");
    ensure!(
        values.shape.starts_with(&mask.shape),
        "the mask {mask} does not have the leading sizes of {values}"
    );
    Ok(())
}

fn check_searchable(ty: &Type, axis: isize) -> Result<usize, String> {
    let at = ty.axis(axis)?;
    ensure!(
        (1..1 << 31).contains(&ty.shape[at]),
        "axis {axis} of {ty} must have 1 to 2^31 - 1 elements"
    );
    Ok(at)
}
