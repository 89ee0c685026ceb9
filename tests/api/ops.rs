//! One table of operations: values and gradients against JAX, eager against `jit`, and derivatives
//! against finite differences.

use gradlo::nn::dense;
use gradlo::prelude::*;

use crate::common::{JAX, assert_close, assert_trees_close, numbers, values, wave};

type Op = fn(&[Tensor]) -> Tensor;

macro_rules! table {
    ($($name:ident: |$($input:ident),*| $body:expr;)*) => {
        $(#[test]
        fn $name() {
            check(stringify!($name), |inputs| {
                let [$($input),*] = inputs else { panic!("the reference has other inputs") };
                $body
            });
        })*

        #[test]
        fn the_table_covers_the_references() {
            let mut names = [$(stringify!($name)),*];
            names.sort_unstable();
            let keys = JAX.as_object().unwrap().keys();
            assert_eq!(Vec::from_iter(keys.filter_map(|key| key.strip_prefix("op "))), names);
        }
    };
}

table! {
    add: |a, b| a + b;
    subtract: |a, b| a - b;
    multiply: |a, b| a * b;
    divide: |a, b| a / (b + 2);
    negate: |x| -x;
    numbers_on_either_side: |x| (1 - x) * 0.1 + 2.5 / (x + 3);
    exp: |x| x.exp();
    log: |x| (x + 2).log();
    sqrt: |x| (x + 2).sqrt();
    tanh: |x| x.tanh();
    relu: |x| x.relu() * x;
    select: |a, b| a.greater(b).select(a * a, b);
    compare: |a, b| a * ((a.less(b) & a.greater_equal(-0.5))
        | (a.less_equal(0) ^ b.not_equal(b)) | a.equal(b)).cast(a.dtype());
    cast: |x| (x * 3.3).cast(DType::I32).cast(x.dtype()) * x;
    reshape: |x| x.reshape([-1, 4]);
    transpose: |x| x.transpose([2, 0, 1]);
    broadcast_to: |x| x.broadcast_to([2, 3, 2]);
    slice_along: |x| x.slice_along(1, 1..4);
    concat: |a, b| Tensor::concat([a, &Tensor::ones([2, 2]).cast(a.dtype()), b, a], 1);
    sum: |x| (x * x).sum();
    sum_along: |x| x.sum_along(KeepDims([2, 0]));
    sum_of_nothing: |a, b| (a * b).sum_along(0) + b;
    max: |x| x.max();
    max_along: |x| x.max_along(0);
    max_of_ties: |a, b| Tensor::concat([a, a, &(b - 3)], 0).max();
    mean: |x| x.mean();
    mean_along: |x| x.mean_along(-1);
    masked_mean: |x| (x * x).masked_mean(&Tensor::new([true, false, true]));
    argmax: |x| x.argmax(1).cast(x.dtype()) * x.sum();
    matmul: |a, b| a.matmul(b);
    matmul_batched: |a, b| a.matmul(b);
    matmul_vectors: |a, b, c| a.matmul(b).matmul(c);
    matmul_empty: |a, b| a.matmul(b);
    dense_with_relu: |x, weight, bias| square(dense(x, weight, Some(bias)).relu());
    dense_vector: |x, weight, bias| dense(x, weight, Some(bias)).tanh();
    cross_entropy_of_labels: |x| cross_entropy(&(3 * x), &Tensor::new([[0u8, 3, 1], [2, 2, 0]]));
}

fn square(x: Tensor) -> Tensor {
    &x * &x
}

fn check(name: &str, op: Op) {
    let reference = &JAX[format!("op {name}")];
    let shapes: Vec<Vec<usize>> = serde_json::from_value(reference["inputs"].clone()).unwrap();
    let shape: Vec<usize> = serde_json::from_value(reference["shape"].clone()).unwrap();
    let waves = |first, dtype| {
        Vec::from_iter(shapes.iter().zip(first..).map(|(shape, phase)| wave(shape, phase, dtype)))
    };
    let gradient =
        |inputs: &Vec<Tensor>| grad(inputs, |x| (op(x) * wave(&shape, 10, x[0].dtype())).sum());
    let compiled = jit(|inputs: &Vec<Tensor>| (op(inputs), gradient(inputs)));

    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F64, 1e-11)] {
        let (value, gradients) = compiled.call(&waves(0, dtype)).unwrap();
        assert_eq!((value.shape(), value.dtype()), (&shape[..], dtype));
        assert_close(&values(&value), &numbers(&reference["value"]), tolerance, "value");
        for (at, gradient) in gradients.iter().enumerate() {
            assert_eq!(gradient.shape(), shapes[at]);
            assert_close(
                &values(gradient),
                &numbers(&reference["gradients"][at]),
                tolerance,
                "gradient",
            );
        }
    }
    let (point, direction) = (waves(0, DType::F64), waves(5, DType::F64));
    assert_trees_close(
        &(op(&point), gradient(&point)),
        &compiled.call(&point).unwrap(),
        1e-12,
        "eager",
    );

    // The slope of the value and of the gradient, by differences and then by each mode.
    const STEP: f64 = 1e-6;
    let moved = |step: f64| {
        let pairs = point.iter().zip(&direction);
        let shift =
            |x, dx| Vec::from_iter(values(x).iter().zip(values(dx)).map(|(x, dx)| x + step * dx));
        let (value, gradients) = compiled
            .call(&pairs.map(|(x, dx)| Tensor::from_vec(shift(x, dx), x.shape())).collect())
            .unwrap();
        [values(&value), gradients.iter().flat_map(values).collect()]
    };
    let (after, before) = (moved(STEP), moved(-STEP));
    let slope = |at: usize| {
        Vec::from_iter(after[at].iter().zip(&before[at]).map(|(a, b)| (a - b) / (2.0 * STEP)))
    };
    let derivatives = jit(|point: &Vec<Tensor>, direction: &Vec<Tensor>| {
        let (_, (tangent, over_reverse)) = jvp(point, direction, |x| (op(x), gradient(x)));
        let twice_reverse = vjp(point, gradient).1.call(direction);
        let over_forward =
            grad(point, |x| (jvp(x, direction, |x| op(x)).1 * wave(&shape, 10, DType::F64)).sum());
        (tangent, [over_reverse, twice_reverse, over_forward])
    });
    let (tangent, seconds) = derivatives.call(&point, &direction).unwrap();
    assert_close(&values(&tangent), &slope(0), 1e-6, "first derivative");
    for (second, how) in seconds.iter().zip(["jvp of grad", "vjp of grad", "grad of jvp"]) {
        assert_close(&Vec::from_iter(second.iter().flat_map(values)), &slope(1), 1e-6, how);
    }
}
