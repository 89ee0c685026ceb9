//! Continues a prompt with a pretrained GPT-2 or Llama-family model.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, ensure};
use clap::Parser;
use gradlo::models::{CausalLm, Generator, Pretrained, Repo, Sampling};
use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions};

/// Continues a prompt with a pretrained GPT-2 or Llama-family model. It is greedy, unless
/// --temperature, --top-k or --top-p is given.
#[derive(Parser)]
struct Args {
    /// A model of the Hugging Face hub, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = "openai-community/gpt2")]
    model: PathBuf,
    /// The text to continue. No chat template is put around it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to make, unless the model ends the text sooner
    #[arg(long, value_name = "N", default_value_t = 64)]
    tokens: usize,
    /// Sample at this temperature
    #[arg(long)]
    temperature: Option<f64>,
    /// Sample among the K most likely tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// The seed of the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn sampling(args: &Args) -> anyhow::Result<Sampling> {
    let is_asked_for = args.top_k.is_some() || args.top_p.is_some();
    let temperature = args.temperature.unwrap_or(if is_asked_for { 1.0 } else { 0.0 });
    ensure!((0.0..f64::INFINITY).contains(&temperature), "--temperature must be 0 or more");
    ensure!(
        args.top_p.is_none_or(|share| (0.0..=1.0).contains(&share)),
        "--top-p must be from 0 to 1"
    );
    let sampling =
        args.top_k.into_iter().fold(Sampling::random(temperature, args.seed), Sampling::top_k);
    Ok(args.top_p.into_iter().fold(sampling, Sampling::top_p))
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let (sampling, repo) = (sampling(&args)?, Repo::open(&args.model)?);
    let generator = Generator::new(CausalLm::from_pretrained(&args.model)?);
    let tokenizer = tokenizers::from_file(repo.file("tokenizer.json")?).map_err(Error::msg)?;
    let prompt =
        tokenizer.encode(&args.prompt[..], &EncodeOptions::default()).wait().map_err(Error::msg)?;
    let prompt = prompt[0].ids();
    let ends = repo.json::<Value>("config.json")?["eos_token_id"].take();
    let is_end = |token: u32| {
        ends == token || ends.as_array().is_some_and(|all| all.contains(&token.into()))
    };

    // The stream holds back the bytes of a character until it is whole.
    let mut text = tokenizer.decode_stream(prompt.into(), DecodeOptions::default());
    let (start, mut times, mut stdout) = (Instant::now(), Vec::new(), std::io::stdout());
    for token in generator.generate(prompt, args.tokens, sampling)? {
        let token = token?;
        times.push(start.elapsed().as_secs_f64());
        if is_end(token) {
            break;
        }
        write!(stdout, "{}", text.step(&[token]).map_err(Error::msg)?.unwrap_or_default())?;
        stdout.flush()?;
    }
    writeln!(stdout)?;
    // The first token also waits for the prompt and for the compiler.
    let rate = match times[..] {
        [first, .., last] => (times.len() - 1) as f64 / (last - first),
        _ => times.len() as f64 / start.elapsed().as_secs_f64(),
    };
    eprintln!(
        "{} tokens, the first after {:.2} s, {rate:.1} tokens/s",
        times.len(),
        times.first().unwrap_or(&0.0)
    );
    Ok(())
}
