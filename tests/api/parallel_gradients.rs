//! Gradients on many devices against those on one, leaf by leaf.

use gradlo::prelude::*;

use crate::common::{Mlp, assert_trees_close, batch, mesh, values};

const ROWS: usize = 96;

/// Where the mean over the devices is taken.
#[derive(Clone, Copy, Debug, Tree)]
enum Mean {
    Gradients,
    Loss,
    Both,
}

type Objective = fn(&Mlp, &Batch, &Tensor) -> Tensor;

fn l2(model: &Mlp) -> Tensor {
    model.named_params().into_iter().map(|(_, x)| (x * x).sum()).reduce(|a, b| a + b).unwrap()
        * 0.01
}

fn check(objective: Objective, masks: &[fn(usize) -> bool]) {
    let (model, batch) = (Mlp::new(60, 50, 5), batch(ROWS, 60, 5));
    let step = move |model: &Mlp, batch: Batch, mask: Tensor, mean: Mean| {
        let (loss, gradients) = value_and_grad(model, |model| match mean {
            Mean::Gradients => objective(model, &batch, &mask),
            Mean::Loss | Mean::Both => objective(model, &batch, &mask).pmean(),
        });
        (loss.pmean(), if let Mean::Loss = mean { gradients } else { gradients.pmean() })
    };
    let grid = Mesh::new(&gradlo::devices().unwrap()[..6], &[("rows", 2), ("cols", 3)]).unwrap();
    let (one, many) = (jit(step), [mesh(8), grid].map(|mesh| replicate(&mesh, step)));
    for is_marked in masks {
        let mask = Tensor::from_vec((0..ROWS).map(is_marked).collect(), [ROWS]);
        let expected = one.call(&model, batch.clone(), &mask, Mean::Loss).unwrap();
        for (step, mean) in many
            .iter()
            .flat_map(|step| [Mean::Gradients, Mean::Loss, Mean::Both].map(|mean| (step, mean)))
        {
            let found = step.call(&model, batch.clone(), &mask, mean).unwrap();
            assert_trees_close(&found, &expected, 1e-5, &format!("pmean of {mean:?}"));
        }
    }
}

const ALL: &[fn(usize) -> bool] = &[|_| true];
/// Uneven, with devices that have no marks; one mark; none.
const MASKS: &[fn(usize) -> bool] = &[|row| row < 41 && row % 5 != 0, |row| row == 95, |_| false];

#[test]
fn a_plain_mean() {
    check(|model, batch, _| model.losses(batch).mean(), ALL);
}

#[test]
fn an_l2_term() {
    check(|model, batch, _| model.losses(batch).mean() + l2(model), ALL);
}

#[test]
fn masks() {
    check(|model, batch, mask| model.losses(batch).masked_mean(mask), MASKS);
}

#[test]
fn a_masked_term_beside_a_plain_one_and_l2() {
    check(
        |model, batch, mask| {
            model.losses(batch).masked_mean(mask) + model.losses(batch).tanh().mean() + l2(model)
        },
        MASKS,
    );
}

#[test]
fn statistics_of_the_whole_batch_inside_the_model() {
    let centered: Objective = |model, batch, _| {
        let hidden = model.hidden.forward(&batch.images).tanh();
        let centered = &hidden - hidden.mean_along(0).pmean();
        let scaled = &centered / ((&centered * &centered).mean_along(0).pmean() + 1e-3).sqrt();
        cross_entropy(&model.output.forward(&scaled), &batch.labels).mean()
    };
    check(centered, ALL);
}

#[test]
fn a_penalty_on_the_gradient() {
    check(|model, batch, _| l2(&grad(model, |model| model.losses(batch).mean()).pmean()), ALL);
}

#[test]
fn an_empty_mask_gives_zero_and_a_masked_nan_does_no_harm() {
    let step = replicate(&mesh(8), |scale: &Tensor, x: Tensor, mask: Tensor| {
        value_and_grad(scale, |scale| (x + scale).masked_mean(&mask))
    });
    let x = Tensor::new([f32::NAN, 1.0, 2.0, 6.0, 0.0, 0.0, 0.0, f32::INFINITY]);
    for (mask, expected) in
        [(Tensor::full([8], false), [[0.0], [0.0]]), (x.greater(0) & x.less(9), [[3.0], [1.0]])]
    {
        let (mean, slope) = step.call(&0.0.into(), &x, mask).unwrap();
        assert_eq!([&mean, &slope].map(values), expected);
    }
}

#[test]
fn training_ends_at_the_same_weights() {
    let batch = batch(ROWS, 60, 5);
    let train = |devices| {
        let mut model = Mlp::new(60, 50, 5);
        let mut optimizer = Optimizer::new(&model, sgd(0.1).momentum(0.9));
        let step = replicate(
            &mesh(devices),
            |model: &mut Mlp, optimizer: &mut Optimizer<Mlp>, batch: Batch| {
                let gradients = grad(&*model, |model| model.losses(&batch).mean());
                optimizer.update(model, gradients.pmean());
            },
        );
        (0..10).for_each(|_| step.call(&mut model, &mut optimizer, batch.clone()).unwrap());
        model
    };
    let expected = train(1);
    let loss = |model: &Mlp| values(&model.losses(&batch).mean())[0];
    assert!(loss(&expected) < loss(&Mlp::new(60, 50, 5)) / 2.0);
    [3, 8]
        .into_iter()
        .for_each(|devices| assert_trees_close(&train(devices), &expected, 1e-5, "weights"));
}

#[test]
fn pullbacks_and_gradients_by_the_data_agree_with_one_device() {
    let step = |w: &Tensor, x: Tensor| {
        let (hidden, pullback) = vjp(w, |w| w * &x);
        let by_hidden = grad(&hidden, |hidden| hidden.tanh().mean().pmean());
        let (_, of_two) = vjp(&x, |x| ((x * x).mean().pmean(), x.clone()));
        let per_example = grad(&x, |x| (x * x * w).sum());
        [
            pullback.call(&by_hidden),
            pullback.call(&x),
            by_hidden,
            of_two.call(&(1.0.into(), x.zeros_like())),
            per_example,
        ]
    };
    let (w, x) = (Tensor::from(0.7), Tensor::arange(16).cast(DType::F32) / 8);
    let found = replicate(&mesh(8), step).call(&w, &x).unwrap();
    assert_trees_close(&found, &jit(step).call(&w, &x).unwrap(), 1e-5, "cotangents");
}
