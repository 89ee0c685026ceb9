//! Layer norm and RMS norm of rows, with their gradients.

use crate::scratch::Scratch;
use crate::simd::{Simd, Span, for_spans, inlined, sum_spans, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Terms, Threads};

/// `(x − mean) / √(variance + epsilon) · weight + bias` of each row.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// If not, the mean is taken to be zero.
    pub is_centred: bool,
    /// What is added under the root.
    pub epsilon: f32,
    /// As long as a row.
    pub weight: &'a [f32],
}

impl Norm<'_> {
    /// Writes the result.
    pub fn forward(self, out: &mut [f32], x: &[f32], bias: Option<&[f32]>, threads: Threads) {
        let width = self.weight.len();
        threads.for_rows(out, width, width, &|first, out| {
            with_simd!(simd => self.rows(simd, out, &x[first * width..], bias));
        });
    }

    /// Writes the cotangents of `x`, of the weight and of the bias.
    pub fn backward(
        self,
        [dx, dweight, dbias]: [&mut [f32]; 3],
        [x, dy]: [&[f32]; 2],
        threads: Threads,
    ) {
        let width = self.weight.len();
        let each = (VALUES_PER_TASK / width).max(64) * width;
        let parts = dx.len().div_ceil(each);
        let mut sums = Scratch::new(2 * parts * width);
        let (of_weight, of_bias) = sums.split_at_mut(parts * width);
        let tasks =
            dx.chunks_mut(each).zip(of_weight.chunks_mut(width).zip(of_bias.chunks_mut(width)));
        threads.for_each_of(tasks, &|part, (dx, (dweight, dbias))| {
            let inputs = [x, dy].map(|all| &all[part * each..]);
            with_simd!(simd => self.rows_backward(simd, [dx, dweight, dbias], inputs));
        });
        for (out, sums) in [(dweight, of_weight), (dbias, of_bias)] {
            crate::sum(out, Terms::Plain(sums), [1, parts, width], threads);
        }
    }

    /// How far ahead rows are fetched. Each sum waits for its row, so the processor would not.
    fn ahead(self) -> usize {
        self.weight.len().max(1024)
    }

    /// The mean, and the factor that makes the variance 1.
    #[inline(always)]
    fn measure<S: Simd>(self, simd: S, row: &[f32]) -> (f32, f32) {
        let (len, count) = (row.len(), row.len() as f32);
        let mean = match self.is_centred {
            true => sum_spans(simd, len, inlined!(|at: Span<S>| at.load(row))) / count,
            false => 0.0,
        };
        let square = inlined!(|at: Span<S>| (at.load(row) - mean) * (at.load(row) - mean));
        (mean, (sum_spans(simd, len, square) / count + self.epsilon).sqrt().recip())
    }

    #[inline(always)]
    fn rows<S: Simd>(self, simd: S, out: &mut [f32], x: &[f32], bias: Option<&[f32]>) {
        let (width, ahead) = (self.weight.len(), self.ahead());
        for (out, row) in out.chunks_mut(width).zip(x.chunks(width)) {
            let (mean, scale) = self.measure(simd, row);
            let write = inlined!(|at: Span<S>| {
                at.after(ahead).prefetch(row);
                let y = (at.load(row) - mean) * scale * at.load(self.weight);
                at.store(out, if let Some(bias) = bias { y + at.load(bias) } else { y });
            });
            for_spans(simd, width, write);
        }
    }

    #[inline(always)]
    fn rows_backward<S: Simd>(
        self,
        simd: S,
        [dx, dweight, dbias]: [&mut [f32]; 3],
        [x, dy]: [&[f32]; 2],
    ) {
        let (weight, width, ahead) = (self.weight, self.weight.len(), self.ahead());
        dweight.fill(0.0);
        dbias.fill(0.0);
        for (dx, (x, dy)) in dx.chunks_mut(width).zip(x.chunks(width).zip(dy.chunks(width))) {
            let (mean, scale) = self.measure(simd, x);
            let unit = inlined!(|at: Span<S>| (at.load(x) - mean) * scale);
            let pulled = inlined!(|at: Span<S>| at.load(dy) * at.load(weight));
            let along = sum_spans(simd, width, inlined!(|at| pulled(at) * unit(at))) / width as f32;
            let shift =
                if self.is_centred { sum_spans(simd, width, pulled) / width as f32 } else { 0.0 };
            let write = inlined!(|at: Span<S>| {
                at.after(ahead).prefetch(x);
                at.after(ahead).prefetch(dy);
                at.after(ahead).prefetch(dx);
                at.store(dx, (pulled(at) - shift - unit(at) * along) * scale);
                at.add_to(dweight, at.load(dy) * unit(at));
                at.add_to(dbias, at.load(dy));
            });
            for_spans(simd, width, write);
        }
    }
}
