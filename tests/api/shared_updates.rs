//! Virtual devices that share the update of large state give the result of one device.

use gradlo::nn::{BatchNorm, Conv};
use gradlo::optim::Rule;
use gradlo::prelude::*;

use crate::common::{Mlp, assert_trees_close, batch, mesh};

#[derive(Clone, Tree)]
struct Model {
    /// Its first axis does not divide among the devices.
    conv: Conv,
    norm: BatchNorm,
    mlp: Mlp,
}

#[derive(Clone, Tree)]
struct State {
    model: Model,
    optimizer: Optimizer<Model>,
}

fn step(state: &mut State, batch: Batch) -> Tensor {
    let (loss, grads) = Mode::train(&mut state.model, &mut Rng::new(0), |model, mode| {
        value_and_grad(model, |model| {
            let features = model.conv.forward(&batch.images.reshape([-1, 5, 48]));
            let images = model.norm.forward(&features.tanh(), mode).squeeze(1);
            model.mlp.losses(&Batch { images, ..batch.clone() }).mean()
        })
    });
    state.optimizer.update(&mut state.model, grads.pmean());
    loss.pmean()
}

/// Returns the program of the last step.
fn check(devices: usize, rows: usize, rule: Rule) -> String {
    let conv = Conv::new(&mut Rng::new(0), 48, 96, [5]);
    let model = Model { conv, norm: BatchNorm::new(96), mlp: Mlp::new(96, 240, 5) };
    let (start, batch) =
        (State { optimizer: Optimizer::new(&model, rule), model }, batch(rows, 240, 5));
    let (one, many) = (jit(step), replicate(&mesh(devices), step));
    let (mut expected, mut found) = (start.clone(), start);
    for round in 0..4 {
        one.call(&mut expected, batch.clone()).unwrap();
        // State that lies in parts serves any other function too.
        if round == 2 { &one } else { &many }.call(&mut found, batch.clone()).unwrap();
    }
    assert_trees_close(&found, &expected, 2e-4, "the state");
    many.stablehlo(&mut found, batch.clone()).unwrap()
}

#[test]
fn with_few_examples_the_factors_of_a_gradient_are_gathered() {
    let program = check(8, 16, sgd(0.01).momentum(0.9));
    assert!(program.contains("tensor<16x12xf32>") && !program.contains("all_reduce"));
}

#[test]
fn with_many_the_sums_are_scattered_and_norms_stay_whole() {
    let program = check(3, 150, adamw(1e-3).epsilon(1e-3).clip_norm(0.5).skip_non_finite());
    assert!(program.contains("kernel = \"collective\"") && !program.contains("all_reduce"));
}
