//! Dropout.

use gradlo_core::functional::{rng_for, type_of, widened};
use gradlo_core::{Tensor, Tree, one_program};

use crate::Mode;

/// In training, zeroes each element with the probability `rate`, and scales the others by
/// 1 / (1 − `rate`). Each device and each step draws its own. See [`Mode`] for an example.
#[derive(Clone, Copy, Debug, Default, Tree)]
#[tree(crate = gradlo_core)]
pub struct Dropout {
    rate: f64,
}

impl Dropout {
    /// A layer that drops the share `rate`, from 0 to 1. The default drops nothing.
    #[track_caller]
    pub fn new(rate: f64) -> Self {
        assert!((0.0..=1.0).contains(&rate), "Dropout: the rate {rate} is not in 0 to 1");
        Self { rate }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        assert!(x.dtype().is_float(), "Dropout: {} is not a float", type_of(x));
        one_program!(match self.draw(x.shape(), &[x], mode) {
            Some((kept, scale)) => kept.select(widened(x) * scale, 0).cast(x.dtype()),
            None => x.clone(),
        })
    }

    /// Which elements of `shape` are kept, and their factor, unless all are. Devices that hold
    /// different `parts` draw their own.
    #[track_caller]
    pub(crate) fn draw(
        &self,
        shape: &[usize],
        parts: &[&Tensor],
        mode: &mut Mode,
    ) -> Option<(Tensor, f64)> {
        let rng = mode.rng().filter(|_| self.rate > 0.0)?;
        let (mut own, kept) = (rng_for(rng, parts), 1.0 - self.rate);
        let scale = if kept > 0.0 { kept.recip() } else { 0.0 };
        Some((own.as_mut().unwrap_or(rng).bernoulli(shape, kept), scale))
    }
}
