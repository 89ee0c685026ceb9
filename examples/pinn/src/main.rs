//! A physics-informed network. It learns the u that solves Poisson's equation
//! −Δu = 2π² sin πx sin πy on the unit square, and is zero on its edge.

use std::f64::consts::PI;

use gradlo::nn::{Activation, Mlp, squared_error};
use gradlo::prelude::*;
use gradlo::train::Progress;

#[derive(Tree)]
struct State {
    net: Mlp,
    optimizer: Optimizer<Mlp>,
    rng: Rng,
}

/// u at points `[…, 2]`. The factor x (1 − x) y (1 − y) makes it zero on the edge.
fn u(net: &Mlp, points: &Tensor) -> Tensor {
    net.forward(&(2 * points - 1)).squeeze(-1) * (4 * points * (1 - points)).prod_along(-1)
}

fn exact(points: &Tensor) -> Tensor {
    (PI * points).sin().prod_along(-1)
}

fn train_step(state: &mut State) -> Tensor {
    let points = state.rng.uniform([256, 2]);
    let (loss, grads) = value_and_grad(&state.net, |net| {
        let laplacian = vmap(&points, |point| hessian(point, |point| u(net, point)).trace());
        squared_error(&-laplacian, &(2.0 * PI * PI * exact(&points))).mean()
    });
    state.optimizer.update(&mut state.net, grads);
    loss
}

/// Returns the relative distance from the exact solution, on a grid.
fn solve(steps: usize) -> gradlo::Result<f32> {
    let mut rng = Rng::new(0);
    let net = Mlp::new(&mut rng, [2, 32, 32, 32, 1], Activation::Tanh);
    let rule = adam(5e-3).schedule(Schedule::cosine(steps, 0.01));
    let mut state = State { optimizer: Optimizer::new(&net, rule), net, rng };
    let (step, mut progress) = (jit(train_step), Progress::new(0..steps));
    for _ in 0..steps {
        progress.step(&step.call(&mut state)?)?;
    }
    progress.finish()?;

    let axis = Tensor::linspace(0.0, 1.0, 101);
    let grid = Tensor::stack(Tensor::meshgrid([&axis, &axis]), -1);
    ((u(&state.net, &grid) - exact(&grid)).norm() / exact(&grid).norm()).item()
}

fn main() -> gradlo::Result<()> {
    println!("relative error: {:.1e}", solve(3000)?);
    Ok(())
}

#[test]
fn it_finds_the_exact_solution() {
    assert!(solve(500).unwrap() < 5e-3);
}
