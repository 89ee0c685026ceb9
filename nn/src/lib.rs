//! Layers and losses. A model is a struct of layers that derives `Tree`.
//!
//! Every `forward` takes `&self`. A layer that acts differently in training also takes a [`Mode`].
//! Channels and features lie along the last axis.

#![warn(missing_debug_implementations, clippy::return_self_not_must_use)]

mod activation;
mod attention;
mod batch_norm;
mod conv;
mod cross_entropy;
mod dropout;
mod embedding;
mod init;
mod linear;
mod lora;
mod loss;
mod mlp;
mod mode;
mod norm;
mod parallel;
mod pool;
mod recurrent;
mod transformer;

pub use activation::{Activation, Activations};
pub use attention::{Attention, KvCache, Mask, Rotary, attention};
pub use batch_norm::BatchNorm;
pub use conv::{Conv, ConvTranspose};
pub use cross_entropy::CrossEntropy;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use gradlo_core::functional::{cross_entropy, dense};
pub use init::Init;
pub use linear::Linear;
pub use lora::{Lora, add_lora, load_lora, merge_lora};
pub use loss::{
    absolute_error, binary_cross_entropy_with_logits, cosine_similarity, huber, kl_divergence,
    soft_cross_entropy, squared_error,
};
pub use mlp::Mlp;
pub use mode::Mode;
pub use norm::{GroupNorm, LayerNorm, Norm, RmsNorm};
pub use parallel::tensor_parallel;
pub use pool::{Pool, adaptive_average_pool, adaptive_max_pool};
pub use recurrent::{Gru, Lstm, Recurrent};
pub use transformer::{FeedForward, TransformerBlock};
