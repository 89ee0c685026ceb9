//! GPT-2, Llama, BERT and ResNet: from a config, or [with pretrained weights](Pretrained).
//!
//! Each is a plain tree of [`gradlo_nn`] layers with public fields, so it can be trained, frozen,
//! given adapters or built into a model of your own.

#![warn(missing_debug_implementations, clippy::return_self_not_must_use)]

mod bert;
mod config;
mod generate;
mod gpt2;
#[cfg(feature = "download")]
mod hub;
mod language;
mod llama;
mod pretrained;
mod repo;
mod resnet;
mod sampling;

pub use bert::{Bert, BertConfig};
pub use generate::{Generation, Generator};
pub use gpt2::{Gpt2, Gpt2Config};
pub use language::{CausalLm, LanguageModel};
pub use llama::{Llama, LlamaConfig};
pub use pretrained::Pretrained;
pub use repo::Repo;
pub use resnet::{ConvNorm, ResNet, ResNetConfig, Residual};
pub use sampling::Sampling;
