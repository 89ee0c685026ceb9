//! What GPT-2 and Llama have in common.

use std::path::Path;

use gradlo_core::bytes::Bytes;
use gradlo_core::functional::type_of;
use gradlo_core::{Error, ErrorKind, Result, Tensor, Tree, Weights};
use gradlo_nn::{Attention, Embedding, KvCache, Linear, Mask, Mode, Norm, TransformerBlock};
use serde_json::Value;

use crate::{Gpt2, Llama, Pretrained, Repo, llama, pretrained};

/// A model that predicts each next token from those before it. Sequences of different lengths are
/// padded at their end, which needs no mask.
pub trait LanguageModel: Tree + Sized {
    /// The last layer's features `[batch, length, width]` for integers `[batch, length]`, for a
    /// head of your own. With a [`cache`](Self::cache), the tokens follow those that it holds.
    #[track_caller]
    fn hidden(&self, tokens: &Tensor, cache: Option<&mut [KvCache]>, mode: &mut Mode) -> Tensor;

    /// From features `[…, width]` to the logits `[…, vocabulary]` of the next token.
    #[track_caller]
    fn logits(&self, hidden: &Tensor) -> Tensor;

    /// The number of different tokens.
    fn vocab_size(&self) -> usize;

    /// The most tokens that a sequence may have.
    fn context_length(&self) -> usize;

    /// The logits `[batch, length, vocabulary]` of the token after each.
    #[track_caller]
    fn forward(&self, tokens: &Tensor, mode: &mut Mode) -> Tensor {
        gradlo_core::one_program!(self.logits(&self.hidden(tokens, None, mode)))
    }

    /// An empty cache for each attention layer.
    fn cache(&self, batch: usize, capacity: usize) -> Vec<KvCache> {
        self.named_parts::<Attention>()
            .iter()
            .map(|(_, layer)| layer.cache(batch, capacity))
            .collect()
    }
}

/// Checks the tokens of a model that takes up to `context` of them, and returns their length.
#[track_caller]
pub(crate) fn length(model: &str, tokens: &Tensor, context: usize) -> usize {
    match *tokens.shape() {
        [_, len] if len <= context => len,
        _ => panic!(
            "{model}: the tokens {} are not [batch, length] with a length of at most {context}",
            type_of(tokens)
        ),
    }
}

#[track_caller]
pub(crate) fn decode<N: Norm>(
    blocks: &[TransformerBlock<N>],
    mut x: Tensor,
    mut cache: Option<&mut [KvCache]>,
    mode: &mut Mode,
) -> Tensor {
    let caches = cache.as_ref().map_or(blocks.len(), |cache| cache.len());
    assert!(
        caches == blocks.len(),
        "the model has {} layers, and its cache {caches}",
        blocks.len()
    );
    for (at, block) in blocks.iter().enumerate() {
        x = block.forward(&x, &Mask::causal(), cache.as_mut().map(|cache| &mut cache[at]), mode);
    }
    x
}

/// By the head, or else by the tokens' vectors.
#[track_caller]
pub(crate) fn logits(head: Option<&Linear>, tokens: &Embedding, hidden: &Tensor) -> Tensor {
    match head {
        Some(head) => head.forward(hidden),
        None => tokens.logits(hidden),
    }
}

/// Whichever language model a config describes.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CausalLm {
    Gpt2(Gpt2),
    Llama(Llama),
}

macro_rules! either {
    ($self:ident.$($call:tt)*) => {
        match $self {
            Self::Gpt2(model) => model.$($call)*,
            Self::Llama(model) => model.$($call)*,
        }
    };
}

impl LanguageModel for CausalLm {
    fn hidden(&self, tokens: &Tensor, cache: Option<&mut [KvCache]>, mode: &mut Mode) -> Tensor {
        either!(self.hidden(tokens, cache, mode))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        either!(self.logits(hidden))
    }

    fn vocab_size(&self) -> usize {
        either!(self.vocab_size())
    }

    fn context_length(&self) -> usize {
        either!(self.context_length())
    }
}

impl Pretrained for CausalLm {
    fn from_pretrained(name: impl AsRef<Path>) -> Result<Self> {
        let repo = Repo::open(name)?;
        let kind = repo.json::<Value>("config.json")?["model_type"].clone();
        match kind.as_str() {
            Some("gpt2") => pretrained::load(&repo).map(Self::Gpt2),
            Some(kind) if llama::FAMILY.contains(&kind) => pretrained::load(&repo).map(Self::Llama),
            _ => {
                let message = format!(
                    "cannot load {repo}: its `model_type` is {kind}, and neither \"gpt2\" nor one \
                     of {:?}",
                    llama::FAMILY
                );
                Err(Error::new(ErrorKind::Mismatch, message))
            }
        }
    }

    fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        either!(self.save_pretrained(folder))
    }
}

pub(crate) const HEAD: &str = "lm_head.weight";

/// The file of a tied model may hold the tokens' vectors a second time, as its head. A head with
/// other values stays, and is reported as unexpected.
pub(crate) fn without_tied_head(weights: Weights, tokens: &str) -> Weights {
    let bytes = |name| Bytes::of(weights.get(name)?).ok();
    let is_copy =
        bytes(HEAD).is_some_and(|head| bytes(tokens).is_some_and(|tokens| *head == *tokens));
    weights.flat_map(|name, x| (!is_copy || name != HEAD).then_some((name, x)))
}
