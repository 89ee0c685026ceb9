//! Llama and its family: a decoder with rotary positions, grouped queries, RMS norm and SwiGLU.

use std::f64::consts::TAU;

use gradlo_core::{Rng, Select, Tensor, Tree, Weights};
use gradlo_nn::{
    Attention, Embedding, FeedForward, Init, KvCache, Linear, Mode, RmsNorm, Rotary,
    TransformerBlock,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::LanguageModel;
use crate::config::{Others, Shared, activation, check_divides, check_sizes, require};
use crate::language::{HEAD, decode, length, logits, without_tied_head};
use crate::pretrained::{Architecture, accept_types, pretrained, renamed};

pub(crate) const FAMILY: [&str; 3] = ["llama", "mistral", "qwen2"];

/// The entries of `transformers`' `LlamaConfig`, with its defaults: Llama 7B.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct LlamaConfig {
    /// `llama`, `mistral` or `qwen2`.
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_key_value_heads: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_dim: Option<usize>,
    pub hidden_act: String,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    pub attention_bias: bool,
    pub attention_dropout: f64,
    pub mlp_bias: bool,
    pub initializer_range: f64,
    pub tie_word_embeddings: bool,
    /// All other entries. Of `rope_scaling`, the types `linear` and `llama3`
    /// are known.
    #[serde(flatten)]
    pub others: Others,
}

impl Default for LlamaConfig {
    fn default() -> Self {
        Self {
            model_type: "llama".into(),
            vocab_size: 32_000,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            hidden_act: "silu".into(),
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            rope_theta: 1e4,
            attention_bias: false,
            attention_dropout: 0.0,
            mlp_bias: false,
            initializer_range: 0.02,
            tie_word_embeddings: false,
            others: Others::new(),
        }
    }
}

impl LlamaConfig {
    fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    fn rotary(&self) -> Result<Rotary, String> {
        let rope = self.others.get("rope_scaling").unwrap_or(&Value::Null);
        let number = |key: &str| {
            rope[key]
                .as_f64()
                .filter(|x| *x > 0.0)
                .ok_or(format!("the rope needs a positive `{key}`"))
        };
        let (base, size) = (self.rope_theta, self.head_size());
        if !size.is_multiple_of(2)
            || base <= 0.0
            || number("partial_rotary_factor").is_ok_and(|share| share != 1.0)
        {
            return Err(format!(
                "the rope needs whole heads of an even size and a positive base, not {size} and \
                 {base}"
            ));
        }
        let mut rotary = Rotary::new(size, base);
        for frequency in &mut rotary.frequencies {
            // The share of a frequency that is not slowed down.
            let kept = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
                None | Some("default") => continue,
                Some("linear") => 0.0,
                Some("llama3") => {
                    let turns =
                        number("original_max_position_embeddings")? * f64::from(*frequency) / TAU;
                    let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                    if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) }
                }
                Some(other) => return Err(format!("gradlo lacks the rope type {other:?}")),
            };
            *frequency *= (kept + (1.0 - kept) / number("factor")?) as f32;
        }
        Ok(rotary)
    }
}

/// Llama, Mistral or Qwen2, used through [`LanguageModel`].
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Llama {
    /// The tokens' vectors, which also give the logits if there is no head.
    pub tokens: Embedding,
    /// The layers.
    pub blocks: Vec<TransformerBlock<RmsNorm>>,
    /// After the last block.
    pub norm: RmsNorm,
    /// The output layer, unless it is tied.
    pub head: Option<Linear>,
    #[tree(static)]
    config: Shared<LlamaConfig>,
}

pretrained!(Llama, LlamaConfig);

impl LanguageModel for Llama {
    fn hidden(&self, tokens: &Tensor, cache: Option<&mut [KvCache]>, mode: &mut Mode) -> Tensor {
        length("Llama", tokens, self.context_length());
        let capacity = cache
            .iter()
            .flat_map(|cache| cache.first())
            .map(|cache| cache.keys.shape()[2])
            .sum::<usize>();
        assert!(
            capacity <= self.context_length(),
            "Llama: a cache of {capacity} is longer than the context of {}",
            self.context_length()
        );
        self.norm.forward(&decode(&self.blocks, self.tokens.forward(tokens), cache, mode))
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        logits(self.head.as_ref(), &self.tokens, hidden)
    }

    fn vocab_size(&self) -> usize {
        self.tokens.weight.shape()[0]
    }

    /// Mistral's attention sees only a window, and gradlo goes as far as that makes no difference.
    fn context_length(&self) -> usize {
        let LlamaConfig { model_type, max_position_embeddings, others, .. } = self.config();
        let window = others
            .get("sliding_window")
            .map_or(Some(4096), Value::as_u64)
            .filter(|_| model_type == "mistral");
        window.map_or(*max_position_embeddings, |window| {
            (window as usize).min(*max_position_embeddings)
        })
    }
}

