//! The blocks that transformers are stacked from.

use gradlo_core::{Rng, Tensor, Tree, one_program};

use crate::{Activation, Attention, Dropout, KvCache, LayerNorm, Linear, Mask, Mode, Norm};

/// `down(activation(up(x)))`, or with a gate `down(activation(gate(x)) · up(x))`.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct FeedForward {
    /// From the width to the hidden size.
    pub gate: Option<Linear>,
    /// From the width to the hidden size.
    pub up: Linear,
    /// And back.
    pub down: Linear,
    activation: Activation,
}

impl FeedForward {
    /// An f32 layer without a gate.
    #[track_caller]
    pub fn new(rng: &mut Rng, width: usize, hidden: usize, activation: Activation) -> Self {
        let (up, down) = (Linear::new(rng, width, hidden), Linear::new(rng, hidden, width));
        Self { gate: None, up, down, activation }
    }

    /// A layer with a gate. With [`Activation::Silu`] it is SwiGLU.
    #[track_caller]
    pub fn gated(rng: &mut Rng, width: usize, hidden: usize, activation: Activation) -> Self {
        Self {
            gate: Some(Linear::new(rng, width, hidden)),
            ..Self::new(rng, width, hidden, activation)
        }
    }

    /// The same layer with no biases.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        self.update_parts(|_, layer: &mut Linear| layer.bias = None);
        self
    }

    /// Applies the layer along the last axis.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        one_program!(self.down.forward(&match &self.gate {
            Some(gate) => self.activation.forward(&gate.forward(x)) * self.up.forward(x),
            None => self.activation.forward(&self.up.forward(x)),
        }))
    }
}

/// Attention and then a feed-forward layer, each with a norm and added to its input.
///
/// ```
/// # use gradlo::{nn::*, prelude::*};
/// let rng = &mut Rng::new(0);
/// let (attention, mlp) = (Attention::new(rng, 64, 4), FeedForward::new(rng, 64, 256, Activation::Gelu));
/// let block = TransformerBlock::new(attention, mlp, || LayerNorm::new(64)).dropout(0.1);
/// let y = block.forward(&Tensor::ones([2, 10, 64]), &Mask::causal(), None, &mut Mode::eval());
/// assert_eq!(y.shape(), [2, 10, 64]);
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct TransformerBlock<N = LayerNorm> {
    /// The norm of the attention.
    pub attention_norm: N,
    /// Among the positions of the input.
    pub attention: Attention,
    /// The norm of the next.
    pub cross_norm: Option<N>,
    /// In a decoder, from the input to the encoder's output.
    pub cross_attention: Option<Attention>,
    /// The norm of the feed-forward layer.
    pub mlp_norm: N,
    /// The feed-forward layer.
    pub mlp: FeedForward,
    dropout: Dropout,
    is_norm_first: bool,
}

impl<N: Norm> TransformerBlock<N> {
    /// A block of `x + layer(norm(x))`, as in GPT-2 and Llama.
    pub fn new(attention: Attention, mlp: FeedForward, norm: impl Fn() -> N) -> Self {
        let (attention_norm, mlp_norm, dropout) = (norm(), norm(), Dropout::default());
        Self {
            attention_norm,
            attention,
            cross_norm: None,
            cross_attention: None,
            mlp_norm,
            mlp,
            dropout,
            is_norm_first: true,
        }
    }

    /// Makes it `norm(x + layer(x))`, as in BERT and the first transformer.
    #[must_use]
    pub fn norm_last(self) -> Self {
        Self { is_norm_first: false, ..self }
    }

    /// Drops this share of each layer's result in training.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: Dropout::new(rate), ..self }
    }

    /// Makes it a decoder's block, for [`forward_cross`](Self::forward_cross).
    #[must_use]
    pub fn cross_attention(self, attention: Attention, norm: N) -> Self {
        Self { cross_norm: Some(norm), cross_attention: Some(attention), ..self }
    }

    /// Applies the block to `[batch, length, width]`. See [`Attention::forward`] for the cache.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        mask: &Mask,
        cache: Option<&mut KvCache>,
        mode: &mut Mode,
    ) -> Tensor {
        assert!(
            self.cross_attention.is_none(),
            "TransformerBlock: this block needs a memory: call forward_cross"
        );
        one_program!(self.feed(&self.attend(x, mask, cache, mode), mode))
    }

    /// As [`forward`](Self::forward), with attention to a memory under its own mask in between.
    #[track_caller]
    pub fn forward_cross(
        &self,
        x: &Tensor,
        mask: &Mask,
        memory: &Tensor,
        memory_mask: &Mask,
        cache: Option<&mut KvCache>,
        mode: &mut Mode,
    ) -> Tensor {
        let (Some(norm), Some(cross)) = (&self.cross_norm, &self.cross_attention) else {
            panic!(
                "TransformerBlock: this block has no attention for a memory: add it with cross_attention"
            );
        };
        one_program!({
            let x = self.attend(x, mask, cache, mode);
            let y = cross.forward_cross(&self.enter(norm, &x), memory, memory_mask, mode);
            self.feed(&self.leave(norm, &x, &y, mode), mode)
        })
    }

    #[track_caller]
    fn attend(
        &self,
        x: &Tensor,
        mask: &Mask,
        cache: Option<&mut KvCache>,
        mode: &mut Mode,
    ) -> Tensor {
        let y = self.attention.forward(&self.enter(&self.attention_norm, x), mask, cache, mode);
        self.leave(&self.attention_norm, x, &y, mode)
    }

    #[track_caller]
    fn feed(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        self.leave(&self.mlp_norm, x, &self.mlp.forward(&self.enter(&self.mlp_norm, x)), mode)
    }

    #[track_caller]
    fn enter(&self, norm: &N, x: &Tensor) -> Tensor {
        if self.is_norm_first { norm.forward(x) } else { x.clone() }
    }

    #[track_caller]
    fn leave(&self, norm: &N, x: &Tensor, y: &Tensor, mode: &mut Mode) -> Tensor {
        let sum = x + self.dropout.forward(y, mode);
        if self.is_norm_first { sum } else { norm.forward(&sum) }
    }
}
