//! Which keys each query may attend to.

use gradlo_core::functional::type_of;
use gradlo_core::{DType, Tensor, Tree};

/// Which keys each query may attend to. A query that may attend to none gives zeros.
///
/// Its tensors are bools or integers, and true or 1 stands for "may attend".
///
/// ```
/// # use gradlo::{nn::Mask, prelude::*};
/// let is_real = Tensor::new([[true, true, false]]);
/// let mask = Mask::causal().keys(&is_real);
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[must_use]
pub struct Mask {
    pub(super) is_causal: bool,
    /// Each broadcasts to `[batch, heads, queries, keys]`.
    pub(super) allowed: Vec<Tensor>,
    pub(super) biases: Vec<Tensor>,
}

impl Mask {
    /// Every query sees every key.
    pub fn all() -> Self {
        Self { is_causal: false, allowed: Vec::new(), biases: Vec::new() }
    }

    /// Each query sees its own position and those before it.
    pub fn causal() -> Self {
        Self { is_causal: true, ..Self::all() }
    }

    /// Of those, only the keys that `mask` of `[batch, keys]` marks: the ones that are no padding.
    #[track_caller]
    pub fn keys(self, mask: &Tensor) -> Self {
        let &[batch, keys] = mask.shape() else {
            panic!("Mask::keys: {} is not [batch, keys]", type_of(mask));
        };
        self.pairs(&mask.reshape([batch, 1, 1, keys]))
    }

    /// Of those, only the pairs that `mask` marks. It broadcasts to `[batch, heads, queries,
    /// keys]`, and has all four axes or the last two.
    #[track_caller]
    pub fn pairs(mut self, mask: &Tensor) -> Self {
        assert!(
            !mask.dtype().is_float() && matches!(mask.ndim(), 2 | 4),
            "Mask: {} must be bools or integers of [queries, keys] or [batch, heads, queries, \
             keys]. To add floats to the scores, use Mask::bias",
            type_of(mask)
        );
        self.allowed.push(mask.cast(DType::Bool));
        self
    }

    /// Adds floats to the scores, as ALiBi does. They broadcast to `[batch, heads, queries, keys]`.
    #[track_caller]
    pub fn bias(mut self, bias: &Tensor) -> Self {
        assert!(bias.dtype().is_float(), "Mask::bias: {} is not a float", type_of(bias));
        self.biases.push(bias.clone());
        self
    }
}
