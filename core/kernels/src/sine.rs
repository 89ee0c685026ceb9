//! Sines and cosines, for each of which XLA would call the C library.

use std::f64::consts::PI;

use crate::Threads;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};

/// Beyond this the reduction by π loses digits, and the C library takes over.
const REDUCED_UP_TO: f32 = 65_536.0;

/// Writes the sine or the cosine of each element, to about two units in the last place.
pub fn sine(out: &mut [f32], x: &[f32], is_cosine: bool, threads: Threads) {
    threads.for_rows(out, 1, 2, &|first, out| {
        let x = &x[first..][..out.len()];
        if with_simd!(simd => stretch(simd, out, x, is_cosine)) {
            for (out, x) in out.iter_mut().zip(x).filter(|(_, x)| x.abs() > REDUCED_UP_TO) {
                *out = if is_cosine { x.cos() } else { x.sin() };
            }
        }
    });
}

/// Returns whether any element was too large.
#[inline(always)]
fn stretch<S: Simd>(simd: S, out: &mut [f32], x: &[f32], is_cosine: bool) -> bool {
    // Adding this rounds to an integer.
    const ROUNDER: f32 = (3 << 22) as f32;
    const PARTS: [f32; 3] = {
        let (first, rest) = (PI as f32, PI - PI as f32 as f64);
        // The last term is what `PI` itself lacks.
        [first, rest as f32, (rest - rest as f32 as f64 + 1.224_646_799_147_353e-16) as f32]
    };
    let (shift, mut large) = (if is_cosine { 0.5 } else { 0.0 }, Vector::splat(simd, 0.0));
    let write = inlined!(|at: Span<S>| {
        let x = at.load(x);
        large = x.abs().greater(REDUCED_UP_TO).select(1.0, large);
        // cos x is sin(x + π/2), and each half turn changes the sign.
        let turns = x.mul_add(std::f32::consts::FRAC_1_PI, shift) + ROUNDER - ROUNDER;
        let mut rest = x;
        for part in PARTS {
            rest = (turns - shift).mul_add(-part, rest);
        }
        let (square, mut series) = (rest * rest, Vector::splat(simd, 1.0 / 6_227_020_800.0));
        for factorial in [-39_916_800.0f32, 362_880.0, -5040.0, 120.0, -6.0] {
            series = series.mul_add(square, 1.0 / factorial);
        }
        let (value, half) = ((series * square).mul_add(rest, rest), turns * 0.5);
        let value = half.equal(half + ROUNDER - ROUNDER).select(value, value * -1.0);
        // The sine of −0 keeps its sign, and the series could pass 1 by a last digit.
        let value = value.greater(1.0).select(1.0, value.less(-1.0).select(-1.0, value));
        at.store(
            out,
            x.equal(0.0).select(if is_cosine { Vector::splat(simd, 1.0) } else { x }, value),
        );
    });
    for_spans(simd, x.len(), write);
    large.sum() > 0.0
}
