//! Nested transformations in small models, against JAX, on one device and on 8.

use gradlo::prelude::*;

use crate::common::{JAX, assert_close, mesh, numbers, values, wave};

type Weights = [Tensor; 3];

fn critic(w: &Weights, x: &Tensor) -> Tensor {
    x.matmul(&w[0]).tanh().matmul(&w[1]).tanh().matmul(&w[2])
}

fn check<R: Tree>(name: &str, data: Tensor, step: fn(&Weights, Tensor) -> R) {
    let weights =
        [(&[3, 4][..], 0), (&[4, 4], 1), (&[4], 2)].map(|(s, at)| wave(s, at, DType::F64));
    let runs = [
        step(&weights, data.clone()),
        jit(step).call(&weights, &data).unwrap(),
        replicate(&mesh(8), step).call(&weights, &data).unwrap(),
    ];
    for (found, how) in runs.iter().zip(["eager", "jit", "8 devices"]) {
        let (found, expected) = (found.named_tensors(), JAX["models"][name].as_array().unwrap());
        assert_eq!(found.len(), expected.len());
        for ((path, found), expected) in found.iter().zip(expected) {
            assert_close(&values(found), &numbers(expected), 1e-11, &format!("{how}, {path}"));
        }
    }
}

#[test]
fn per_example_gradients() {
    check("per_example", wave(&[16, 3], 3, DType::F64), |w, x| {
        vmap(&x, |x| grad(w, |w| critic(w, x).square()))
    });
}

#[test]
fn gradient_penalty() {
    check("penalty", wave(&[16, 3], 3, DType::F64), |w, x| {
        let slopes = |w: &Weights| grad(&x, |x| critic(w, x).sum());
        value_and_grad(w, |w| (slopes(w).norm_along(-1) - 1).square().mean()).pmean()
    });
}

fn recurrent(w: &Weights, sequences: &Tensor) -> Tensor {
    let mut hidden = Tensor::full([sequences.shape()[0], 4], 0.0);
    let outputs = scan(&mut hidden, &sequences.swapaxes(0, 1), |hidden, x| {
        *hidden = (x.matmul(&w[0]) + hidden.matmul(&w[1])).tanh();
        hidden.matmul(&w[2])
    });
    outputs.square().mean() + hidden.mean()
}

#[test]
fn recurrent_network() {
    let sequences = || wave(&[16, 5, 3], 4, DType::F64);
    check("recurrent", sequences(), |w, x| value_and_grad(w, |w| recurrent(w, &x)).pmean());
    check("recurrent", sequences(), |w, x| value_and_grad(w, |w| recurrent(w, &x).pmean()));
}

#[test]
fn a_gradient_runs_the_loop_once_each_way_and_sums_over_devices_outside_it() {
    let weights = [&[3, 4][..], &[4, 4], &[4]].map(|shape| wave(shape, 0, DType::F64));
    let step = replicate(&mesh(8), |w: &Weights, x: Tensor| {
        value_and_grad(w, |w| recurrent(w, &x).pmean())
    });
    let program = step.stablehlo(&weights, wave(&[16, 5, 3], 0, DType::F64)).unwrap();
    assert_eq!(program.matches("stablehlo.while").count(), 2);
    assert_eq!(program.matches("stablehlo.tanh").count(), 1);
    let (_, backward) = program.rsplit_once("stablehlo.while").unwrap();
    let (before_sums, _) = backward.split_once("all_reduce").unwrap();
    assert_eq!(before_sums.matches("stablehlo.return").count(), 2, "a sum is inside the loop");
}

/// With few rows, the factors of a weight's gradient are stacked and multiplied after the loop.
#[test]
fn gradients_of_wide_weights_in_a_loop_are_those_of_its_steps_written_out() {
    type Step<'a> = &'a dyn Fn(&mut Tensor, &Tensor) -> Tensor;
    type Loop = fn(&mut Tensor, &Tensor, Step) -> Tensor;
    fn loss(w: &Weights, x: &Tensor, run: Loop) -> Tensor {
        let step = |state: &mut Tensor, x: &Tensor| {
            let wide = (state.matmul(&w[0]) + &w[2]).tanh().sin();
            *state = (wide.matmul(&w[1]) + x).tanh().sin().cos();
            state.clone()
        };
        let (x, mut state) = (x.swapaxes(0, 1), x.sum_along(1));
        (run(&mut state, &x, &step) * x).mean() + state.mean()
    }
    let written_out: Loop = |state, x, step| {
        Tensor::stack(Vec::from_iter((0..5).map(|at| step(state, &x.slice(at)))), 0)
    };
    let loops: [Loop; 2] = [
        |state, x, step| scan(state, x, step),
        |state, x, step| gradlo::scan_reverse(state, &x.flip(0), step).flip(0),
    ];
    let weights = [&[12, 20][..], &[20, 12], &[20]].map(|shape| wave(shape, 1, DType::F64) / 3);
    let x = wave(&[16, 5, 12], 0, DType::F64);
    let gradients = |run: Loop| {
        let step = replicate(&mesh(8), move |w: &Weights, x: Tensor| {
            let first = |w: &Weights| grad(w, |w| loss(w, &x, run).pmean());
            (first(w), grad(w, |w| first(w)[0].square().sum()))
        });
        (step.call(&weights, x.clone()).unwrap(), step.stablehlo(&weights, x.clone()).unwrap())
    };
    let expected = gradients(written_out).0;
    for (found, program) in loops.map(gradients) {
        crate::common::assert_trees_close(&found, &expected, 1e-12, "the gradients");
        assert!(program.contains("(tensor<10x12xf64>, tensor<10x20xf64>)"));
    }
}

#[test]
fn remat_lowers_the_memory_of_a_deep_model_and_keeps_its_gradient() {
    let block = |x: &Tensor, [up, down]: &[Tensor; 2]| x + x.matmul(up).tanh().sin().matmul(down);
    let gradient = jit(|blocks: &Vec<[Tensor; 2]>, x: &Tensor, saves: bool| {
        grad(blocks, |blocks| {
            let next = |x: Tensor, w| if saves { remat(&x, |x| block(x, w)) } else { block(&x, w) };
            blocks.iter().fold(x.clone(), next).square().mean()
        })
    });
    let rng = &mut Rng::new(0);
    let blocks =
        Vec::from_iter((0..16).map(|_| [[32, 256], [256, 32]].map(|s| rng.normal(s) * 0.05)));
    let x = rng.normal([1024, 32]);
    let [plain, saving] = [false, true].map(|saves| gradient.compile(&blocks, &x, saves).unwrap());
    assert!(saving.temporary_bytes * 3 < plain.temporary_bytes, "{saving:?} and {plain:?}");
    assert!(saving.flops > plain.flops);
    let [plain, saving] = [false, true].map(|saves| gradient.call(&blocks, &x, saves).unwrap());
    crate::common::assert_trees_close(&saving, &plain, 1e-5, "remat");
}
