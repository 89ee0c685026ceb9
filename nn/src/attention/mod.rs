//! The attention layer.

mod cache;
mod mask;
mod product;
mod rotary;

pub use cache::KvCache;
use gradlo_core::functional::{Shard, type_of};
use gradlo_core::{Rng, Tensor, Tree, one_program};
pub use mask::Mask;
use product::attend;
pub use product::attention;
pub use rotary::Rotary;

use crate::{Dropout, Linear, Mode};

/// Attention with several heads, from `[batch, length, width]` to the same shape.
///
/// ```
/// # use gradlo::{nn::{Attention, Mask, Rotary}, prelude::*};
/// let layer = Attention::grouped(&mut Rng::new(0), 64, 8, 2, 16).rotary(Rotary::new(16, 1e4));
/// let (mut cache, mode) = (layer.cache(1, 128), &mut Mode::eval());
/// for length in [5, 1, 1] { // a prompt, and then a token at a time
///     layer.forward(&Tensor::ones([1, length, 64]), &Mask::causal(), Some(&mut cache), mode);
/// }
/// assert_eq!(cache.len.item::<i32>()?, 7);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Attention {
    /// To the queries of all heads.
    pub query: Linear,
    /// To the keys.
    pub key: Linear,
    /// To the values.
    pub value: Linear,
    /// From the results of all heads.
    pub output: Linear,
    head_size: usize,
    rotary: Option<Rotary>,
    dropout: Dropout,
}

impl Attention {
    /// An f32 layer with `heads` that share the `width` among them.
    #[track_caller]
    pub fn new(rng: &mut Rng, width: usize, heads: usize) -> Self {
        assert!(
            heads > 0 && width.is_multiple_of(heads),
            "Attention: the width {width} does not divide among {heads} heads"
        );
        Self::grouped(rng, width, heads, heads, width / heads)
    }

    /// A layer in which groups of neighbouring heads share one of `kv_heads` keys and values.
    #[track_caller]
    pub fn grouped(
        rng: &mut Rng,
        width: usize,
        heads: usize,
        kv_heads: usize,
        head_size: usize,
    ) -> Self {
        assert!(
            heads > 0 && head_size > 0 && heads.is_multiple_of(kv_heads),
            "Attention: {heads} heads of size {head_size} do not divide into {kv_heads} groups"
        );
        Self {
            query: Linear::new(rng, width, heads * head_size),
            key: Linear::new(rng, width, kv_heads * head_size),
            value: Linear::new(rng, width, kv_heads * head_size),
            output: Linear::new(rng, heads * head_size, width),
            head_size,
            rotary: None,
            dropout: Dropout::default(),
        }
    }

    /// Turns the queries and the keys by their positions.
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Drops this share of the attention's weights in training.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: Dropout::new(rate), ..self }
    }

    /// The same layer with no biases.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        self.update_parts(|_, layer: &mut Linear| layer.bias = None);
        self
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.key.weight.shape().last().map_or(0, |width| width / self.head_size)
    }

    /// An empty cache with room for `capacity` positions of each of `batch` sequences.
    #[track_caller]
    pub fn cache(&self, batch: usize, capacity: usize) -> KvCache {
        let shape = [batch, self.kv_heads(), capacity, self.head_size];
        KvCache::new(shape, self.key.weight.dtype())
    }

    /// Lets the positions of `x` attend to each other. With a cache they come after those that it
    /// holds, attend to them too, and are added to it. The keys of the mask are then its capacity.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        mask: &Mask,
        cache: Option<&mut KvCache>,
        mode: &mut Mode,
    ) -> Tensor {
        self.between(x, x, mask, cache, mode)
    }

    /// Lets the positions of `x` attend to those of `memory`, such as an encoder's output.
    #[track_caller]
    pub fn forward_cross(
        &self,
        x: &Tensor,
        memory: &Tensor,
        mask: &Mask,
        mode: &mut Mode,
    ) -> Tensor {
        self.between(x, memory, mask, None, mode)
    }

    #[track_caller]
    fn between(
        &self,
        x: &Tensor,
        memory: &Tensor,
        mask: &Mask,
        cache: Option<&mut KvCache>,
        mode: &mut Mode,
    ) -> Tensor {
        // One head of keys serves all queries, wherever those are.
        let [queries, keys] =
            [&self.query, &self.key].map(|layer| Shard::of(&layer.weight).is_split());
        assert!(
            queries == keys || (queries && self.kv_heads() == 1),
            "Attention: the heads of the queries and of the keys are not split alike. Give each \
             model its own tensor_parallel"
        );
        one_program!({
            let start = cache.as_ref().map(|cache| cache.len.clone());
            let queries = self.turned(self.heads(&self.query, x), start.as_ref());
            let mut keys = self.turned(self.heads(&self.key, memory), start.as_ref());
            let (mut values, mut poison) = (self.heads(&self.value, memory), None);
            if let Some(cache) = cache {
                let fits = cache.append(&keys, &values);
                poison = Some(fits.select(0.0, f32::NAN).cast(x.dtype()));
                (keys, values) = (cache.keys.clone(), cache.values.clone());
            }
            let mixed =
                attend([&queries, &keys, &values], mask, start.as_ref(), self.dropout, mode);
            let shape = [x.shape()[0], x.shape()[1], queries.shape()[1] * self.head_size];
            let y = self.output.forward(&mixed.swapaxes(1, 2).reshape(shape));
            poison.iter().fold(y, |y, poison| y + poison)
        })
    }

    /// The projection of `x`, as `[batch, heads, length, head size]`.
    #[track_caller]
    fn heads(&self, layer: &Linear, x: &Tensor) -> Tensor {
        let &[batch, len, _] = x.shape() else {
            panic!("Attention: {} is not [batch, length, width]", type_of(x));
        };
        let heads = layer.weight.shape()[1] / self.head_size;
        layer.forward(x).reshape([batch, len, heads, self.head_size]).swapaxes(1, 2)
    }

    #[track_caller]
    fn turned(&self, x: Tensor, start: Option<&Tensor>) -> Tensor {
        match &self.rotary {
            Some(rotary) => rotary.forward(&x, &cache::positions(start, x.shape()[2])),
            None => x,
        }
    }
}
