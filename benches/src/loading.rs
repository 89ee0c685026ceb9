//! What loading adds to an epoch of the MNIST example.

use std::time::Instant;

use gradlo::prelude::*;

use crate::networks::{Stack, State, train_step};
use crate::report::median;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mnist/data");

#[derive(clap::Args)]
pub struct Loading {
    /// Images in a step, on all devices together
    #[arg(long, default_value_t = 20_000)]
    batch: usize,
    /// Virtual CPU devices
    #[arg(long, default_value_t = 8)]
    devices: usize,
    /// Epochs of each kind
    #[arg(long, default_value_t = 30)]
    rounds: usize,
}

impl Loading {
    /// Takes turns between an epoch from the loader and one of batches that are on the devices.
    pub fn run(&self) -> gradlo::Result<()> {
        let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(self.devices))?);
        let loader = Loader::new(Mnist::train(DATA)?, self.batch).shuffle(0).on(&mesh);
        let ready = loader.epoch(0).collect::<gradlo::Result<Vec<_>>>()?;
        let (step, mut state) =
            (replicate(&mesh, train_step::<Stack>), State::new(Stack::mlp(&mut Rng::new(0), 512)));
        let mut timed_ms = |batches: &mut dyn Iterator<Item = gradlo::Result<Batch>>,
                            start: Instant| {
            for batch in batches {
                step.call(&mut state, batch?)?;
            }
            state.wait().map(|()| start.elapsed().as_secs_f64() * 1e3)
        };
        let mut rounds = Vec::new();
        for epoch in 1..=self.rounds {
            let bare = timed_ms(&mut ready.iter().cloned().map(Ok), Instant::now())?;
            let start = Instant::now();
            rounds.push([bare, timed_ms(&mut loader.epoch(epoch), start)?]);
        }
        let of =
            |figure: fn(&[f64; 2]) -> f64| median(rounds.iter().map(figure)).unwrap_or(f64::NAN);
        let (bare, loaded, ratio) = (of(|ms| ms[0]), of(|ms| ms[1]), of(|ms| ms[1] / ms[0]));
        println!(
            "{} bare steps: {bare:.1} ms, epoch with loading: {loaded:.1} ms, ratio: {ratio:.3}",
            ready.len()
        );
        Ok(())
    }
}
