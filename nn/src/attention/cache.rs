//! The keys and values of the positions so far.

use gradlo_core::functional::type_of;
use gradlo_core::{DType, Tensor, Tree};

/// What an [`Attention`](super::Attention) remembers between the steps of decoding. Its shapes are
/// fixed, so a compiled step serves every position, and updates it in place.
///
/// A step that does not fit into what is left of the capacity gives NaN.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct KvCache {
    /// `[batch, kv_heads, capacity, head size]`.
    pub keys: Tensor,
    /// The same shape.
    pub values: Tensor,
    /// How many positions it holds, as an i32 scalar. Lower it to forget the latest.
    pub len: Tensor,
}

impl KvCache {
    #[track_caller]
    pub(super) fn new(shape: [usize; 4], dtype: DType) -> Self {
        let zeros = || Tensor::zeros(shape).cast(dtype);
        Self { keys: zeros(), values: zeros(), len: 0.into() }
    }

    /// The i32 positions of the next `count` entries.
    #[track_caller]
    pub fn next_positions(&self, count: usize) -> Tensor {
        positions(Some(&self.len), count)
    }

    /// Returns whether they fit.
    #[track_caller]
    pub(super) fn append(&mut self, keys: &Tensor, values: &Tensor) -> Tensor {
        let (held, new) = (self.keys.shape(), keys.shape());
        assert!(
            held.len() == 4 && held[..2] == new[..2] && held[2] >= new[2] && held[3] == new[3],
            "Attention: the keys {} do not go into a cache of {}, which is [batch, kv_heads, \
             capacity, head size]",
            type_of(keys),
            type_of(&self.keys)
        );
        let fits = self.len.greater_equal(0) & self.len.less_equal(held[2] - new[2]);
        self.keys = self.keys.dynamic_update_slice(&self.len, keys, 2);
        self.values = self.values.dynamic_update_slice(&self.len, values, 2);
        self.len += keys.shape()[2];
        fits
    }
}

#[track_caller]
pub(super) fn positions(start: Option<&Tensor>, count: usize) -> Tensor {
    start.iter().fold(Tensor::arange(count), |positions, &start| positions + start)
}
