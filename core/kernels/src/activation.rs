//! Activations of the form `x · sigmoid(p(x))`, with their gradients.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Threads;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};

/// A function of each element.
#[derive(Clone, Copy, Hash, PartialEq)]
pub enum Activation {
    /// The approximation of GELU by tanh.
    GeluTanh,
    /// `x · sigmoid(x)`.
    Silu,
}

impl Activation {
    /// Writes the function of `x`, or with a cotangent that of `x`.
    pub fn apply(self, out: &mut [f32], x: &[f32], cotangent: Option<&[f32]>, threads: Threads) {
        threads.for_rows(out, 1, 2, &|first, out| {
            let (x, cotangent) = (&x[first..], cotangent.map(|all| &all[first..]));
            with_simd!(simd => self.stretch(simd, out, x, cotangent));
        });
    }

    #[inline(always)]
    fn stretch<S: Simd>(self, simd: S, out: &mut [f32], x: &[f32], cotangent: Option<&[f32]>) {
        // p(x) = x · (linear + cubic · x²), since (1 + tanh u) / 2 is sigmoid(2u).
        const GELU: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        let (is_gelu, len) = (self == Self::GeluTanh, out.len());
        let write = inlined!(|at: Span<S>| {
            let (x, one) = (at.load(x), Vector::splat(simd, 1.0));
            let cubic = x * x * (GELU * 0.044715);
            let (p, slope) =
                if is_gelu { (x * (cubic + GELU), cubic.mul_add(3.0, GELU)) } else { (x, one) };
            let small = (p.abs() * -1.0).exp();
            let upper = one / (small + 1.0);
            let sigmoid = p.less(0.0).select(small * upper, upper);
            let y = match cotangent {
                None => x * sigmoid,
                Some(dy) => (small * upper * upper * slope).mul_add(x, sigmoid) * at.load(dy),
            };
            at.store(out, y);
        });
        for_spans(simd, len, write);
    }
}
