//! Means, variances and norms, written in other operations. Half-precision floats are computed in
//! f32, and booleans and integers give f32.

use super::operand::Fixed;
use super::reduce::{Reduction, around, reductions};
use crate::error::{OrPanic, ensure};
use crate::graph::{Fusion, fused};
use crate::shape::{Dims, Type};
use crate::{Axes, DType, Tensor};

reductions! {
    /// The mean of all elements, or NaN if there are none. Booleans and integers give f32.
    ///
    /// Inside `replicate` or `pmap` it covers this device's part; `pmean` averages those.
    mean, mean_along: |x, axes| like(x, &sum_over(&wide(x), axes, 0));
    /// The mean squared distance of all elements from their mean, as NumPy's `var`. It stays exact
    /// when the mean is large.
    var, var_along: |x, axes| like(x, &variance(x, axes, 0));
    /// The square root of [`Tensor::var`].
    std, std_along: |x, axes| like(x, &variance(x, axes, 0).sqrt());
    /// As [`Tensor::var`], divided by one less than the count, as PyTorch's `var`.
    sample_var, sample_var_along: |x, axes| like(x, &variance(x, axes, 1));
    /// The square root of [`Tensor::sample_var`].
    sample_std, sample_std_along: |x, axes| like(x, &variance(x, axes, 1).sqrt());
    /// The square root of the sum of the squares of all elements. Its gradient at zero is zero.
    norm, norm_along: |x, axes| {
        let squares = wide(x).square().reduce(Reduction::Sum, axes);
        let is_zero = squares.equal(Fixed(0));
        like(x, &is_zero.select(Fixed(0), is_zero.select(Fixed(1), squares).sqrt()))
    };
}

#[track_caller]
fn wide(x: &Tensor) -> Tensor {
    x.to_float().widened_float()
}

#[track_caller]
fn like(x: &Tensor, result: &Tensor) -> Tensor {
    result.cast(x.dtype().as_float())
}

/// The sum, divided by the count less `fewer`.
#[track_caller]
fn sum_over(x: &Tensor, axes: &[usize], fewer: u64) -> Tensor {
    let count: u64 = axes.iter().map(|&axis| x.shape()[axis] as u64).product();
    x.reduce(Reduction::Sum, axes) / Fixed(count.saturating_sub(fewer))
}

#[track_caller]
fn variance(x: &Tensor, axes: &[usize], fewer: u64) -> Tensor {
    let x = wide(x);
    if let Some(sizes @ [_, len @ (2..), _]) = around(x.shape(), axes) {
        let [_, variance] = super::moments(&x.reshaped(&sizes));
        let shape: Dims = x.ty().other_axes(axes).iter().map(|&axis| x.shape()[axis]).collect();
        return variance.reshaped(&shape) * Fixed(len as f64 / (len as u64 - fewer) as f64);
    }
    sum_over(&(&x - sum_over(&x, axes, 0).kept(x.ty(), axes, true)).square(), axes, fewer)
}

impl Tensor {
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
    #[must_use]
    #[track_caller]
    pub fn masked_mean(&self, mask: &Self) -> Self {
        check_mask(self.ty(), mask.ty()).or_panic("masked_mean");
        let fusion = Fusion::open();
        let axes = self.ty().varying | mask.ty().varying;
        let (values, mask) = (wide(self), mask.widen(axes));
        let total = mask.broadcast_from_start(self.shape()).select(values, Fixed(0));
        let total = total.sum().all_reduce(axes);
        let marks = mask.cast(total.dtype()).sum().all_reduce(axes);
        let count = marks * Fixed(self.shape()[mask.ndim()..].iter().product::<usize>() as u64);
        fusion.close(like(self, &(total / count.equal(Fixed(0)).select(Fixed(1), &count))))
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
