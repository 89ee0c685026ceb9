//! The command line, and the model and the data that it names.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Error, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use gradlo::Device;
use gradlo::datasets::{Tokens, map_npy};
use gradlo::models::{CausalLm, LanguageModel, Llama, LlamaConfig, Pretrained, Repo};
use gradlo::prelude::*;

const HEAD_SIZE: usize = 32;
/// The last has its devices closest together.
const AXES: [&str; 3] = ["data", "fsdp", "model"];

/// Trains a Llama-style decoder from scratch, or fine-tunes a pretrained language model.
#[derive(clap::Parser)]
pub struct Args {
    /// A text, an .npy of tokens, or a .bin of u16 tokens. Without it, the tokens are synthetic
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Fine-tune this model of the Hugging Face hub, or of a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", conflicts_with_all = ["width", "layers", "vocabulary", "dropout"])]
    pub model: Option<PathBuf>,
    /// The steps of the whole run, with those that it resumes after
    #[arg(long, default_value_t = 200)]
    pub steps: usize,
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    pub host_devices: Option<usize>,
    /// The devices along each axis, such as data=2,fsdp=2,model=2. `data` and `fsdp` split the
    /// batch, `fsdp` also the state, and `model` the layers [default: all along data]
    #[arg(long, value_name = "AXIS=N", value_delimiter = ',', value_parser = axis)]
    mesh: Vec<(usize, usize)>,
    /// Save here, and resume from the latest checkpoint here. With the feature `buckets`, it may
    /// be a gs:// or s3:// address
    #[arg(long, value_name = "DIR")]
    pub checkpoints: Option<PathBuf>,
    /// The steps between checkpoints. The last three are kept
    #[arg(long, value_name = "N", default_value = "50")]
    pub checkpoint_every: NonZeroUsize,
    /// Write TensorBoard's events here
    #[arg(long, value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,
    /// At the end, save the model here as `transformers` reads it
    #[arg(long, value_name = "DIR", value_parser = PathBufValueParser::new().try_map(local))]
    pub export: Option<PathBuf>,
    /// Sequences in a step, on all devices together
    #[arg(long, default_value_t = 32)]
    pub batch: usize,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 64)]
    pub seq: usize,
    /// The peak of the learning rate [default: 3e-3, or 3e-5 with --model]
    #[arg(long)]
    pub learning_rate: Option<f64>,
    /// Compute in bf16, over f32 weights
    #[arg(long)]
    pub bf16: bool,
    /// The width of a new model, a multiple of 32
    #[arg(long, default_value_t = 128)]
    width: usize,
    /// The layers of a new model
    #[arg(long, default_value_t = 2)]
    layers: usize,
    /// The vocabulary of a new model, for which each byte of a text is a token
    #[arg(long, default_value = "256")]
    vocabulary: NonZeroUsize,
    /// The dropout of a new model's attention
    #[arg(long, default_value_t = 0.0)]
    dropout: f64,
    /// Sets the initial weights, the order of the data and the dropout
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// Saving would refuse an address too, but only after the training.
fn local(path: PathBuf) -> anyhow::Result<PathBuf> {
    ensure!(!path.to_string_lossy().contains(":/"), "only checkpoints can go to gs:// or s3://");
    Ok(path)
}

fn axis(text: &str) -> anyhow::Result<(usize, usize)> {
    let (name, size) = text.split_once('=').context("write an axis as NAME=N")?;
    let axis = AXES.iter().position(|known| name.trim().eq_ignore_ascii_case(known));
    Ok((axis.with_context(|| format!("the axes are {AXES:?}"))?, size.trim().parse()?))
}

impl Args {
    pub fn mesh(&self, devices: &[Device]) -> anyhow::Result<Mesh> {
        let mut axes = AXES.map(|name| (name, 1));
        axes[0].1 = if self.mesh.is_empty() { devices.len() } else { 1 };
        self.mesh.iter().for_each(|&(axis, size)| axes[axis].1 = size);
        Ok(Mesh::new(devices, &axes)?.batch_over(&["data", "fsdp"])?)
    }

    pub fn model(&self, rng: &mut Rng) -> anyhow::Result<CausalLm> {
        if let Some(name) = &self.model {
            return Ok(CausalLm::from_pretrained(name)?);
        }
        ensure!(
            self.width > 0 && self.width.is_multiple_of(HEAD_SIZE),
            "--width must be a multiple of {HEAD_SIZE}"
        );
        let config = LlamaConfig {
            vocab_size: self.vocabulary.get(),
            hidden_size: self.width,
            intermediate_size: 3 * self.width,
            num_hidden_layers: self.layers,
            num_attention_heads: self.width / HEAD_SIZE,
            max_position_embeddings: self.seq,
            attention_dropout: self.dropout,
            ..LlamaConfig::default()
        };
        Ok(CausalLm::Llama(Llama::new(rng, &config)))
    }

    pub fn tokens(&self, model: &CausalLm) -> anyhow::Result<Tokens> {
        ensure!(
            self.seq <= model.context_length(),
            "--seq exceeds the model's context of {}",
            model.context_length()
        );
        let Some(path) = &self.data else {
            // Each token is 1 to 3 above the last, so the loss can fall to ln 3.
            let walk = Rng::new(0).integers([1 << 21], 1..4).to_vec::<i32>()?.into_iter().scan(
                0,
                |at, step| {
                    *at = (*at + step) % model.vocab_size() as i32;
                    Some(*at)
                },
            );
            return Ok(Tokens::new(&Tensor::from_vec(walk.collect(), [1 << 21]), self.seq)?);
        };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let tokens = match (extension.to_str(), &self.model) {
            (Some("npy"), _) => Tokens::new(&map_npy(path)?.flatten(), self.seq)?,
            (Some("bin"), _) => Tokens::binary(path, DType::U16, self.seq)?,
            (_, None) => Tokens::text(path, self.seq)?,
            (_, Some(name)) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                let tokenizer = tokenizers::from_file(Repo::open(name)?.file("tokenizer.json")?)
                    .map_err(Error::msg)?;
                let encoded = tokenizer
                    .encode(text.trim_start_matches('\u{feff}'), &Default::default())
                    .wait()
                    .map_err(Error::msg)?;
                Tokens::new(
                    &Tensor::from_slice(encoded[0].ids(), [encoded[0].ids().len()]),
                    self.seq,
                )?
            }
        };
        Ok(tokens.vocab_size(model.vocab_size()))
    }
}
