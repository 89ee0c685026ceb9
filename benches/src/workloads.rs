//! The workloads, written as a user would. The scripts in `peers/` define the same ones.

use std::num::NonZeroUsize;

use gradlo::models::{CausalLm, Generator, Pretrained, Sampling};
use gradlo::prelude::*;

use crate::networks::{Gpt, Network, Stack, State, resnet18, train_step};

const EAGER_CHAIN: usize = 1000;
const DECODED: usize = 64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// A training step of a 784, width, width/2, 10 perceptron, by SGD with momentum
    Mlp,
    /// The same for two convolutions with pooling and two dense layers, on 28 by 28 pixels
    Cnn,
    /// The same for ResNet-18 on 32 by 32 pixels
    Resnet18,
    /// A training step of a decoder with 4 blocks, by AdamW
    Gpt,
    /// 64 greedy tokens of the pretrained --model, after a prompt of --batch tokens
    Decode,
    /// 1,000 dependent additions outside jit
    Eager,
    /// One all-reduce
    Psum,
    /// One call of the family of operations that --op names
    Op,
    /// The layer, optimizer or way of data that --op names
    Piece,
}

#[derive(Clone, clap::Args)]
pub struct Sizes {
    /// The batch on all devices together (128; 32 for resnet18, 8 for gpt), or the elements of
    /// eager (16) and of each device in psum (8)
    #[arg(long)]
    pub batch: Option<NonZeroUsize>,
    /// The width of the model (512 for mlp, 32 for cnn, 64 for resnet18, 256 for gpt)
    #[arg(long)]
    pub width: Option<NonZeroUsize>,
    /// The length of a sequence, for workloads that have one (256)
    #[arg(long)]
    pub seq: Option<NonZeroUsize>,
    /// The model of the Hugging Face hub to decode with (openai-community/gpt2)
    #[arg(long)]
    pub model: Option<String>,
    /// The family of operations, or the piece. Without it, compare takes each, on a small and a
    /// large batch
    #[arg(long)]
    pub op: Option<String>,
    /// Devices, which on the CPU are virtual
    #[arg(long, default_value_t = 1)]
    pub devices: usize,
    /// For psum: processes, each with --devices. They take 100 steps for each of --seconds
    #[arg(long, default_value = "1")]
    pub processes: NonZeroUsize,
    /// cpu, or that of the machine's accelerator, such as cuda
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// How long to repeat the step; 0 stops after the first
    #[arg(long, default_value_t = 3.0)]
    pub seconds: f64,
}

/// Runs one step, and returns when its results are ready.
pub type Step = Box<dyn FnMut() -> gradlo::Result<()>>;

impl Workload {
    /// A training step comes with its floating-point operations.
    pub fn prepare(self, sizes: &Sizes) -> anyhow::Result<(Step, Option<u64>)> {
        let host_devices = (sizes.platform == "cpu").then_some(sizes.devices);
        let runtime = gradlo::init(Options::default().host_device_count(host_devices))?;
        let found = runtime.platform();
        anyhow::ensure!(found == sizes.platform, "the devices are {found}: set GRADLO_PLATFORM");
        let processes = runtime.process_count();
        anyhow::ensure!(processes == sizes.processes.get(), "the job has {processes} processes");
        anyhow::ensure!(processes == 1 || self == Self::Psum, "only psum takes --processes");
        let own = Vec::from_iter(runtime.local_devices().into_iter().take(sizes.devices));
        let mesh = Mesh::new(&own, &[(Mesh::DATA, sizes.devices)])?;
        let batch = |default| sizes.batch.map_or(default, usize::from);
        let width = |default| sizes.width.map_or(default, usize::from);
        let (rng, name) = (&mut Rng::new(0), sizes.op.as_deref().unwrap_or(""));
        let uncounted = |step| (step, None);
        Ok(match self {
            Self::Mlp => {
                training(&mesh, Stack::mlp(rng, width(512)), &images(rng, &[batch(128), 784]))
            }
            Self::Cnn => {
                training(&mesh, Stack::cnn(rng, width(32)), &images(rng, &[batch(128), 28, 28, 1]))
            }
            Self::Resnet18 => {
                training(&mesh, resnet18(rng, width(64)), &images(rng, &[batch(32), 32, 32, 3]))
            }
            Self::Gpt => {
                anyhow::ensure!(
                    width(256).is_multiple_of(Gpt::HEAD_SIZE),
                    "the width must be a multiple of 64"
                );
                let seq = sizes.seq.map_or(256, usize::from);
                let [images, labels] =
                    [(); 2].map(|()| rng.integers([batch(8), seq], 0..Gpt::VOCABULARY as i32));
                training(&mesh, Gpt::new(rng, width(256), seq), &Batch { images, labels })
            }
            Self::Op => return Ok((crate::operations::prepare(name, batch(128))?, None)),
            Self::Piece => {
                let Some((.., prepare)) = crate::pieces::ROWS.iter().find(|row| row.0 == name)
                else {
                    anyhow::bail!(
                        "--op must be one of {:?}",
                        Vec::from_iter(crate::pieces::ROWS.iter().map(|row| row.0))
                    );
                };
                prepare(rng, batch(32)).map(uncounted)
            }
            Self::Decode => {
                decode(sizes.model.as_deref().unwrap_or("openai-community/gpt2"), batch(5))
                    .map(uncounted)
            }
            Self::Eager => eager(rng.uniform([batch(16)])).map(uncounted),
            Self::Psum => psum(mesh.shard(&rng.uniform([mesh.size(), batch(8)]))?).map(uncounted),
        }?)
    }
}

/// Uniform images of `shape`, and their classes.
fn images(rng: &mut Rng, shape: &[usize]) -> Batch {
    Batch { labels: rng.integers([shape[0]], 0..10), images: rng.uniform(shape) }
}

fn training<M: Network>(
    mesh: &Mesh,
    model: M,
    batch: &Batch,
) -> gradlo::Result<(Step, Option<u64>)> {
    let (mut state, batch) = (State::new(model), mesh.shard(batch)?);
    batch.wait()?;
    let step = replicate(mesh, train_step::<M>);
    let flops = step.compile(&mut state, batch.clone())?.flops * mesh.size() as u64;
    let run = move || step.call(&mut state, batch.clone())?.wait().and_then(|()| state.wait());
    Ok((Box::new(run), Some(flops)))
}

fn decode(model: &str, prompt: usize) -> gradlo::Result<Step> {
    let (generator, prompt) =
        (Generator::new(CausalLm::from_pretrained(model)?), Vec::from_iter(0..prompt as u32));
    Ok(Box::new(move || {
        generator
            .generate(&prompt, DECODED, Sampling::greedy())?
            .try_for_each(|token| token.map(drop))
    }))
}

fn eager(start: Tensor) -> gradlo::Result<Step> {
    start.wait()?;
    Ok(Box::new(move || (0..EAGER_CHAIN).fold(start.clone(), |x, _| x + &start).wait()))
}

fn psum(x: Tensor) -> gradlo::Result<Step> {
    x.wait()?;
    let total = pmap(|x: Tensor| x.psum());
    Ok(Box::new(move || total.call(&x)?.wait()))
}
