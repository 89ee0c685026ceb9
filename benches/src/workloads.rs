//! The workloads, written as a user would. The scripts in `peers/` define the same ones.

use std::num::NonZeroUsize;

use gradlo::prelude::*;

const EAGER_CHAIN: usize = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// A training step of a 784, width, width/2, 10 perceptron, by SGD with momentum
    Mlp,
    /// 1,000 dependent additions outside jit
    Eager,
    /// One all-reduce
    Psum,
    /// One call of the family of operations that --op names
    Op,
}

#[derive(Clone, clap::Args)]
pub struct Sizes {
    /// The batch on all devices together (128), or the elements of eager (16) and of each device
    /// in psum (8)
    #[arg(long)]
    pub batch: Option<NonZeroUsize>,
    /// The width of the model (512)
    #[arg(long)]
    pub width: Option<NonZeroUsize>,
    /// The length of a sequence, for workloads that have one (256)
    #[arg(long)]
    pub seq: Option<NonZeroUsize>,
    /// The family of operations. Without it, compare takes each, on a small and a large batch
    #[arg(long)]
    pub op: Option<String>,
    /// Devices, which on the CPU are virtual
    #[arg(long, default_value_t = 1)]
    pub devices: usize,
    /// cpu, or that of the plugin in GRADLO_PLUGIN, such as cuda
    #[arg(long, default_value = "cpu")]
    pub platform: String,
    /// How long to repeat the step; 0 stops after the first
    #[arg(long, default_value_t = 3.0)]
    pub seconds: f64,
}

/// Runs one step, and returns when its results are ready.
pub type Step = Box<dyn FnMut() -> gradlo::Result<()>>;

impl Workload {
    pub fn prepare(self, sizes: &Sizes) -> anyhow::Result<Step> {
        let host_devices = (sizes.platform == "cpu").then_some(sizes.devices);
        let runtime = gradlo::init(Options::default().host_device_count(host_devices))?;
        let found = runtime.platform();
        anyhow::ensure!(found == sizes.platform, "the plugin is for {found}: set GRADLO_PLUGIN");
        let mesh = Mesh::new(&runtime.devices(), &[(Mesh::DATA, sizes.devices)])?;
        let batch = |default| sizes.batch.map_or(default, usize::from);
        let rng = &mut Rng::new(0);
        Ok(match self {
            Self::Mlp => mlp(&mesh, rng, batch(128), sizes.width.map_or(512, usize::from)),
            Self::Op => {
                Ok(crate::operations::prepare(sizes.op.as_deref().unwrap_or(""), batch(128))?)
            }
            Self::Eager => eager(rng.uniform([batch(16)])),
            Self::Psum => psum(mesh.shard(&rng.uniform([mesh.size(), batch(8)]))?),
        }?)
    }
}

#[derive(Tree)]
pub struct State {
    layers: [Linear; 3],
    optimizer: Optimizer<[Linear; 3]>,
}

impl State {
    pub fn new(rng: &mut Rng, width: usize) -> Self {
        let layers = [(784, width), (width, width / 2), (width / 2, 10)]
            .map(|(m, n)| Linear::new(rng, m, n));
        Self { optimizer: Optimizer::new(&layers, sgd(1e-4).momentum(0.9)), layers }
    }
}

pub fn train_step(state: &mut State, batch: Batch) -> Tensor {
    let (loss, grads) = value_and_grad(&state.layers, |[first, second, last]| {
        let x = first.forward(&batch.images.reshape([-1, 784])).relu();
        cross_entropy(&last.forward(&second.forward(&x).relu()), &batch.labels).mean()
    });
    state.optimizer.update(&mut state.layers, grads.pmean());
    loss.pmean()
}

fn mlp(mesh: &Mesh, rng: &mut Rng, batch: usize, width: usize) -> gradlo::Result<Step> {
    let mut state = State::new(rng, width);
    let labels = (rng.uniform([batch]) * 10).cast(DType::I32);
    let batch = mesh.shard(&Batch { images: rng.uniform([batch, 784]), labels })?;
    batch.wait()?;
    let step = replicate(mesh, train_step);
    Ok(Box::new(move || step.call(&mut state, batch.clone())?.wait().and_then(|()| state.wait())))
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
