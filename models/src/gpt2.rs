//! GPT-2: a decoder with learned positions, and layer norm before each layer.

use gradlo_core::{Rng, Select, Tensor, Tree, Weights};
use gradlo_nn::{
    Attention, Dropout, Embedding, FeedForward, Init, KvCache, LayerNorm, Linear, Mode,
    TransformerBlock,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::LanguageModel;
use crate::config::{Others, Shared, activation, check_divides, check_sizes, require};
use crate::language::{HEAD, decode, length, logits, without_tied_head};
use crate::pretrained::{Architecture, accept_types, pretrained, renamed};

/// The entries of `transformers`' `GPT2Config`, with its defaults: the smallest GPT-2.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Gpt2Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub n_inner: Option<usize>,
    pub activation_function: String,
    pub resid_pdrop: f64,
    pub embd_pdrop: f64,
    pub attn_pdrop: f64,
    pub layer_norm_epsilon: f64,
    pub initializer_range: f64,
    pub tie_word_embeddings: bool,
    /// All other entries.
    #[serde(flatten)]
    pub others: Others,
}

impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50_257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            resid_pdrop: 0.1,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            initializer_range: 0.02,
            tie_word_embeddings: true,
            others: Others::new(),
        }
    }
}

/// GPT-2, used through [`LanguageModel`].
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Gpt2 {
    /// The tokens' vectors, which also give the logits if there is no head.
    pub tokens: Embedding,
    /// The positions' vectors.
    pub positions: Embedding,
    /// The layers.
    pub blocks: Vec<TransformerBlock>,
    /// After the last block.
    pub norm: LayerNorm,
    /// The output layer, unless it is tied.
    pub head: Option<Linear>,
    dropout: Dropout,
    #[tree(static)]
    config: Shared<Gpt2Config>,
}

pretrained!(Gpt2, Gpt2Config);

impl LanguageModel for Gpt2 {
    fn hidden(&self, tokens: &Tensor, cache: Option<&mut [KvCache]>, mode: &mut Mode) -> Tensor {
        let len = length("Gpt2", tokens, self.context_length());
        let first = cache.as_ref().and_then(|cache| cache.first());
        let positions =
            first.map_or_else(|| Tensor::arange(len), |cache| cache.next_positions(len));
        let x = self
            .dropout
            .forward(&(self.tokens.forward(tokens) + self.positions.forward(&positions)), mode);
        self.norm.forward(&decode(&self.blocks, x, cache, mode))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        logits(self.head.as_ref(), &self.tokens, hidden)
    }

    fn vocab_size(&self) -> usize {
        self.tokens.weight.shape()[0]
    }

    fn context_length(&self) -> usize {
        self.positions.weight.shape()[0]
    }
}

/// They keep the three projections of attention side by side, in one tensor.
const PROJECTIONS: [&str; 3] = [".attn.query.", ".attn.key.", ".attn.value."];
const JOINED: &str = ".attn.c_attn.";

impl Architecture for Gpt2 {
    type Config = Gpt2Config;
    /// All but the head, which `tidy` turns.
    const TURNS_DENSE: bool = false;

    fn accept(config: Value) -> Result<Value, String> {
        accept_types(config, &["gpt2"])
    }

    fn check(c: &Gpt2Config) -> Result<(), String> {
        let sizes = [c.vocab_size, c.n_positions, c.n_embd, c.n_head, c.n_inner.unwrap_or(1)];
        check_sizes(c.n_layer, &sizes, &[c.resid_pdrop, c.embd_pdrop, c.attn_pdrop])?;
        check_divides(c.n_embd, c.n_head)?;
        activation(&c.activation_function)?;
        let usual = [
            ("is_causal", true),
            ("scale_attn_weights", true),
            ("scale_attn_by_inverse_layer_idx", false),
            ("add_cross_attention", false),
        ];
        require(&c.others, &usual.map(|(key, value)| (key, value.into())))
    }

