//! Softmax of rows, its logarithm and cross-entropy, with their gradients.

use crate::Threads;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, sum_spans, with_simd};

/// A NaN may be passed over. The sums that follow then hold it.
#[inline(always)]
fn largest<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut most = Vector::splat(simd, f32::NEG_INFINITY);
    let compare = inlined!(|at: Span<S>| most = most.max(at.or(at.load(row), f32::NEG_INFINITY)));
    for_spans(simd, row.len(), compare);
    most.largest()
}

/// The largest value, and the logarithm of the sum of the exponentials of the values less that.
#[inline(always)]
fn log_total<S: Simd>(simd: S, row: &[f32]) -> (f32, f32) {
    let most = largest(simd, row);
    let exponential = inlined!(|at: Span<S>| {
        at.after(row.len()).prefetch(row);
        (at.load(row) - most).exp()
    });
    (most, sum_spans(simd, row.len(), exponential).ln())
}

/// Writes the softmax times `factor`.
#[inline(always)]
fn scaled_softmax<S: Simd>(simd: S, out: &mut [f32], row: &[f32], factor: f32) {
    let most = largest(simd, row);
    let exponential = inlined!(|at: Span<S>| {
        at.after(row.len()).prefetch(row);
        let power = (at.load(row) - most).exp();
        at.store(out, power);
        power
    });
    let scale = factor / sum_spans(simd, row.len(), exponential);
    for_spans(simd, row.len(), inlined!(|at: Span<S>| at.store(out, at.load(out) * scale)));
}

/// The softmax of each row, or its logarithm.
#[derive(Clone, Copy, Hash)]
pub struct Softmax {
    /// Which of the two.
    pub is_log: bool,
}

impl Softmax {
    /// Of rows that are `width` long.
    pub fn forward(self, out: &mut [f32], x: &[f32], width: usize, threads: Threads) {
        threads.for_rows(out, width, 2 * width, &|first, out| {
            for (out, row) in out.chunks_mut(width).zip(x[first * width..].chunks(width)) {
                with_simd!(simd => self.row(simd, out, row));
            }
        });
    }

    #[inline(always)]
    fn row<S: Simd>(self, simd: S, out: &mut [f32], row: &[f32]) {
        if !self.is_log {
            return scaled_softmax(simd, out, row, 1.0);
        }
        let (most, total) = log_total(simd, row);
        for_spans(
            simd,
            row.len(),
            inlined!(|at: Span<S>| at.store(out, at.load(row) - most - total)),
        );
    }

    /// From the result and its cotangent.
    pub fn pull(self, out: &mut [f32], [y, dy]: [&[f32]; 2], width: usize, threads: Threads) {
        threads.for_rows(out, width, 2 * width, &|first, out| {
            for (index, out) in out.chunks_mut(width).enumerate() {
                let [y, dy] = [y, dy].map(|all| &all[(first + index) * width..][..width]);
                with_simd!(simd => self.row_backward(simd, out, y, dy));
            }
        });
    }

    #[inline(always)]
    fn row_backward<S: Simd>(self, simd: S, out: &mut [f32], y: &[f32], dy: &[f32]) {
        if self.is_log {
            let total = sum_spans(simd, y.len(), inlined!(|at: Span<S>| at.load(dy)));
            let write =
                inlined!(|at: Span<S>| at.store(out, at.load(dy) - at.load(y).exp() * total));
            for_spans(simd, y.len(), write);
        } else {
            let mean = sum_spans(simd, y.len(), inlined!(|at: Span<S>| at.load(y) * at.load(dy)));
            let write = inlined!(|at: Span<S>| at.store(out, at.load(y) * (at.load(dy) - mean)));
            for_spans(simd, y.len(), write);
        }
    }
}

/// Writes `-log softmax(row)[label]` of each row, or NaN where the label is out of range.
pub fn cross_entropy(out: &mut [f32], logits: &[f32], labels: &[i64], threads: Threads) {
    let classes = logits.len() / labels.len().max(1);
    threads.for_rows(out, 1, 2 * classes.max(64), &|first, out| {
        let rows = logits[first * classes..].chunks(classes).zip(&labels[first..]);
        for (loss, (row, &label)) in out.iter_mut().zip(rows) {
            let (most, total) = with_simd!(simd => log_total(simd, row));
            *loss = row.get(label as usize).map_or(f32::NAN, |logit| total - (logit - most));
        }
    });
}

/// Writes the cotangent of the logits. That of a row with a label out of range is NaN, unless its
/// loss has a cotangent of zero.
pub fn cross_entropy_gradient(
    out: &mut [f32],
    logits: &[f32],
    labels: &[i64],
    cotangents: &[f32],
    threads: Threads,
) {
    let classes = logits.len() / labels.len().max(1);
    threads.for_rows(out, classes, 2 * classes.max(64), &|first, out| {
        for (index, out) in (first..).zip(out.chunks_mut(classes)) {
            let (row, label) = (&logits[index * classes..][..classes], labels[index] as usize);
            let is_valid = label < classes || cotangents[index] == 0.0;
            let scale = if is_valid { cotangents[index] } else { f32::NAN };
            with_simd!(simd => scaled_softmax(simd, out, row, scale));
            out.get_mut(label).into_iter().for_each(|own| *own -= scale);
        }
    });
}
