//! Memory, threads and file descriptors over long runs.

use gradlo::datasets::Rows;
use gradlo::nn::{Attention, Conv, Mask};
use gradlo::prelude::*;
use gradlo::train::{Checkpoints, Events, Metrics, Stop};

use crate::child::{Outcome, child};
use crate::job::{job, succeed};

/// The resident kB, the threads and the file descriptors.
fn usage() -> [usize; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    let [memory, threads] =
        ["VmRSS:", "Threads:"].map(|name| field(name).unwrap().parse().unwrap());
    [memory, threads, std::fs::read_dir("/proc/self/fd").unwrap().count()]
}

/// Compares the second and the last quarter of `count` steps, since the first fills the caches.
/// It takes the median of the memory, and the least of the others, to which a checkpoint adds.
fn assert_flat(
    count: usize,
    slack_mb: usize,
    mut step: impl FnMut(usize) -> gradlo::Result<()>,
) -> gradlo::Result<()> {
    let mut samples = Vec::new();
    for at in 0..count {
        step(at)?;
        samples.extend((at % (count / 200) == 0).then(usage));
    }
    let [early, late] = [&samples[50..100], &samples[150..]].map(|quarter| {
        [(0, 25), (1, 0), (2, 0)].map(|(kind, place)| {
            *Vec::from_iter(quarter.iter().map(|all| all[kind])).select_nth_unstable(place).1
        })
    });
    println!("kB, threads and descriptors: {early:?}, and {} steps later {late:?}", count / 2);
    assert!(
        late[0] < early[0] + 1024 * slack_mb && late[1] <= early[1] && late[2] <= early[2],
        "{early:?} {late:?}"
    );
    Ok(())
}

type Model = [Linear; 3];

fn train_step(model: &mut Model, optimizer: &mut Optimizer<Model>, batch: Batch) -> Tensor {
    let (loss, gradients) = value_and_grad(&*model, |model| {
        let logits = model.iter().fold(batch.images, |x, layer| layer.forward(&x.relu()));
        cross_entropy(&logits, &batch.labels).mean()
    });
    optimizer.update(model, gradients.pmean());
    loss.pmean()
}

/// A whole training loop of a 784, width, width/2, 10 perceptron, with an epoch every 10 steps.
fn train(width: usize, steps: usize, slack_mb: usize) -> gradlo::Result<()> {
    let (mesh, rng) = (Mesh::all(&gradlo::init(Options::default())?), &mut Rng::new(0));
    let mut model =
        [(784, width), (width, width / 2), (width / 2, 10)].map(|(m, n)| Linear::new(rng, m, n));
    let mut optimizer = Optimizer::new(&model, sgd(1e-4).momentum(0.9));
    let data = Batch { images: rng.uniform([1280, 784]), labels: rng.integers([1280], 0..10) };
    let loader = Loader::new(Rows::new(data)?, 128).shuffle(0).on(&mesh);
    let mut batches = (0..).flat_map(|epoch| loader.epoch(epoch));
    let mut checkpoints = Checkpoints::open("checkpoints")?.keep_last(2);
    let mut events = Events::create(format!("events-{}", gradlo::process_index()?), 0)?;
    let (step, mut metrics, stop) =
        (replicate(&mesh, train_step), Metrics::default(), Stop::on_signals()?);
    assert_flat(steps, slack_mb, |at| {
        let loss = step.call(&mut model, &mut optimizer, batches.next().unwrap()?)?;
        events.scalar("loss", at, &loss)?;
        metrics.add("loss", loss)?;
        if at % 100 == 1 && !stop.is_requested() {
            checkpoints.save(at, &model, &loader.place(at))?;
            assert!(metrics.take()?["loss"].is_finite());
        }
        Ok(())
    })?;
    checkpoints.wait()
}

/// Each step has a shape of its own, for an eager operation or for the gradient of a few layers.
fn vary_shapes(count: usize) -> gradlo::Result<()> {
    let rng = &mut Rng::new(0);
    let model = (Conv::new(rng, 4, 16, [3]).padding(1), Attention::new(rng, 16, 2));
    let step = jit(|model: &(Conv, Attention), x: Tensor| {
        grad(model, |(conv, attention)| {
            attention.forward(&conv.forward(&x), &Mask::causal(), None, &mut Mode::eval()).sum()
        })
    });
    assert_flat(count, 8, |at| {
        // Large and small ones come in turn, so that all quarters need the same memory.
        let place = at * 2999 % 5000;
        let x = Tensor::ones([1 + place % 50, 1 + place / 50, 4]);
        if at % 4 == 0 { step.call(&model, x)?.wait() } else { x.tanh().wait() }
    })
}

fn run_alone(body: fn() -> gradlo::Result<()>) {
    let (run, folder) = (child(body), tempfile::tempdir().unwrap());
    println!("{}", run().env("GRADLO_HOST_DEVICE_COUNT", "8").current_dir(&folder).succeeds());
}

#[test]
#[ignore = "it takes half a minute, and CI runs it"]
fn memory_stays_flat() {
    run_alone(|| train(4, 10_000, 3));
}

#[test]
#[ignore = "an endurance run of minutes"]
fn at_full_size_over_100_000_steps() {
    run_alone(|| train(4, 100_000, 3));
}

#[test]
#[ignore = "an endurance run of over a minute"]
fn at_full_size_with_a_wide_model() {
    run_alone(|| train(512, 10_000, 20));
}

#[test]
#[ignore = "an endurance run of minutes"]
fn at_full_size_over_5_000_shapes() {
    let (run, cache) = (child(|| vary_shapes(5000)), tempfile::tempdir().unwrap());
    println!("{}", run().with_cache(cache.path()).says(0, &["has been traced 8 times"]));
}

#[test]
#[ignore = "an endurance run of minutes"]
fn at_full_size_in_four_processes() {
    let (rank, folder) = (child(|| train(4, 30_000, 3)), tempfile::tempdir().unwrap());
    let mut ranks = job(&rank, 4, 2);
    ranks.iter_mut().for_each(|rank| _ = rank.current_dir(&folder));
    println!("{}", succeed(ranks).join("\n"));
}
