//! The dense kernels against the plain lowering, at sizes where they are used.

use gradlo::nn::dense;
use gradlo::prelude::*;
use proptest::prelude::{Strategy, prop_oneof, proptest};
use proptest::test_runner::{Config, RngSeed};

use crate::common::assert_trees_close;

type Inputs = [Tensor; 4];

/// Two layers, so that the backward pass has a gate to fuse. A weight with a leading axis takes
/// `matmul` past the composite.
fn loss([x, first, bias, second]: &Inputs, kernels: bool) -> Tensor {
    let plain = |x: &Tensor, weight: &Tensor| x.matmul(&weight.reshape((1, weight.shape())));
    let y = match kernels {
        true => dense(&dense(x, first, Some(bias)).relu(), second, None),
        false => plain(&(plain(x, first) + bias).relu(), second),
    };
    (&y * &y).mean()
}

/// Returns the program that used the kernels.
fn check(rows: usize, inputs: usize, width: usize, outputs: usize) -> String {
    // Small multiples of 1/8 make the first layer exact, so no sum falls on the other side of 0.
    let exact = |shape: &[usize]| {
        let entry = |at: usize| (at.wrapping_mul(2_654_435_761) >> 7) % 17;
        Tensor::from_vec(
            (0..shape.iter().product()).map(|at| entry(at) as f32 / 8.0 - 1.0).collect(),
            shape,
        )
    };
    let point = [&[2, rows, inputs][..], &[inputs, width], &[width], &[width, outputs]].map(exact);
    let derivatives = jit(|point: &Inputs, kernels: bool| {
        let (value, gradient) = value_and_grad(point, |at| loss(at, kernels));
        (value, gradient, vjp(point, |at| grad(at, |at| loss(at, kernels))).1.call(point))
    });
    let [fast, plain] = [true, false].map(|kernels| derivatives.call(&point, kernels).unwrap());
    assert_trees_close(&fast, &plain, 2e-5, "kernels");
    assert!(!derivatives.stablehlo(&point, false).unwrap().contains("custom_call"));
    derivatives.stablehlo(&point, true).unwrap()
}

#[test]
fn fused_kernels_keep_first_and_second_derivatives() {
    let program = check(150, 200, 130, 140);
    for part in [
        "gradlo_sum_rows",
        "bias = 1 : i64, relu = 1",
        "gate = 1",
        "transpose_a = 1",
        "transpose_b = 1",
    ] {
        assert!(program.contains(part), "no kernel has {part}");
    }
    assert!(!program.contains("dot_general"));
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![1..20usize, 20..200usize]
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::with_cases(12)
    })]

    #[test]
    fn at_any_size(rows in size(), inputs in size(), width in size(), outputs in size()) {
        check(rows, inputs, width, outputs);
    }
}
