//! Trains a variational autoencoder on MNIST, and draws what it has learned.

use std::path::PathBuf;

use clap::Parser;
use gradlo::datasets::write_image;
use gradlo::nn::{Activation, Mlp, binary_cross_entropy_with_logits};
use gradlo::prelude::*;
use gradlo::train::Mean;

const LATENT: usize = 20;

/// Trains a variational autoencoder on MNIST, and draws what it has learned.
#[derive(Parser)]
struct Args {
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    host_devices: Option<usize>,
    /// The folder with the four IDX files, of MNIST or Fashion-MNIST
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../mnist/data"))]
    data: PathBuf,
    /// Passes over the training set
    #[arg(long, default_value_t = 8)]
    epochs: usize,
    /// The picture: a row of test images, a row of their reconstructions, and four of samples
    #[arg(long, value_name = "FILE", default_value = "vae.png")]
    picture: PathBuf,
}

#[derive(Tree)]
struct Vae {
    /// To the mean and the log-variance of the latent vector.
    encoder: Mlp,
    /// To the logits of the pixels.
    decoder: Mlp,
}

impl Vae {
    /// The lower bound on the log-likelihood of each image, from one draw.
    fn elbo(&self, images: &Tensor, rng: &mut Rng) -> Tensor {
        let x = images.reshape([-1, 784]);
        let [mean, log_var] = self.encoder.forward(&x).split(-1);
        let z = &mean + (0.5 * &log_var).exp() * rng.normal(mean.shape());
        let kl = 0.5 * (mean.square() + log_var.exp() - log_var - 1).sum_along(-1);
        -binary_cross_entropy_with_logits(&self.decoder.forward(&z), &x).sum_along(-1) - kl
    }

    fn picture(&self, images: &Tensor, rng: &mut Rng) -> Tensor {
        let (x, columns) = (images.reshape([-1, 784]), images.dim(0));
        let [mean, _] = self.encoder.forward(&x).split(-1);
        let latents = Tensor::concat([mean, rng.normal([4 * columns, LATENT])], 0);
        let all = Tensor::concat([x, self.decoder.forward(&latents).sigmoid()], 0);
        all.reshape([6, columns, 28, 28]).swapaxes(1, 2).reshape([6 * 28, -1])
    }
}

#[derive(Tree)]
struct State {
    vae: Vae,
    optimizer: Optimizer<Vae>,
    rng: Rng,
}

fn train_step(state: &mut State, batch: Batch) {
    let grads = grad(&state.vae, |vae| -vae.elbo(&batch.images, &mut state.rng).mean());
    state.optimizer.update(&mut state.vae, grads.pmean());
}

fn test_step(vae: &Vae, rng: &mut Rng, (batch, mask): (Batch, Tensor)) -> Mean {
    Mean::masked(&vae.elbo(&batch.images, rng), &mask)
}

/// Returns the bound on the test set after each epoch.
fn run(args: &Args) -> gradlo::Result<Vec<f64>> {
    let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(args.host_devices))?);
    let train = Loader::new(Mnist::train(&args.data)?, 256).shuffle(0).on(&mesh);
    let test = Mnist::test(&args.data)?;
    let shown = test.batch(&Vec::from_iter(0..16))?.images;
    let test = Loader::new(test, 1024).padded().on(&mesh);

    let mut rng = Rng::new(0);
    let vae = Vae {
        encoder: Mlp::new(&mut rng, [784, 400, 2 * LATENT], Activation::Relu),
        decoder: Mlp::new(&mut rng, [LATENT, 400, 784], Activation::Relu),
    };
    let mut state = State { optimizer: Optimizer::new(&vae, adam(2e-3)), vae, rng: rng.split() };
    let (step, evaluate) = (replicate(&mesh, train_step), replicate(&mesh, test_step));
    let mut bounds = Vec::new();
    for epoch in 1..=args.epochs {
        train.epoch(epoch).try_for_each(|batch| step.call(&mut state, batch?))?;
        let elbo =
            Mean::over(test.epoch(0).map(|batch| evaluate.call(&state.vae, &mut rng, batch?)))?;
        println!("epoch: {epoch}, test_elbo: {elbo:.2}");
        bounds.push(elbo);
    }
    write_image(&args.picture, &state.vae.picture(&shown, &mut rng))?;
    Ok(bounds)
}

fn main() -> gradlo::Result<()> {
    run(&Args::parse()).map(drop)
}

/// A model of independent pixels reaches -206, and no model of grey pixels passes -46.
#[test]
fn one_epoch_on_eight_devices_learns_and_draws() -> gradlo::Result<()> {
    let folder = tempfile::tempdir()?;
    let args = Args::parse_from(["vae", "--host-devices", "8", "--epochs", "1"]);
    let args = Args { picture: folder.path().join("vae.png"), ..args };
    assert!((-140.0..-90.0).contains(&run(&args)?[0]));
    let picture = gradlo::datasets::ImageSize::new(6 * 28, 16 * 28).read(&args.picture)?;
    let error = picture.slice(..28) - picture.slice(28..56);
    assert!(error.square().mean().item::<f32>()? < 0.03);
    Ok(())
}
