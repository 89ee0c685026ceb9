//! The inverse of the error function, from Giles, "Approximating the erfinv function" (2012). Most
//! of a normal random number's time goes to it.

use crate::Threads;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};

/// The polynomials for `w = −log(1 − x²)` under 5, in `w − 2.5`, and beyond, in `√w − 3`.
const CENTRE: [f32; 9] = [
    2.810_226_4e-8,
    3.432_739_4e-7,
    -3.523_387_7e-6,
    -4.391_506_5e-6,
    2.185_808_7e-4,
    -1.253_725e-3,
    -4.177_681_6e-3,
    0.246_640_73,
    1.501_409_4,
];
const TAIL: [f32; 9] = [
    -2.002_142_6e-4,
    1.009_505_6e-4,
    1.349_343_2e-3,
    -3.673_428_4e-3,
    5.739_507_7e-3,
    -7.622_461_3e-3,
    9.438_870_5e-3,
    1.001_674,
    2.832_976_8,
];

/// Writes the inverse for each element: infinite at ±1, and NaN beyond.
pub fn erf_inv(out: &mut [f32], x: &[f32], threads: Threads) {
    threads.for_rows(out, 1, 4, &|first, out| {
        let x = &x[first..][..out.len()];
        with_simd!(simd => for_spans(simd, x.len(), inlined!(|at: Span<_>| {
            at.store(out, invert(at.load(x)));
        })));
    });
}

#[inline(always)]
fn invert<S: Simd>(x: Vector<S>) -> Vector<S> {
    let rest = (x * -1.0).mul_add(x, 1.0);
    let w = rest.log() * -1.0;
    let polynomial = inlined!(|terms: [f32; 9], t: Vector<S>| {
        let mut sum = Vector::splat(x.0, terms[0]);
        for &term in &terms[1..] {
            sum = sum.mul_add(t, term);
        }
        sum
    });
    let mut factor = polynomial(CENTRE, w - 2.5);
    // No lane of `w` is NaN, which could hide another.
    if w.largest() >= 5.0 {
        factor = w.less(5.0).select(factor, polynomial(TAIL, w.sqrt() - 3.0));
    }
    rest.greater(0.0).select(factor, rest.equal(0.0).select(f32::INFINITY, f32::NAN)) * x
}
