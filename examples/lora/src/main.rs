//! Fine-tunes a pretrained language model on a text through LoRA adapters, and evaluates it.

use std::path::PathBuf;

use anyhow::{Context, Error};
use clap::Parser;
use gradlo::datasets::{TokenBatch, Tokens};
use gradlo::models::{CausalLm, Repo};
use gradlo::nn::{add_lora, load_lora, merge_lora};
use gradlo::prelude::*;
use gradlo::train::{Mean, Progress};

/// Fine-tunes a pretrained language model on a text through LoRA adapters, and evaluates it.
#[derive(Parser)]
struct Args {
    /// A text, of which the last fifth is held out
    text: PathBuf,
    /// A model of the Hugging Face hub, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    model: PathBuf,
    /// Where the adapters go
    #[arg(long, value_name = "FILE", default_value = "adapters.safetensors")]
    adapters: PathBuf,
    /// Steps of two sequences each
    #[arg(long, default_value_t = 40)]
    steps: usize,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 64)]
    seq: usize,
}

#[derive(Tree)]
struct State {
    model: CausalLm,
    optimizer: Optimizer<CausalLm>,
    rng: Rng,
}

fn losses(model: &CausalLm, batch: &TokenBatch, mode: &mut Mode) -> Tensor {
    cross_entropy(&model.forward(&batch.inputs, mode), &batch.targets)
}

fn train_step(state: &mut State, batch: TokenBatch) -> Tensor {
    let (loss, grads) = Mode::train(&mut state.model, &mut state.rng, |model, mode| {
        value_and_grad(model, |model| losses(model, &batch, mode).mean())
    });
    state.optimizer.update(&mut state.model, grads);
    loss
}

fn test_step(model: &CausalLm, (batch, mask): (TokenBatch, Tensor)) -> Mean {
    Mean::masked(&losses(model, &batch, &mut Mode::eval()), &mask)
}

/// Returns the perplexity of the pretrained model, of the tuned one, and of a new one with the
/// saved adapters merged in.
fn run(args: &Args) -> anyhow::Result<[f64; 3]> {
    let text = std::fs::read_to_string(&args.text)
        .with_context(|| format!("cannot read {}", args.text.display()))?;
    let tokenizer = tokenizers::from_file(Repo::open(&args.model)?.file("tokenizer.json")?)
        .map_err(Error::msg)?;
    let encoded = tokenizer
        .encode(text.trim_start_matches('\u{feff}'), &Default::default())
        .wait()
        .map_err(Error::msg)?;
    let (train, test) = encoded[0].ids().split_at(encoded[0].ids().len() * 4 / 5);
    let sequences = |ids: &[u32]| Tokens::new(&Tensor::from_slice(ids, [ids.len()]), args.seq);
    let (train, test) =
        (Loader::new(sequences(train)?, 2).shuffle(0), Loader::new(sequences(test)?, 4).padded());
    let evaluate = jit(test_step);
    let perplexity = |model: &CausalLm| {
        Mean::over(test.epoch(0).map(|batch| evaluate.call(model, batch?))).map(f64::exp)
    };

    let (mut model, mut rng) = (CausalLm::from_pretrained(&args.model)?, Rng::new(0));
    let before = perplexity(&model)?;
    add_lora(&mut model, &mut rng, ["*.query", "*.value"], 8, 16.0);
    let rule = adamw(2e-3).clip_norm(1.0).schedule(Schedule::cosine(args.steps, 0.1));
    let mut state = State { optimizer: Optimizer::new(&model, rule), model, rng };
    let (step, mut progress) = (jit(train_step), Progress::new(0..args.steps));
    for batch in train.steps(0..args.steps) {
        progress.step(&step.call(&mut state, batch?)?)?;
    }
    progress.finish()?;
    Weights::trained(&state.model)?.save(&args.adapters)?;

    let mut merged = CausalLm::from_pretrained(&args.model)?;
    load_lora(&mut merged, &Weights::open(&args.adapters)?)?;
    merge_lora(&mut merged);
    Ok([before, perplexity(&state.model)?, perplexity(&merged)?])
}

fn main() -> anyhow::Result<()> {
    let [before, tuned, merged] = run(&Args::parse())?;
    println!("held-out perplexity: {before:.2} before, {tuned:.2} tuned, {merged:.2} merged");
    Ok(())
}

#[test]
fn adapters_learn_a_pattern_and_survive_saving_and_merging() -> anyhow::Result<()> {
    use gradlo::models::{Gpt2, Gpt2Config};
    let folder = tempfile::tempdir()?;
    let config = Gpt2Config {
        n_layer: 1,
        n_embd: 24,
        vocab_size: 3,
        initializer_range: 0.2,
        ..Default::default()
    };
    Gpt2::new(&mut Rng::new(0), &config).save_pretrained(&folder)?;
    let model = r#"{"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}"#;
    let [tokenizer, text, adapters] =
        ["tokenizer.json", "text", "adapters"].map(|name| folder.path().join(name));
    std::fs::write(
        tokenizer,
        format!(r#"{{"version": "1.0", "added_tokens": [], "model": {model}}}"#),
    )?;
    std::fs::write(&text, "abc".repeat(100))?;
    let [before, tuned, merged] =
        run(&Args { text, model: folder.path().into(), adapters, steps: 60, seq: 6 })?;
    assert!(
        tuned < 0.7 * before && (merged / tuned - 1.0).abs() < 1e-4,
        "{before} {tuned} {merged}"
    );
    Ok(())
}