    fn build(rng: &mut Rng, c: &Gpt2Config) -> Self {
        let (width, norm) = (c.n_embd, || LayerNorm::new(c.n_embd).epsilon(c.layer_norm_epsilon));
        let activation = activation(&c.activation_function).expect("it was checked");
        let block = |_| {
            let attention = Attention::new(rng, width, c.n_head).dropout(c.attn_pdrop);
            let mlp = FeedForward::new(rng, width, c.n_inner.unwrap_or(4 * width), activation);
            let mut block = TransformerBlock::new(attention, mlp, norm).dropout(c.resid_pdrop);
            Init::Normal(c.initializer_range).apply(&mut block, rng, Select::matrices());
            // All of these add to one sum.
            let small = Init::Normal(c.initializer_range / (2.0 * c.n_layer as f64).sqrt());
            small.apply(&mut block, rng, ["attention.output.weight", "mlp.down.weight"]);
            block
        };
        let mut model = Self {
            blocks: (0..c.n_layer).map(block).collect(),
            tokens: Embedding::new(rng, c.vocab_size, width),
            positions: Embedding::new(rng, c.n_positions, width),
            norm: norm(),
            head: (!c.tie_word_embeddings)
                .then(|| Linear::new(rng, width, c.vocab_size).without_bias()),
            dropout: Dropout::new(c.embd_pdrop),
            config: Shared::new(c),
        };
        let outer = Select::new(|path, x| x.ndim() == 2 && !path.starts_with("blocks"));
        Init::Normal(c.initializer_range).apply(&mut model, rng, outer);
        model
    }

    fn own_config(&self) -> &Gpt2Config {
        &self.config.0
    }

    fn class(&self) -> (&str, &str) {
        ("gpt2", "GPT2LMHeadModel")
    }

    fn their_name(&self, path: &str) -> String {
        renamed(
            path,
            &[
                ("tokens", "transformer.wte"),
                ("positions", "transformer.wpe"),
                ("blocks", "transformer.h"),
                ("attention_norm", "ln_1"),
                ("attention.output", "attn.c_proj"),
                ("attention", "attn"),
                ("mlp_norm", "ln_2"),
                ("up", "c_fc"),
                ("down", "c_proj"),
                ("norm", "transformer.ln_f"),
                ("head", "lm_head"),
            ],
        )
    }

    fn tidy(&self, weights: Weights) -> Weights {
        let mut weights = weights.rename(|name| match name {
            HEAD => name.into(),
            _ => format!("transformer.{}", name.trim_start_matches("transformer.")),
        });
        if self.head.is_none() {
            weights = without_tied_head(weights, "transformer.wte.weight");
        }
        weights.flat_map(|name, x| {
            if name.ends_with(".attn.bias") || name.ends_with(".masked_bias") {
                Vec::new()
            } else if name.contains(JOINED)
                && x.shape().last().is_some_and(|len| len.is_multiple_of(3))
            {
                let parts = gradlo_core::one_program!(x.split::<3>(-1));
                PROJECTIONS.map(|own| name.replace(JOINED, own)).into_iter().zip(parts).collect()
            } else if name == HEAD && x.ndim() == 2 {
                vec![(name, x.matrix_transpose())]
            } else {
                vec![(name, x)]
            }
        })
    }

    fn untidy(weights: Weights) -> Weights {
        weights.clone().flat_map(|name, x| {
            match PROJECTIONS.iter().position(|own| name.contains(own)) {
                Some(0) => {
                    let part = |own| {
                        weights.get(&name.replace(PROJECTIONS[0], own)).expect("it was checked")
                    };
                    Some((
                        name.replace(PROJECTIONS[0], JOINED),
                        Tensor::concat(PROJECTIONS.map(part), -1),
                    ))
                }
                Some(_) => None,
                None if name == HEAD => Some((name, x.matrix_transpose())),
                None => Some((name, x)),
            }
        })
    }
}
