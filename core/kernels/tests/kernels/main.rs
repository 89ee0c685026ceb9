//! The kernels whose ways depend most on their sizes, against their definitions in f64. The tests
//! of the `gradlo` crate compare every kernel with its composite.

mod conv;
mod matmul;

use gradlo_kernels::Threads;
use proptest::test_runner::{Config, RngSeed};

fn config(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::with_cases(cases) }
}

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

#[test]
fn sines_are_within_three_units_of_the_last_place() {
    let near_zeros =
        (1..40_000).map(|turns| (f64::from(turns) * std::f64::consts::FRAC_PI_2) as f32);
    let scaled = [1e-20, 1e-3, 2.0, 50.0, 7e4, 1e30]
        .map(|scale| values(2001, 0, true).into_iter().map(move |x| x * scale));
    let x = Vec::from_iter(scaled.into_iter().flatten().chain(near_zeros).chain([0.0, -0.0]));
    for (is_cosine, exact) in [(false, f64::sin as fn(f64) -> f64), (true, f64::cos)] {
        let mut out = vec![7.0; x.len()];
        gradlo_kernels::sine(&mut out, &x, is_cosine, Threads::ONE);
        for (&x, &got) in x.iter().zip(&out) {
            let want = exact(x.into()) as f32;
            assert!(
                got.to_bits().abs_diff(want.to_bits()) <= 3 || (got.is_nan() && want.is_nan()),
                "{x}: {got}, not {want}"
            );
        }
    }
}

/// Checks what a kernel writes over any garbage, and that more threads give the same bits.
#[track_caller]
fn check_output(expected: &[f64], tolerance: f64, kernel: impl Fn(&mut [f32], Threads)) {
    let many = Threads::new(64, &|task| drop(std::thread::spawn(task)));
    let [first, second] = [(7.0, Threads::ONE), (f32::NAN, many)].map(|(garbage, threads)| {
        let mut out = vec![garbage; expected.len()];
        kernel(&mut out, threads);
        out
    });
    for (index, (&got, &want)) in first.iter().zip(expected).enumerate() {
        let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
        let close = (f64::from(got) - want).abs() <= tolerance;
        assert!(close || same(got.into(), want), "at {index}: {got}, not {want}");
        assert!(same(got.into(), second[index].into()), "at {index}: two runs differ");
    }
}
