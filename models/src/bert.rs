//! BERT: an encoder with learned positions, and layer norm after each layer.

use gradlo_core::{Rng, Select, Tensor, Tree, Weights, one_program};
use gradlo_nn::{
    Attention, Dropout, Embedding, FeedForward, Init, LayerNorm, Linear, Mask, Mode,
    TransformerBlock,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{self, Others, Shared, activation, check_divides, check_sizes, require};
use crate::language::length;
use crate::pretrained::{Architecture, accept_types, pretrained, renamed};

const ENCODER: &str = "BertModel";
const SEQUENCES: &str = "BertForSequenceClassification";
const TOKENS: &str = "BertForTokenClassification";

/// The entries of `transformers`' `BertConfig`, with its defaults: BERT base.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct BertConfig {
    /// `BertForSequenceClassification` and `BertForTokenClassification` have a head.
    pub architectures: Option<Vec<String>>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    pub hidden_act: String,
    pub hidden_dropout_prob: f64,
    pub attention_probs_dropout_prob: f64,
    pub classifier_dropout: Option<f64>,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub layer_norm_eps: f64,
    pub initializer_range: f64,
    /// All other entries.
    #[serde(flatten)]
    pub others: Others,
}

impl Default for BertConfig {
    fn default() -> Self {
        Self {
            architectures: None,
            vocab_size: 30_522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: "gelu".into(),
            hidden_dropout_prob: 0.1,
            attention_probs_dropout_prob: 0.1,
            classifier_dropout: None,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            layer_norm_eps: 1e-12,
            initializer_range: 0.02,
            others: Others::new(),
        }
    }
}

impl BertConfig {
    /// The names of the classes of a head, by their labels.
    pub fn classes(&self) -> Vec<String> {
        config::classes(&self.others)
    }

    fn is(&self, class: &str) -> bool {
        self.architectures.iter().flatten().any(|own| own == class)
    }
}

/// BERT, with or without a head for classes. The heads of its pretraining are not loaded.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Bert {
    /// The tokens' vectors.
    pub tokens: Embedding,
    /// The positions' vectors.
    pub positions: Embedding,
    /// The vectors that tell the first text of a pair from the second.
    pub segments: Embedding,
    /// After their sum.
    pub norm: LayerNorm,
    /// The layers.
    pub blocks: Vec<TransformerBlock>,
    /// From the first token's features to those of the sequence. Models of single tokens have
    /// none.
    pub pooler: Option<Linear>,
    /// To the logits.
    pub head: Option<Linear>,
    #[tree(static)]
    config: Shared<BertConfig>,
}

pretrained!(Bert, BertConfig);

impl Bert {
    /// The features `[batch, length, width]` of integers `[batch, length]`. The `mask` has their
    /// shape, and is false or 0 for padding. The `segments` have it too, and are 0 by default.
    #[track_caller]
    pub fn hidden(
        &self,
        tokens: &Tensor,
        mask: &Tensor,
        segments: Option<&Tensor>,
        mode: &mut Mode,
    ) -> Tensor {
        let (len, mask) =
            (length("Bert", tokens, self.positions.weight.shape()[0]), Mask::all().keys(mask));
        let x = self.tokens.forward(tokens)
            + self.segments.forward(segments.unwrap_or(&0.into()))
            + self.positions.forward(&Tensor::arange(len));
        let mut x =
            Dropout::new(self.config().hidden_dropout_prob).forward(&self.norm.forward(&x), mode);
        for block in &self.blocks {
            x = block.forward(&x, &mask, None, mode);
        }
        x
    }

    /// From those features to the logits: `[batch, classes]`, or without a pooler
    /// `[batch, length, classes]`.
    #[track_caller]
    pub fn logits(&self, hidden: &Tensor, mode: &mut Mode) -> Tensor {
        let Some(head) = &self.head else {
            panic!("Bert: this model has no head: add one with with_new_head")
        };
        let rate = self.config().classifier_dropout.unwrap_or(self.config().hidden_dropout_prob);
        one_program!({
            let features = match &self.pooler {
                Some(pooler) => pooler.forward(&hidden.slice((.., 0))).tanh(),
                None => hidden.clone(),
            };
            head.forward(&Dropout::new(rate).forward(&features, mode))
        })
    }

    /// The same encoder under a new head that gives each sequence one of these classes.
    #[must_use]
    pub fn with_new_head(self, rng: &mut Rng, classes: &[impl AsRef<str>]) -> Self {
        let mut config =
            BertConfig { architectures: Some(vec![SEQUENCES.into()]), ..self.config().clone() };
        config::set_classes(&mut config.others, classes);
        let mut dense = |outputs| {
            let mut layer = Linear::new(rng, config.hidden_size, outputs);
            Init::Normal(config.initializer_range).apply(&mut layer, rng, "weight");
            Some(layer.cast_params(self.norm.weight.dtype()))
        };
        let (head, pooler) =
            (dense(classes.len()), self.pooler.clone().or_else(|| dense(config.hidden_size)));
        Self { head, pooler, config: Shared::new(&config), ..self }
    }
}

