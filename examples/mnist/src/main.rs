//! Trains a classifier on MNIST, with each batch split over all devices.

mod model;

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use gradlo::prelude::*;
use gradlo::train::{Mean, Metrics, Progress};
use model::Model;

/// Trains a classifier on MNIST, with each batch split over all devices.
#[derive(Parser)]
struct Args {
    /// A multilayer perceptron trained by SGD, or a convolutional network trained by Adam
    #[arg(long, default_value = "mlp", value_parser = ["mlp", "cnn"])]
    model: String,
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    host_devices: Option<usize>,
    /// The folder with the four IDX files, of MNIST or Fashion-MNIST
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/data"))]
    data: PathBuf,
    /// Images in a step, on all devices together (128 for the cnn)
    #[arg(long, default_value_t = 20_000, default_value_if("model", "cnn", "128"))]
    batch: usize,
    /// Passes over the training set (3 for the cnn)
    #[arg(long, default_value_t = 10, default_value_if("model", "cnn", "3"))]
    epochs: usize,
    /// Sets the initial weights, the order of the images and the dropout
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Tree)]
struct State {
    model: Model,
    optimizer: Optimizer<Model>,
    rng: Rng,
}

/// Returns the loss and the accuracy.
fn train_step(state: &mut State, batch: Batch) -> (Tensor, Mean) {
    let ((loss, logits), grads) = Mode::train(&mut state.model, &mut state.rng, |model, mode| {
        value_and_grad(model, |model| {
            let logits = model.forward(&batch.images, mode);
            (cross_entropy(&logits, &batch.labels).mean(), logits)
        })
    });
    state.optimizer.update(&mut state.model, grads.pmean());
    (loss.pmean(), Mean::of(&logits.argmax(-1).equal(&batch.labels)))
}

/// Returns the accuracy, without the padding.
fn test_step(model: &Model, (batch, mask): (Batch, Tensor)) -> Mean {
    let logits = model.forward(&batch.images, &mut Mode::eval());
    Mean::masked(&logits.argmax(-1).equal(&batch.labels), &mask)
}

fn main() -> gradlo::Result<()> {
    let args = Args::parse();
    let runtime = gradlo::init(Options::default().host_device_count(args.host_devices))?;
    println!("{runtime}");
    let mesh = Mesh::all(&runtime);
    let train = Loader::new(Mnist::train(&args.data)?, args.batch).shuffle(args.seed).on(&mesh);
    let test = Loader::new(Mnist::test(&args.data)?, args.batch).padded().on(&mesh);

    let (mut rng, steps) = (Rng::new(args.seed), args.epochs * train.steps_per_epoch());
    let schedule = Schedule::warmup(steps / 10).then(Schedule::cosine(steps - steps / 10, 0.0));
    let (model, rule) = match &args.model[..] {
        "cnn" => (Model::cnn(&mut rng), adam(3e-3).schedule(schedule)),
        _ => (Model::mlp(&mut rng), sgd(0.1).momentum(0.9)),
    };
    let mut state = State { optimizer: Optimizer::new(&model, rule), model, rng };
    let (step, mut metrics, mut progress) =
        (replicate(&mesh, train_step), Metrics::default(), Progress::new(0..steps));
    for epoch in 1..=args.epochs {
        let start = Instant::now();
        for batch in train.epoch(epoch) {
            let (loss, accuracy) = step.call(&mut state, batch?)?;
            progress.step(&loss)?;
            metrics.add("loss", loss)?;
            metrics.add("accuracy", accuracy)?;
        }
        let (means, seconds) = (metrics.take()?, start.elapsed().as_secs_f32());
        let (loss, accuracy) = (means["loss"], 100.0 * means["accuracy"]);
        progress.println(format!(
            "epoch: {epoch}, train_loss: {loss:.4}, train_accuracy: {accuracy:.2}, epoch_time: \
             {seconds:.3}"
        ));
    }
    progress.finish()?;

    let step = replicate(&mesh, test_step);
    let accuracy = Mean::over(test.epoch(0).map(|batch| step.call(&state.model, batch?)))?;
    println!("test_accuracy: {:.2}", 100.0 * accuracy);

    let ones = Tensor::full([runtime.local_devices().len()], 1);
    println!("{:?}", pmap(|one: Tensor| one.psum()).call(ones)?.to_vec::<i32>()?);
    Ok(())
}
