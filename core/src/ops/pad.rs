//! Growing a tensor at the ends of its axes.

use super::operand::pair;
use super::slice::Span;
use crate::dtype::Scalar;
use crate::error::{OrPanic, ensure};
use crate::graph::fused;
use crate::shape::Type;
use crate::{DType, Operand, Tensor};

/// What [`Tensor::pad_with`] puts around `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// `a a | a b c | c c`
    Edge,
    /// `c b | a b c | b a`
    Reflect,
    /// `b a | a b c | c b`
    Symmetric,
    /// `b c | a b c | a b`
    Wrap,
}

impl Tensor {
    /// Puts `value` before and after each axis, as many times as its pair of `widths` says.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([7, 8]).pad([(1, 2)], 0).to_vec::<i32>()?, [0, 7, 8, 0, 0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn pad(&self, widths: impl AsRef<[(usize, usize)]>, value: impl Operand) -> Self {
        let widths = widths.as_ref();
        grown(self.ty(), widths).or_panic("pad");
        let [_, value] = pair(self, &value).or_panic("pad");
        assert!(value.ndim() == 0, "pad: the value is {}, not a scalar", value.ty());
        fused!({
            let inside = Self::full(self.shape(), true).padded(widths, Scalar::zero(DType::Bool));
            inside.select(self.padded(widths, Scalar::zero(self.dtype())), &*value)
        })
    }

    /// As [`Tensor::pad`], with the tensor's own elements.
    #[must_use]
    #[track_caller]
    pub fn pad_with(&self, widths: impl AsRef<[(usize, usize)]>, mode: PadMode) -> Self {
        let widths = widths.as_ref();
        let shape = grown(self.ty(), widths).or_panic("pad_with").shape;
        let is_empty = (0..self.ndim()).any(|axis| self.shape()[axis] == 0 && shape[axis] > 0);
        assert!(!is_empty, "pad_with: {} has no elements to pad an empty axis with", self.ty());
        fused!({
            let mut padded = self.clone();
            for axis in (0..self.ndim()).filter(|&axis| widths[axis] != (0, 0)) {
                let (size, before) = (self.shape()[axis] as i64, widths[axis].0 as i64);
                let at = super::iota(DType::I64, &[shape[axis]], 0) - before;
                let folded = |period: i64, turn: i64| {
                    let at = at.remainder(period.max(1));
                    at.minimum(-&at + turn)
                };
                let sources = match mode {
                    PadMode::Edge => at.clip(0, size - 1),
                    PadMode::Reflect => folded(2 * size - 2, 2 * size - 2),
                    PadMode::Symmetric => folded(2 * size, 2 * size - 1),
                    PadMode::Wrap => at.remainder(size),
                };
                padded = padded.take(&sources, axis as isize);
            }
            padded
        })
    }

    #[track_caller]
    pub(super) fn padded(&self, widths: &[(usize, usize)], fill: Scalar) -> Self {
        let pairs = self.shape().iter().zip(widths);
        let spans = pairs.map(|(&len, &(start, _))| Span { start, len, step: 1 }).collect();
        self.spread(spans, &grown(self.ty(), widths).or_panic("pad").shape, fill)
    }
}

pub(super) fn grown(ty: &Type, widths: &[(usize, usize)]) -> Result<Type, String> {
    ensure!(widths.len() == ty.rank(), "{widths:?} must have one pair for each axis of {ty}");
    let mut grown = ty.clone();
    for (size, (before, after)) in grown.shape.iter_mut().zip(widths) {
        *size = size.saturating_add(*before).saturating_add(*after);
    }
    grown.check_limits().map(|()| grown)
}