impl Architecture for Bert {
    type Config = BertConfig;

    fn accept(config: Value) -> Result<Value, String> {
        accept_types(config, &["bert"])
    }

    fn check(c: &BertConfig) -> Result<(), String> {
        let sizes = [
            c.vocab_size,
            c.hidden_size,
            c.num_attention_heads,
            c.intermediate_size,
            c.max_position_embeddings,
            c.type_vocab_size,
        ];
        let rates = [
            c.hidden_dropout_prob,
            c.attention_probs_dropout_prob,
            c.classifier_dropout.unwrap_or(0.0),
        ];
        check_sizes(c.num_hidden_layers, &sizes, &rates)?;
        check_divides(c.hidden_size, c.num_attention_heads)?;
        activation(&c.hidden_act)?;
        require(
            &c.others,
            &[("position_embedding_type", "absolute".into()), ("is_decoder", false.into())],
        )
    }

    fn build(rng: &mut Rng, c: &BertConfig) -> Self {
        let (width, norm) =
            (c.hidden_size, || LayerNorm::new(c.hidden_size).epsilon(c.layer_norm_eps));
        let activation = activation(&c.hidden_act).expect("it was checked");
        let block = |_| {
            let attention = Attention::new(rng, width, c.num_attention_heads)
                .dropout(c.attention_probs_dropout_prob);
            let mlp = FeedForward::new(rng, width, c.intermediate_size, activation);
            TransformerBlock::new(attention, mlp, norm).norm_last().dropout(c.hidden_dropout_prob)
        };
        let mut model = Self {
            blocks: (0..c.num_hidden_layers).map(block).collect(),
            tokens: Embedding::new(rng, c.vocab_size, width),
            positions: Embedding::new(rng, c.max_position_embeddings, width),
            segments: Embedding::new(rng, c.type_vocab_size, width),
            norm: norm(),
            pooler: (!c.is(TOKENS)).then(|| Linear::new(rng, width, width)),
            head: (c.is(SEQUENCES) || c.is(TOKENS))
                .then(|| Linear::new(rng, width, c.classes().len())),
            config: Shared::new(c),
        };
        Init::Normal(c.initializer_range).apply(&mut model, rng, Select::matrices());
        model
    }

    fn fit_to(&mut self, weights: &Weights) {
        // Files of any class come with and without a pooler, and a model of tokens uses none.
        let has_pooler = weights.iter().any(|(name, _)| name.ends_with("pooler.dense.weight"));
        if self.head.is_none() {
            let width = self.config().hidden_size;
            self.pooler = has_pooler
                .then(|| gradlo_core::eval_shape(|| Linear::new(&mut Rng::new(0), width, width)));
        }
    }

    fn own_config(&self) -> &BertConfig {
        &self.config.0
    }

    fn class(&self) -> (&str, &str) {
        (
            "bert",
            [SEQUENCES, TOKENS]
                .into_iter()
                .find(|class| self.config().is(class))
                .unwrap_or(ENCODER),
        )
    }

    fn their_name(&self, path: &str) -> String {
        let name = renamed(
            path,
            &[
                ("tokens", "embeddings.word_embeddings"),
                ("positions", "embeddings.position_embeddings"),
                ("segments", "embeddings.token_type_embeddings"),
                ("norm", "embeddings.LayerNorm"),
                ("blocks", "encoder.layer"),
                ("query", "self.query"),
                ("key", "self.key"),
                ("value", "self.value"),
                ("output", "output.dense"),
                ("attention_norm", "attention.output.LayerNorm"),
                ("mlp.up", "intermediate.dense"),
                ("mlp.down", "output.dense"),
                ("mlp_norm", "output.LayerNorm"),
                ("pooler", "pooler.dense"),
                ("head", "classifier"),
            ],
        );
        self.prefixed(&name)
    }

    fn tidy(&self, weights: Weights) -> Weights {
        weights.flat_map(|name, x| {
            let name =
                renamed(name.trim_start_matches("bert."), &[("gamma", "weight"), ("beta", "bias")]);
            let is_unused = name.starts_with("cls.")
                || name.ends_with(".position_ids")
                || (name.starts_with("pooler.") && self.pooler.is_none());
            (!is_unused).then(|| (self.prefixed(&name), x))
        })
    }
}

impl Bert {
    /// Under a head, they keep the encoder in a field.
    fn prefixed(&self, name: &str) -> String {
        if self.head.is_none() || name.starts_with("classifier.") {
            name.into()
        } else {
            format!("bert.{name}")
        }
    }
}
