//! The product against its definition in f64.

use gradlo_kernels::{Epilogue, Matrix, matmul, sum_rows};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Values in [-1, 1), with a NaN and both infinities among them if `special`.
fn values(count: usize, mut state: u64, special: bool) -> Vec<f32> {
    let mut next = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as usize
    };
    let mut values: Vec<f32> = (0..count).map(|_| next() as f32 / (1 << 23) as f32 - 1.0).collect();
    if special && count > 0 {
        for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            values[next() % count] = value;
        }
    }
    values
}

fn view(data: &[f32], rows: usize, cols: usize, transposed: bool) -> Matrix<'_> {
    match transposed {
        true => Matrix::new(data, cols, rows).transposed(),
        false => Matrix::new(data, rows, cols),
    }
}

fn check((m, k, n): (usize, usize, usize), flags: [bool; 6], seed: u64) {
    let [a_transposed, b_transposed, has_bias, relu, has_gate, special] = flags;
    let (a, b) = (values(m * k, seed, special), values(k * n, seed ^ 1, special));
    let (bias, gate) = (values(n, seed ^ 2, special), values(m * n, seed ^ 3, special));
    let epilogue =
        Epilogue { bias: has_bias.then_some(&bias), relu, gate: has_gate.then_some(&gate) };
    let expected = |i: usize, j: usize| {
        let a = |p: usize| f64::from(a[if a_transposed { p * m + i } else { i * k + p }]);
        let b = |p: usize| f64::from(b[if b_transposed { j * k + p } else { p * n + j }]);
        let sum = (0..k).map(|p| a(p) * b(p)).sum::<f64>();
        let sum = if has_bias { sum + f64::from(bias[j]) } else { sum };
        let open = !has_gate || gate[i * n + j] > 0.0;
        if !open || (relu && sum < 0.0) { 0.0 } else { sum }
    };
    let expected: Vec<f64> = (0..m * n).map(|index| expected(index / n, index % n)).collect();

    let (a, b) = (view(&a, m, k, a_transposed), view(&b, k, n, b_transposed));
    for threads in [1, 3] {
        let [first, second] = [7.0, f32::NAN].map(|garbage| {
            let mut out = vec![garbage; m * n];
            matmul(&mut out, a, b, epilogue, threads);
            out
        });
        for (index, (&got, &want)) in first.iter().zip(&expected).enumerate() {
            let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
            let close = (f64::from(got) - want).abs() <= 1e-6 + 2e-7 * k as f64;
            assert!(close || same(got.into(), want), "at {index}: {got}, not {want}");
            assert!(same(got.into(), second[index].into()), "at {index}: two runs differ");
        }
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::with_cases(400)
    })]

    #[test]
    fn small_and_empty_sizes(size in (0..70usize, 0..40usize, 0..140usize), flags: [bool; 6], seed: u64) {
        check(size, flags, seed);
    }

    #[test]
    fn sums_of_rows(rows in 0..700usize, cols in 0..40usize, seed: u64) {
        let data = values(rows * cols, seed, false);
        let mut out = vec![7.0; cols];
        sum_rows(&mut out, &data);
        for (col, got) in out.into_iter().enumerate() {
            let want: f64 = (0..rows).map(|row| f64::from(data[row * cols + col])).sum();
            prop_assert!((f64::from(got) - want).abs() < 1e-4);
        }
    }
}

#[test]
fn sizes_that_span_blocks_and_threads() {
    for size in [
        (101, 1100, 301),
        (3100, 45, 67),
        (13, 2100, 530),
        (70, 300, 1111),
        (97, 129, 49),
        (100, 130, 1200),
    ] {
        for layout in 0..4 {
            let (a_transposed, b_transposed) = (layout & 1 == 1, layout & 2 == 2);
            check(size, [a_transposed, b_transposed, true, a_transposed, b_transposed, false], 5);
        }
    }
}

#[test]
#[should_panic(expected = "the output has the wrong size")]
fn a_short_output_is_refused() {
    let a = Matrix::new(&[1.0; 4], 2, 2);
    matmul(&mut [0.0; 3], a, a, Epilogue::default(), 1);
}

#[test]
fn a_long_sum_keeps_its_small_terms() {
    let mut out = [0.0];
    sum_rows(&mut out, &vec![0.1; 1 << 22]);
    assert!((out[0] / 419430.4 - 1.0).abs() < 1e-5, "{out:?}");
}

#[test]
fn one_row_is_shared_among_threads() {
    for (seed, sizes) in
        [(1, 64, 1100), (1, 301, 257), (1, 999, 70), (3, 200, 400)].into_iter().enumerate()
    {
        check(sizes, [false, false, true, true, true, false], seed as u64);
        check(sizes, [true, seed % 2 == 0, false, false, false, true], seed as u64);
    }
}
