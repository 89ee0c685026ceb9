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
