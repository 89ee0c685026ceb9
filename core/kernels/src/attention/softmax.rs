//! The softmax of each column of a block of scores, and its gradient.

use std::ops::Range;

use super::COLUMNS;
use crate::simd::{Simd, Span, Vector, for_spans, inlined};

/// For each column, the largest score so far, and the sum of the exponentials of the scores less
/// it.
pub(super) struct Running {
    pub most: [f32; COLUMNS],
    pub total: [f32; COLUMNS],
}

impl Running {
    /// Turns more scores into exponentials, and brings the earlier `sums` to the same scale.
    #[inline(always)]
    pub fn admit<S: Simd>(
        &mut self,
        simd: S,
        scores: &mut [f32],
        sums: &mut [f32],
        cols: Range<usize>,
    ) {
        for start in cols.step_by(S::F32_LANES) {
            let at = Span::whole(simd, start);
            let (before, mut total) = (at.load(&self.most), Vector::splat(simd, 0.0));
            let mut most = before;
            for row in scores.chunks_exact(COLUMNS) {
                most = most.max(at.load(row));
            }
            let shift = most.equal(f32::NEG_INFINITY).select(0.0, most);
            for row in scores.chunks_exact_mut(COLUMNS) {
                let power = (at.load(row) - shift).exp();
                at.store(row, power);
                total = total + power;
            }
            let fading = (before - shift).exp();
            for row in sums.chunks_exact_mut(COLUMNS) {
                at.store(row, at.load(row) * fading);
            }
            at.store(&mut self.most, most);
            total = at.load(&self.total).mul_add(fading, total);
            at.store(&mut self.total, total);
        }
    }
}

/// For each column, its statistics, and the weighted mean of the cotangents of its weights.
pub(super) struct Known {
    pub most: [f32; COLUMNS],
    pub factor: [f32; COLUMNS],
    pub mean: [f32; COLUMNS],
}

impl Known {
    /// Turns scores into weights, and the cotangents of those into the cotangents of the scores.
    #[inline(always)]
    pub fn pull<S: Simd>(
        &self,
        simd: S,
        scores: &mut [f32],
        pulled: &mut [f32],
        cols: Range<usize>,
    ) {
        for (scores, pulled) in
            scores.chunks_exact_mut(COLUMNS).zip(pulled.chunks_exact_mut(COLUMNS))
        {
            let both = inlined!(|at: Span<S>| {
                let at = at.after(cols.start);
                let score = at.load(scores);
                let weight = (score - at.load(&self.most)).exp() * at.load(&self.factor);
                let cotangent = weight * (at.load(pulled) - at.load(&self.mean));
                at.store(scores, weight);
                at.store(pulled, score.equal(f32::NEG_INFINITY).select(0.0, cotangent));
            });
            for_spans(simd, cols.len(), both);
        }
    }
}
