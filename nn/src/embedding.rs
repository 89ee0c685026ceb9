//! The table of vectors that stands for tokens.

use gradlo_core::functional::{dense_transposed, rows};
use gradlo_core::{Param, Rng, Tensor, Tree};

use crate::Init;

/// A vector for each of some ids, from integers `[…]` to `[…, width]`.
///
/// An id that is negative or too large is a mistake on the host, and gives NaN on a device.
///
/// ```
/// # use gradlo::{nn::Embedding, prelude::*};
/// let tokens = Embedding::new(&mut Rng::new(0), 1000, 64);
/// let x = tokens.forward(&Tensor::new([[5, 999, 0]]));
/// assert_eq!(tokens.logits(&x).shape(), [1, 3, 1000]); // an output layer with tied weights
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Embedding {
    /// `[ids, width]`.
    pub weight: Param,
}

impl Embedding {
    /// An f32 table of normal values with the variance 1 / `width`.
    #[track_caller]
    pub fn new(rng: &mut Rng, ids: usize, width: usize) -> Self {
        let std = (width as f64).sqrt().recip();
        Self::from_weights(Init::Normal(std).draw(rng, [ids, width]))
    }

    /// A table that starts from these floats.
    #[track_caller]
    pub fn from_weights(weight: Tensor) -> Self {
        Self { weight: Param::new(weight) }
    }

    /// Looks the ids up.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        rows("Embedding", &self.weight, ids)
    }

    /// The product of `x` with each vector, from `[…, width]` to `[…, ids]`.
    #[track_caller]
    pub fn logits(&self, x: &Tensor) -> Tensor {
        dense_transposed(x, &self.weight)
    }
}
