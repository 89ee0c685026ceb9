//! Optimizers against Optax.

use std::sync::atomic::{AtomicUsize, Ordering};

use gradlo::prelude::*;

use crate::common::{JAX, assert_close, assert_panics, numbers, values, wave};

/// A parameter, and state that has a gradient but is not trained.
type Model = (Param, Tensor);

fn descend(model: &mut Model, optimizer: &mut Optimizer<Model>) {
    let gradients = grad(&*model, |(x, one)| (x * x * x * x * one).sum());
    optimizer.update(model, &gradients);
}

#[test]
fn sgd_takes_the_steps_of_optax() {
    for (name, rule) in [("sgd", sgd(0.05)), ("sgd momentum", sgd(0.05).momentum(0.9))] {
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F64, 1e-11)] {
            let mut model = (Param::new(wave(&[4], 0, dtype)), Tensor::from(1).cast(dtype));
            let (mut optimizer, step) = (Optimizer::new(&model, rule.clone()), jit(descend));
            for _ in 0..5 {
                descend(&mut model, &mut optimizer);
                step.call(&mut model, &mut optimizer).unwrap();
            }
            assert_close(&values(&model.0), &numbers(&JAX[name]), tolerance, name);
            assert_eq!(values(&model.1), [1.0]);
        }
    }
}

#[test]
fn a_new_learning_rate_is_used_without_a_new_trace() {
    let traces = AtomicUsize::new(0);
    let step = jit(|x: &mut Param, optimizer: &mut Optimizer<Param>| {
        traces.fetch_add(1, Ordering::Relaxed);
        optimizer.update(x, Param::new(1.0.into()));
    });
    let mut x = Param::new(0.0.into());
    let mut optimizer = Optimizer::new(&x, sgd(1.0));
    step.call(&mut x, &mut optimizer).unwrap();
    optimizer.set("learning_rate", 0.25);
    step.call(&mut x, &mut optimizer).unwrap();
    assert_eq!((values(&x), traces.load(Ordering::Relaxed)), (vec![-1.25], 1));
}

#[test]
fn a_model_that_does_not_fit_is_refused() {
    assert_panics("nothing to train", || Optimizer::new(&Tensor::ones([2]), sgd(0.1)));
    let mut model = vec![Param::new(Tensor::ones([2]))];
    let mut optimizer = Optimizer::new(&model, sgd(0.1));
    assert_panics("expected `0` (f32[2]) in the gradients, but found `0` (f32[1])", || {
        optimizer.update(&mut model, vec![Param::new(Tensor::ones([1]))]);
    });
}
