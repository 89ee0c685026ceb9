//! Products and sums.

use gradlo_kernels::{Epilogue, Matrix, Terms, Threads, matmul, sum};
use proptest::prelude::*;

use crate::{check_output, config, values};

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
    let epilogue = Epilogue {
        bias: has_bias.then_some(&bias),
        addend: has_gate.then_some(&gate),
        relu,
        gate: has_gate.then_some(&gate),
    };
    let expected = |i: usize, j: usize| {
        let a = |p: usize| f64::from(a[if a_transposed { p * m + i } else { i * k + p }]);
        let b = |p: usize| f64::from(b[if b_transposed { j * k + p } else { p * n + j }]);
        let sum = (0..k).map(|p| a(p) * b(p)).sum::<f64>();
        let sum = if has_bias { sum + f64::from(bias[j]) } else { sum };
        let sum = if has_gate { sum + f64::from(gate[i * n + j]) } else { sum };
        let open = !has_gate || gate[i * n + j] > 0.0;
        if !open || (relu && sum < 0.0) { 0.0 } else { sum }
    };
    let expected: Vec<f64> = (0..m * n).map(|index| expected(index / n, index % n)).collect();

    let (a, b) = (view(&a, m, k, a_transposed), view(&b, k, n, b_transposed));
    check_output(&expected, 1e-6 + 2e-7 * k as f64, |out, threads| {
        matmul(out, a, b, epilogue, threads)
    });
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn small_and_empty_sizes(size in (0..70usize, 0..40usize, 0..140usize), flags: [bool; 6], seed: u64) {
        check(size, flags, seed);
    }

    #[test]
    fn sums_of_rows(
        sizes in prop_oneof![[0..4usize, 0..700usize, 0..40usize], [1..3usize, 0..40_000usize, 1..3usize]],
        kind in 0..3,
        seed: u64,
        special: bool,
    ) {
        let [outer, len, inner] = sizes;
        let [x, factor] = [seed, seed ^ 1].map(|seed| values(outer * len * inner, seed, special));
        let (centres, mut expected) = (values(outer * inner, seed ^ 2, false), vec![0.0; outer * inner]);
        for (at, (&x, &factor)) in x.iter().zip(&factor).enumerate() {
            let to = at / inner / len * inner + at % inner;
            let distance = f64::from(x) - f64::from(centres[to]);
            expected[to] += [x.into(), distance * distance, distance * f64::from(factor)][kind as usize];
        }
        let terms = [Terms::Plain(&x), Terms::Squares(&x, &centres), Terms::Products(&x, &centres, &factor)];
        check_output(&expected, 2e-6 * len as f64, |out, threads| sum(out, terms[kind as usize], sizes, threads));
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
        (20, 5000, 10),
        (121, 300, 64),
        (3, 700, 400),
        (500, 90, 2),
        (2, 4203, 43),
        (4, 131, 77),
        (9, 4101, 3),
        (512, 300, 70),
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
    matmul(&mut [0.0; 3], a, a, Epilogue::default(), Threads::ONE);
}

#[test]
fn a_long_sum_keeps_its_small_terms() {
    let mut out = [0.0];
    sum(&mut out, Terms::Plain(&vec![0.1; 1 << 22]), [1, 1 << 22, 1], Threads::ONE);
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