impl Architecture for Llama {
    type Config = LlamaConfig;

    /// `transformers` 5 keeps the rope in one entry. Both it and version 4 read the older two.
    fn accept(config: Value) -> Result<Value, String> {
        let mut config = accept_types(config, &FAMILY)?;
        let given =
            ["rope_scaling", "rope_parameters"].map(|key| config.as_object_mut()?.remove(key));
        if let Some(Value::Object(mut rope)) =
            given.into_iter().flatten().find(|rope| !rope.is_null())
        {
            if let Some(base) = rope.remove("rope_theta") {
                config["rope_theta"] = base;
            }
            config["rope_scaling"] = rope.into();
        }
        Ok(config)
    }

    fn check(c: &LlamaConfig) -> Result<(), String> {
        let (heads, size) = (c.num_attention_heads, c.head_size());
        let sizes = [
            c.vocab_size,
            c.hidden_size,
            c.intermediate_size,
            heads,
            c.kv_heads(),
            size,
            heads.saturating_mul(size),
        ];
        check_sizes(c.num_hidden_layers, &sizes, &[c.attention_dropout])?;
        check_divides(heads, c.kv_heads())?;
        activation(&c.hidden_act)?;
        c.rotary()?;
        let usual = [
            ("is_causal", true.into()),
            ("use_sliding_window", false.into()),
            ("rope_interleaved", false.into()),
            ("partial_rotary_factor", 1.0.into()),
            ("rope_parameters", Value::Null),
        ];
        accept_types(serde_json::json!({"model_type": c.model_type}), &FAMILY)?;
        require(&c.others, &usual)
    }

    fn build(rng: &mut Rng, c: &LlamaConfig) -> Self {
        let (width, norm) = (c.hidden_size, || RmsNorm::new(c.hidden_size).epsilon(c.rms_norm_eps));
        let (activation, rotary) =
            activation(&c.hidden_act).ok().zip(c.rotary().ok()).expect("they were checked");
        let block = |_| {
            let attention =
                Attention::grouped(rng, width, c.num_attention_heads, c.kv_heads(), c.head_size());
            let mut attention = attention.rotary(rotary.clone()).dropout(c.attention_dropout);
            if c.model_type == "qwen2" {
                attention.output.bias = None;
            } else if !c.attention_bias {
                attention = attention.without_bias();
            }
            let mlp = FeedForward::gated(rng, width, c.intermediate_size, activation);
            TransformerBlock::new(
                attention,
                if c.mlp_bias { mlp } else { mlp.without_bias() },
                norm,
            )
        };
        let mut model = Self {
            blocks: (0..c.num_hidden_layers).map(block).collect(),
            tokens: Embedding::new(rng, c.vocab_size, width),
            norm: norm(),
            head: (!c.tie_word_embeddings)
                .then(|| Linear::new(rng, width, c.vocab_size).without_bias()),
            // The classes of `transformers` differ in their default.
            config: Shared::new(&LlamaConfig {
                num_key_value_heads: Some(c.kv_heads()),
                ..c.clone()
            }),
        };
        Init::Normal(c.initializer_range).apply(&mut model, rng, Select::matrices());
        model
    }

    fn own_config(&self) -> &LlamaConfig {
        &self.config.0
    }

    fn class(&self) -> (&str, &str) {
        match &self.config().model_type[..] {
            "mistral" => ("mistral", "MistralForCausalLM"),
            "qwen2" => ("qwen2", "Qwen2ForCausalLM"),
            _ => ("llama", "LlamaForCausalLM"),
        }
    }

    fn their_name(&self, path: &str) -> String {
        renamed(
            path,
            &[
                ("tokens", "model.embed_tokens"),
                ("blocks", "model.layers"),
                ("attention_norm", "input_layernorm"),
                ("attention", "self_attn"),
                ("query", "q_proj"),
                ("key", "k_proj"),
                ("value", "v_proj"),
                ("output", "o_proj"),
                ("mlp_norm", "post_attention_layernorm"),
                ("gate", "gate_proj"),
                ("up", "up_proj"),
                ("down", "down_proj"),
                ("norm", "model.norm"),
                ("head", "lm_head"),
            ],
        )
    }

    fn tidy(&self, weights: Weights) -> Weights {
        let weights = weights.flat_map(|name, x| match &name[..] {
            HEAD => Some((name, x)),
            _ if name.ends_with(".inv_freq") => None,
            _ => Some((format!("model.{}", name.trim_start_matches("model.")), x)),
        });
        match self.head {
            Some(_) => weights,
            None => without_tied_head(weights, "model.embed_tokens.weight"),
        }
    }
}
