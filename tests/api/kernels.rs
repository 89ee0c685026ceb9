//! Products, sorts and factorizations against the plain lowering, at sizes where they are used.

use gradlo::Triangle;
use gradlo::nn::dense;
use gradlo::prelude::*;
use proptest::prelude::{Strategy, prop_oneof, proptest};
use proptest::test_runner::{Config, RngSeed};

use crate::common::{assert_trees_close, values, wave};

type Inputs = [Tensor; 4];

/// Two layers, so that the backward pass has a gate to fuse. A weight with a leading axis takes
/// `matmul` past the composite, and f64 takes it past the kernel.
fn loss([x, first, bias, second]: &Inputs, kernels: bool) -> Tensor {
    let plain = |x: &Tensor, weight: &Tensor| {
        let [x, weight] = [x, weight].map(|x| x.cast(DType::F64));
        x.matmul(&weight.reshape((1, weight.shape()))).cast(DType::F32)
    };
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
    assert!(!derivatives.stablehlo(&point, false).unwrap().contains("kernel = \"dense"));
    derivatives.stablehlo(&point, true).unwrap()
}

#[test]
fn fused_kernels_keep_first_and_second_derivatives() {
    let program = check(150, 200, 130, 140);
    for part in [
        "\"sum\"",
        "dense + bias + relu",
        "dense, right transposed + gate",
        "dense, left transposed",
    ] {
        assert!(program.contains(part), "no kernel has {part}");
    }
    assert!(!program.contains("dot_general"));
}

/// f64 keys are sorted by XLA.
fn check_order(rows: usize, width: usize, k: usize) {
    let x = Rng::new(width as u64).normal([rows, width]);
    let x = x.greater(2).select(f32::NAN, (x * 20).round());
    let orders = jit(|x: Tensor| [x.argsort(0), x.argsort_descending(1), x.top_k(k.min(width)).1]);
    assert!(orders.stablehlo(&x).unwrap().contains("\"sort\""));
    let [fast, plain] = [x.clone(), x.cast(DType::F64)].map(|x| orders.call(x).unwrap());
    assert_eq!(fast.map(|order| values(&order)), plain.map(|order| values(&order)));
}

/// The rows have ties, and the first few only minus infinity, zeros of both signs, and NaNs.
fn check_extremes(rows: usize, width: usize) {
    let shape = [rows + (1 << 12) / width + 4, width];
    let mut all = (Rng::new(width as u64).normal(shape) * 3).round().to_vec::<f32>().unwrap();
    all[..width].fill(f32::NEG_INFINITY);
    (0..width).for_each(|at| all[width + at] = if at % 3 == 0 { -0.0 } else { 0.0 });
    (all[2 * width + 5], all[3 * width - 1]) = (f32::INFINITY, f32::NAN);
    all[3 * width + width / 2..4 * width].fill(f32::NAN);
    let first = |row: &[f32], sign: f32| {
        let best = row.iter().fold(f32::NEG_INFINITY, |best, x| best.max(x * sign));
        let nan = row.iter().position(|x| x.is_nan());
        nan.or(row.iter().position(|x| x * sign == best)).unwrap() as i32
    };
    let expected =
        [1.0, -1.0].map(|sign| Vec::from_iter(all.chunks(width).map(|x| first(x, sign))));
    let extremes = jit(|x: &Tensor| [x.argmax(-1), vmap(x, |row| row.argmin(0))]);
    for dtype in [DType::F32, DType::Bf16, DType::F64] {
        let x = Tensor::from_slice(&all, shape).cast(dtype);
        let code = extremes.stablehlo(&x).unwrap();
        assert_eq!(
            code.matches("kernel = \"argm").count(),
            if dtype == DType::F64 { 0 } else { 2 }
        );
        assert_eq!(extremes.call(&x).unwrap().map(|at| at.to_vec::<i32>().unwrap()), expected);
    }
}

#[test]
fn the_inverse_error_function_holds_to_the_ends_of_its_range() {
    let ends = (0..24).flat_map(|bit| [1.0 - 0.5f32.powi(bit + 1), 1.37 * 0.1f32.powi(bit + 1)]);
    let all = ends.chain((0..2000).map(|at| at as f32 / 2000.0));
    let all = all.chain([1.0, 1f32.next_up(), 1e30, f32::INFINITY, f32::NAN]);
    let x = Tensor::from_vec(all.flat_map(|x| [x, -x]).collect(), [2053, 2]);
    let invert = jit(|x: &Tensor| x.erf_inv());
    assert!(invert.stablehlo(&x).unwrap().contains("kernel = \"erf_inv\""));
    let [found, expected] = [DType::F32, DType::F64].map(|dtype| invert.call(&x.cast(dtype)));
    for (found, expected) in values(&found.unwrap()).into_iter().zip(values(&expected.unwrap())) {
        let is_close = expected.is_finite() && (found - expected).abs() < 4e-7 * expected.abs();
        let is_same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
        assert!(is_close || is_same, "{found}, not {expected}");
    }
}

