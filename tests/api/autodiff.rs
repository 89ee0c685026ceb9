//! What differentiation does besides arithmetic: trees, state and nesting.

use gradlo::prelude::*;

use crate::common::{Mlp, assert_close, assert_error, assert_panics, batch, values};

#[derive(Tree)]
struct Counting {
    weight: Param,
    calls: Tensor,
    label: String,
}

impl Counting {
    fn new() -> Self {
        Self { weight: Param::new(3.0.into()), calls: 0.into(), label: "a".into() }
    }

    fn forward(&mut self, x: &Tensor) -> Tensor {
        self.calls += 1;
        x * &self.weight
    }
}

#[test]
fn a_model_agrees_with_finite_differences() {
    let double = |x: &Tensor| if x.dtype().is_float() { x.cast(DType::F64) } else { x.clone() };
    let (model, batch) =
        (Mlp::new(3, 4, 3).map_tensors(double), batch(5, 3, 3).map_tensors(double));
    let loss = jit(|model: &Mlp| model.losses(&batch).mean());
    let gradient = grad(&model, |model| loss.call(model).unwrap());
    for (leaf, (path, gradient)) in gradient.named_tensors().into_iter().enumerate() {
        let nudged = |at: usize, step: f64| {
            let mut leaves = 0..;
            let model = model.map_tensors(|x| {
                let mut entries = values(x);
                if leaves.next() == Some(leaf) {
                    entries[at] += step;
                }
                Tensor::from_vec(entries, x.shape())
            });
            loss.call(&model).unwrap().item::<f64>().unwrap()
        };
        let slopes = Vec::from_iter(
            (0..gradient.size()).map(|at| (nudged(at, 1e-6) - nudged(at, -1e-6)) / 2e-6),
        );
        assert_close(&values(gradient), &slopes, 1e-7, &path);
    }
}

#[test]
fn changes_under_grad_are_kept_in_both_networks() {
    let step = |first: &mut Counting, second: &mut Counting| {
        grad(first, |first| second.forward(&first.forward(&Tensor::from(2.0))))
    };
    let (mut first, mut second) = (Counting::new(), Counting::new());
    for gradient in
        [step(&mut first, &mut second), jit(step).call(&mut first, &mut second).unwrap()]
    {
        assert_eq!([&*gradient.weight, &gradient.calls].map(values), [[6.0], [0.0]]);
    }
    assert_eq!([&first.calls, &second.calls].map(values), [[2.0], [2.0]]);
}

#[test]
fn changing_structure_under_grad_is_refused() {
    let mut model = Counting::new();
    assert_panics(r#"`label` was "a" and has become "ab""#, || {
        grad(&mut model, |model| {
            model.label.push('b');
            model.forward(&1.0.into())
        })
    });
    assert_eq!((model.label.as_str(), values(&model.calls)), ("a", vec![0.0]));
}

#[test]
fn nested_derivatives_keep_their_variables_apart() {
    // d/dx (x · d/dy (x + y)) is 1. It is 2 if the inner derivative takes x for y.
    let one = Tensor::from(1.0);
    assert_eq!(values(&grad(&one, |x| x * grad(x, |y| x + y))), [1.0]);
    let third = grad(&Tensor::from(2.0), |x| grad(x, |x| grad(x, |x| x * x * x * x)));
    assert_eq!(values(&third), [48.0]);
    let (a, b) = grad(&(one.clone(), one), |(a, b)| a * 2 + b * 3);
    assert_eq!([&a, &b].map(values), [[2.0], [3.0]]);
}

#[test]
fn only_stop_gradient_and_unused_inputs_give_zero() {
    let (used, unused) =
        grad(&(Tensor::from(3.0), Tensor::ones([2])), |(x, _)| x * x.stop_gradient());
    assert_eq!((values(&used), values(&unused)), (vec![3.0], vec![0.0, 0.0]));
    let through_casts = grad(&Tensor::from(3.0), |x| x.cast(DType::F64) * 2);
    assert_eq!(through_casts.item::<f32>().unwrap(), 2.0);
}

#[test]
fn more_results_come_back_and_a_pullback_serves_twice() {
    let x = Tensor::new([1.0f32, 2.0]);
    let ((loss, (doubled, note)), _) = value_and_grad(&x, |x| (x.sum(), (x * 2, "note")));
    assert_eq!((values(&loss), values(&doubled), note), (vec![3.0], vec![2.0, 4.0], "note"));
    let (_, pullback) = vjp(&x, |x| (x * x, x.sum()));
    for scale in [1.0, 10.0] {
        let pulled = pullback.call(&(Tensor::ones([2]), Tensor::from(scale)));
        assert_eq!(pulled.to_vec::<f32>().unwrap(), [2.0 + scale, 4.0 + scale]);
    }
}

#[test]
fn a_traced_tensor_cannot_be_read() {
    grad(&Tensor::from(1.0), |x| {
        assert_error((x * 2).item::<f32>(), &["is being traced", file!()]);
        x.clone()
    });
}

#[test]
fn one_param_at_two_paths_is_refused() {
    let layers = vec![Linear::new(&mut Rng::new(0), 2, 2); 2];
    let gradient = |layers: &Vec<Linear>| grad(layers, |layers| layers[0].weight.sum());
    assert_panics("`0.weight` and `1.weight` are clones of one Param", || {
        jit(gradient).call(&layers)
    });
    assert_panics("are clones of one Param", || Optimizer::new(&layers, sgd(0.1)));

    let make = jit(|rng: &mut Rng| Linear::new(rng, 2, 2));
    let rng = &mut Rng::new(0);
    assert_eq!(gradient(&vec![make.call(rng).unwrap(), make.call(rng).unwrap()]).len(), 2);
}
