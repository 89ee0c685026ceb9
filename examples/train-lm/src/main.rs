//! Trains a Llama-style decoder from scratch, or fine-tunes a pretrained language model.

mod args;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use args::Args;
use clap::Parser;
use gradlo::datasets::{Place, TokenBatch};
use gradlo::models::{CausalLm, LanguageModel, Pretrained, Repo};
use gradlo::nn::{Attention, tensor_parallel};
use gradlo::prelude::*;
use gradlo::train::{Checkpoints, Events, Stop};

#[derive(Tree)]
struct State {
    model: CausalLm,
    optimizer: Optimizer<CausalLm>,
    rng: Rng,
    /// What the layers compute in.
    dtype: DType,
}

fn train_step(state: &mut State, batch: TokenBatch) -> Tensor {
    let (loss, grads) = Mode::train(&mut state.model, &mut state.rng, |model, mode| {
        value_and_grad(model, |model| {
            let logits = model.cast_params(state.dtype).forward(&batch.inputs, mode);
            cross_entropy(&logits.cast(DType::F32), &batch.targets).mean()
        })
    });
    state.optimizer.update(&mut state.model, grads.pmean());
    loss.pmean()
}

/// The arithmetic of training on one token, as MaxText counts it: two operations for each weight of
/// a product, the causal half of attention, and three times that with the backward pass.
fn flops_per_token(model: &CausalLm, seq: usize) -> usize {
    let layers =
        model.named_parts::<Linear>().into_iter().filter(|(path, _)| path.contains("blocks"));
    let weights: usize = layers.map(|(_, layer)| layer.weight.size()).sum();
    let queries: Vec<_> = model
        .named_parts::<Attention>()
        .iter()
        .map(|(_, layer)| layer.query.weight.shape())
        .collect();
    let (width, heads) =
        (queries.first().map_or(0, |shape| shape[0]), queries.iter().map(|shape| shape[1]));
    3 * 2 * (weights + seq * heads.sum::<usize>() + width * model.vocab_size())
}

/// With the tokenizer of the model that it was tuned from.
fn export(model: &CausalLm, source: Option<&Path>, folder: &Path) -> anyhow::Result<()> {
    model.save_pretrained(folder)?;
    if let Some(file) =
        source.map(|name| Repo::open(name)?.find("tokenizer.json")).transpose()?.flatten()
    {
        std::fs::write(folder.join("tokenizer.json"), std::fs::read(file)?)?;
    }
    Ok(())
}

fn main() -> anyhow::Result<ExitCode> {
    let (args, stop) = (Args::parse(), Stop::on_signals()?);
    let runtime = gradlo::init(Options::default().host_device_count(args.host_devices))?;
    let (mesh, is_first) = (args.mesh(&runtime.devices())?, runtime.process_index() == 0);
    let checkpoints = args.checkpoints.as_ref().map(Checkpoints::open).transpose()?;
    let mut checkpoints = checkpoints.map(|all| all.keep_last(3));
    let mut rng = Rng::new(args.seed);
    let model = gradlo::without_deadline(|| args.model(&mut rng))?;
    let layout = tensor_parallel(&model, &mesh, "model")?.fully_sharded("fsdp");
    let loader = Loader::new(args.tokens(&model)?, args.batch).shuffle(args.seed).on(&mesh);
    let tokens_per_device = (args.batch * args.seq) as f64 / mesh.size() as f64;
    let tflop = flops_per_token(&model, args.seq) as f64 * tokens_per_device / 1e12;

    let warmup = args.steps / 10;
    let peak = args.learning_rate.unwrap_or(if args.model.is_some() { 3e-5 } else { 3e-3 });
    let rule = adamw(peak)
        .betas(0.9, 0.95)
        .weight_decay(0.1)
        .weight_decay_for(!Select::matrices(), 0.0)
        .clip_norm(1.0)
        .schedule(Schedule::warmup(warmup).then(Schedule::cosine(args.steps - warmup, 0.1)));
    let dtype = if args.bf16 { DType::Bf16 } else { DType::F32 };
    let mut state = State { optimizer: Optimizer::new(&model, rule), model, rng, dtype };
    let restored =
        checkpoints.as_mut().map(|all| all.restore::<Place>(&mut state)).transpose()?.flatten();
    let (first, place) =
        restored.map_or((0, loader.place(0)), |restored| (restored.step, restored.user));
    if first > 0 {
        eprintln!("resuming after {first} steps");
        state.optimizer.set("learning_rate", peak);
    }
    let mut events = args
        .tensorboard
        .as_ref()
        .filter(|_| is_first)
        .map(|folder| Events::create(folder, first))
        .transpose()?;

    let train = shard_map(&mesh, [layout, Spec::batch()], [Spec::whole()], train_step);
    let mut start = Instant::now();
    for (step, batch) in (first..).zip(loader.resume(&place, args.steps)?) {
        let loss = train.call(&mut state, batch?)?.item::<f32>()?;
        let seconds = std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
        let rate = tflop / seconds;
        println!(
            "completed step: {step}, seconds: {seconds:.3}, TFLOP/s/device: {rate:.3}, loss: \
             {loss:.3}"
        );
        // To go on would push the good checkpoints out.
        anyhow::ensure!(loss.is_finite(), "the run has diverged: lower --learning-rate");
        events.iter_mut().try_for_each(|events| events.scalar("loss", step, loss))?;
        let (done, is_stopping) = (step + 1, stop.is_requested());
        if done % args.checkpoint_every == 0 || done == args.steps || is_stopping {
            checkpoints
                .iter_mut()
                .try_for_each(|all| all.save(done, &state, &loader.place(done)))?;
        }
        if is_stopping {
            eprintln!("stopping after {done} steps");
            break;
        }
    }
    checkpoints.iter_mut().try_for_each(Checkpoints::wait)?;

    if let Some(folder) = args.export.as_ref().filter(|_| !stop.is_requested()) {
        let model = gradlo::process_allgather(&state.model)?;
        if is_first {
            gradlo::without_deadline(|| export(&model, args.model.as_deref(), folder))?;
        }
    }
    Ok(stop.exit_code())
}

#[test]
fn the_arithmetic_is_that_of_maxtexts_formula() {
    use gradlo::models::{Llama, LlamaConfig};
    let config = LlamaConfig { num_key_value_heads: Some(8), ..LlamaConfig::default() };
    let model = eval_shape(|| CausalLm::Llama(Llama::new(&mut Rng::new(0), &config)));
    let [s, e, f, a, h, k, d, l, v] = [2048, 4096, 11_008, 2, 32, 8, 128, 32, 32_000];
    let layer = 2 * s * e * f * (a + 1)
        + 2 * s * e * (h + 2 * k) * d
        + 2 * s * e * h * d
        + 2 * s * s * h * d;
    assert_eq!(s * flops_per_token(&model, s), 3 * (l * layer + 2 * s * e * v));
}
