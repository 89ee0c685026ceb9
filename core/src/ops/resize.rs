//! Resizing images: along each axis, a weighted sum of a few neighbours.

use super::iota;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::{SiteGuard, fused};
use crate::shape::Type;
use crate::{DType, Tensor};

/// How [`Tensor::resize`] finds values between the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest element. It is PyTorch's `nearest-exact`, and takes any dtype.
    Nearest,
    /// Linear along each axis.
    Linear,
    /// Keys' cubic, with a = −0.5.
    Cubic,
}

impl Tensor {
    /// Resamples to `shape`, which has a size for every axis, as `jax.image.resize` does: elements
    /// are the centers of cells, and shrinking averages over the larger cell (it antialiases).
    ///
    /// ```
    /// # use gradlo::{Interpolation, prelude::*};
    /// let wider = Tensor::new([0.0f32, 4.0]).resize([4], Interpolation::Linear);
    /// assert_eq!(wider.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn resize(&self, shape: impl AsRef<[usize]>, method: Interpolation) -> Self {
        let shape = shape.as_ref();
        check(self.ty(), shape, method).or_panic("resize");
        let mut axes = Vec::from_iter((0..self.ndim()).filter(|&at| shape[at] != self.shape()[at]));
        // Shrinking first keeps all that lies between small.
        axes.sort_by_key(|&at| shape[at] > self.shape()[at]);
        let _site = SiteGuard::caller();
        fused!({
            let resized = |x: Self, &axis: &usize| match method {
                _ if shape[axis] == 0 => x.cut(axis, 0..0),
                Interpolation::Nearest => nearest(&x, axis, shape[axis]),
                _ => weighted(&x.widened_float(), axis, shape[axis], method),
            };
            axes.iter().fold(self.clone(), resized).cast(self.dtype())
        })
    }
}

fn check(ty: &Type, shape: &[usize], method: Interpolation) -> Result<(), String> {
    ensure!(shape.len() == ty.rank(), "{shape:?} must have a size for each axis of {ty}");
    for (&from, &to) in ty.shape.iter().zip(shape) {
        ensure!(from > 0 || to == 0, "{ty} has no elements to fill {shape:?} with");
        ensure!(from.max(to) < 1 << 30, "the sizes of {ty} and {shape:?} must be under 2^30");
    }
    ty.with_shape(shape).check_limits()?;
    if method == Interpolation::Nearest { Ok(()) } else { ty.check_float() }
}

/// The centers of `to` cells, in halves of a `to`-th of the `from` old ones. Integers keep the
/// positions exact, however long the axis.
fn centers(from: usize, to: usize) -> Tensor {
    (iota(DType::I64, &[to], 0) * Fixed(2) + Fixed(1)) * Fixed(from as u64)
}

fn nearest(x: &Tensor, axis: usize, to: usize) -> Tensor {
    x.take(&centers(x.shape()[axis], to).floor_divide(Fixed(2 * to as u64)), axis as isize)
}

fn weighted(x: &Tensor, axis: usize, to: usize, method: Interpolation) -> Tensor {
    let from = x.shape()[axis];
    let radius = if method == Interpolation::Linear { 1 } else { 2 };
    // A unit of the filter is an old cell, or a new one if that is larger.
    let (unit, cell) = (2 * from.max(to) as u64, 2 * to as u64);
    let taps = (2 * radius * unit).div_ceil(cell) as usize;
    let centers = centers(from, to).expanded(1);
    let first = (&centers - Fixed(radius * unit) + Fixed(to as u64)).floor_divide(Fixed(cell));
    let sources = first + iota(DType::I64, &[taps], 0);
    let offsets = &sources * Fixed(cell) + Fixed(to as u64) - centers;
    let d = offsets.abs().cast(x.dtype()) / Fixed(unit);
    let weights = match method {
        Interpolation::Linear => -&d + Fixed(1),
        _ => d.less(Fixed(1)).select(
            (&d * Fixed(1.5) - Fixed(2.5)) * &d * &d + Fixed(1),
            ((&d * Fixed(-0.5) + Fixed(2.5)) * &d - Fixed(4)) * &d + Fixed(2),
        ),
    };
    let inside = sources.clip(Fixed(0), Fixed(from as u64 - 1));
    let counts = inside.equal(&sources) & d.less(Fixed(radius));
    let weights = counts.select(weights, Fixed(0));
    let weights = &weights / weights.sum_along(crate::KeepDims(1));

    let neighbours = x.take(&inside, axis as isize);
    let spread = |taps: &Tensor| taps.broadcast_in(neighbours.shape(), [axis, axis + 1][..].into());
    // Selected and not only weighted, so that a NaN spreads no further than the filter reaches.
    spread(&counts).select(&neighbours * spread(&weights), Fixed(0)).sum_along(axis as isize + 1)
}
