//! Trains a multilayer perceptron on MNIST, with each batch split over all devices.

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use gradlo::prelude::*;

/// Trains a multilayer perceptron on MNIST, with each batch split over all devices.
#[derive(Parser)]
struct Args {
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    host_devices: Option<usize>,
    /// The folder with the four IDX files
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/data"))]
    data: PathBuf,
    /// Images in a step, on all devices together
    #[arg(long, default_value_t = 20_000)]
    batch: usize,
    /// Passes over the training set
    #[arg(long, default_value_t = 10)]
    epochs: usize,
    /// Sets the initial weights and the order of the images
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Tree)]
struct Mlp {
    layers: [Linear; 3],
}

impl Mlp {
    fn new(rng: &mut Rng) -> Self {
        Self { layers: [(784, 512), (512, 256), (256, 10)].map(|(m, n)| Linear::new(rng, m, n)) }
    }

    fn forward(&self, images: &Tensor) -> Tensor {
        let x = self.layers[0].forward(&images.reshape([-1, 784])).relu();
        let x = self.layers[1].forward(&x).relu();
        self.layers[2].forward(&x)
    }
}

#[derive(Tree)]
struct State {
    model: Mlp,
    optimizer: Optimizer<Mlp>,
}

/// Returns the loss and the accuracy.
fn train_step(state: &mut State, batch: Batch) -> (Tensor, Tensor) {
    let ((loss, logits), grads) = value_and_grad(&state.model, |model| {
        let logits = model.forward(&batch.images);
        (cross_entropy(&logits, &batch.labels).mean(), logits)
    });
    state.optimizer.update(&mut state.model, grads.pmean());
    (loss, logits.argmax(-1).equal(&batch.labels).mean()).pmean()
}

/// Returns how many images are right, and how many there are without the padding.
fn test_step(model: &Mlp, (batch, mask): (Batch, Tensor)) -> (Tensor, Tensor) {
    let right = model.forward(&batch.images).argmax(-1).equal(&batch.labels) & &mask;
    (right.sum(), mask.sum()).map_tensors(|count| count.psum().cast(DType::F32))
}

fn main() -> gradlo::Result<()> {
    let args = Args::parse();
    let runtime = gradlo::init(Options::default().host_device_count(args.host_devices))?;
    println!("{runtime}");
    let mesh = Mesh::all(&runtime);
    let train = Loader::new(Mnist::train(&args.data)?, args.batch).shuffle(args.seed).on(&mesh);
    let test = Loader::new(Mnist::test(&args.data)?, args.batch).padded().on(&mesh);

    let model = Mlp::new(&mut Rng::new(args.seed));
    let mut state = State { optimizer: Optimizer::new(&model, sgd(0.1).momentum(0.9)), model };
    let step = replicate(&mesh, train_step);
    for epoch in 1..=args.epochs {
        let (start, mut metrics) = (Instant::now(), Vec::new());
        for batch in train.epoch(epoch) {
            metrics.push(step.call(&mut state, batch?)?);
        }
        let [loss, accuracy] = totals(&metrics)?.map(|total| total / metrics.len() as f32);
        let (accuracy, seconds) = (100.0 * accuracy, start.elapsed().as_secs_f32());
        println!(
            "epoch: {epoch}, train_loss: {loss:.4}, train_accuracy: {accuracy:.2}, epoch_time: \
             {seconds:.3}"
        );
    }

    let step = replicate(&mesh, test_step);
    let counts = test.epoch(0).map(|batch| step.call(&state.model, batch?));
    let [right, seen] = totals(&counts.collect::<gradlo::Result<Vec<_>>>()?)?;
    println!("test_accuracy: {:.2}", 100.0 * right / seen);

    let ones = Tensor::full([mesh.size()], 1);
    println!("{:?}", pmap(|one: Tensor| one.psum()).call(ones)?.to_vec::<i32>()?);
    Ok(())
}

/// Waits for the steps, and adds up both of their results.
fn totals(results: &[(Tensor, Tensor)]) -> gradlo::Result<[f32; 2]> {
    results.iter().try_fold([0.0; 2], |[a, b], result| {
        Ok([a + result.0.item::<f32>()?, b + result.1.item::<f32>()?])
    })
}