/// Matrices of over 256 rows go to XLA.
#[test]
fn factors_and_solutions_multiply_back() {
    for shape in [[70, 33, 33], [2, 256, 256], [1, 259, 259]] {
        let check = jit(|x: Tensor| {
            let a = x.matmul(&x.matrix_transpose()) + Tensor::eye(shape[1]).cast(x.dtype());
            let (factor, b) = (a.cholesky(), x.slice((Ellipsis, ..5)));
            let (solution, pullback) = vjp(&b, |b| a.solve_triangular(b, Triangle::Upper));
            let product = factor.matmul(&factor.matrix_transpose());
            (
                [product, a.triu(0).matmul(&solution), a.tril(0).matmul(&pullback.call(&b))],
                [a, b.clone(), b],
            )
        });
        let (found, expected) = check.call(Rng::new(0).normal(shape).cast(DType::F64)).unwrap();
        assert_trees_close(&found, &expected, 1e-11, "products");
    }
}

/// The second entry reads the first by a way that only XLA sees through, and the third is kept.
#[test]
fn updates_in_place_read_the_state_as_it_was() {
    let step = jit(|state: &mut [Tensor; 3], x: &Tensor| {
        let [a, b, c] = state.clone();
        let mixed = -(&a * x.sign() + x.square()) / (c.sqrt() + c.rsqrt());
        *state = [&a - &mixed, b + a.flatten().reshape(a.shape()), c];
        mixed
    });
    for (rows, special) in [(1, 0.0), (7, f64::NAN), (1001, f64::INFINITY)] {
        let x = Tensor::arange(3 * 47)
            .reshape([3, 47])
            .tile([rows, 1])
            .equal(5)
            .select(special, wave(&[3 * rows, 47], 0, DType::F32));
        let [found, expected] = [DType::F32, DType::F64].map(|dtype| {
            let (mut state, x) = (
                [1, 2, 3].map(|phase| (wave(x.shape(), phase, DType::F32) + 2).cast(dtype)),
                x.cast(dtype),
            );
            assert_eq!(
                step.stablehlo(&mut state, &x).unwrap().contains("updating state"),
                dtype == DType::F32
            );
            let results = [(); 2].map(|()| step.call(&mut state, &x).unwrap());
            (state, results).map_tensors(|x| x.is_nan().select(7, x.clip(-99, 99)).cast(DType::F64))
        });
        assert_trees_close(&found, &expected, 1e-6, "the state");
    }
}

#[test]
fn transposes_are_read_as_they_lie() {
    let products = jit(|[a, b, c]: &[Tensor; 3]| {
        let t = Tensor::matrix_transpose;
        let both = |a: &Tensor, b: &Tensor| {
            vec![
                t(a).matmul(b),
                a.matmul(&t(a)),
                t(&t(b).matmul(a)).matmul(&t(b)),
                t(a).matmul(&t(&t(b))),
            ]
        };
        let [a3, b3] = [a, b].map(|x| Tensor::stack([x, &x.flip(0)], 0));
        (
            both(a, b),
            both(&a3, &b3),
            dense(&t(a), b, Some(c)),
            grad(a, |a| dense(&t(a), b, None).sin().sum()),
        )
    });
    let [single, double] = [DType::F32, DType::F64].map(|dtype| {
        let inputs =
            [&[41, 37][..], &[41, 53], &[53]].map(|shape| wave(shape, 0, DType::F32).cast(dtype));
        // NaN is looked for in a program without rewrites.
        let run = || products.call(&inputs).unwrap();
        if dtype == DType::F64 { gradlo::find_nans(run) } else { run() }
            .map_tensors(|x| x.cast(DType::F64))
    });
    assert_trees_close(&single, &double, 1e-4, "the products");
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

    #[test]
    fn orders_at_any_size(rows in size(), width in size(), k in size()) {
        check_order(rows, 3 * width, k);
        check_extremes(rows, 31 + width);
    }
}

#[test]
fn batched_products_agree_with_those_in_f64() {
    // Many small pairs, one pair for all threads, and one row.
    for [batch, rows, inner, columns] in
        [[7, 5, 33, 47], [1, 130, 190, 260], [2, 1, 700, 300], [3, 0, 40, 40]]
    {
        let derivatives = jit(|a: &Tensor, b: &Tensor| {
            value_and_grad((a, b), |(a, b)| einsum("xbik,xbjk->xbij", [a, b]).sin().sum()).1
        });
        let [single, double] = [DType::F32, DType::F64].map(|dtype| {
            let (a, b) = (
                wave(&[1, batch, rows, inner], 0, dtype) / 30,
                wave(&[1, batch, columns, inner], 1, dtype),
            );
            assert_eq!(
                derivatives.stablehlo(&a, &b).unwrap().contains("\"matmul\""),
                dtype == DType::F32 && rows > 0
            );
            derivatives.call(&a, &b).unwrap().map_tensors(|x| x.cast(DType::F64))
        });
        assert_trees_close(&single, &double, 1e-3, "the gradients");
    }
}
