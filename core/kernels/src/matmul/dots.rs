//! `a · bᵀ` where one operand has only a few rows, so that each element is a dot product of two
//! rows and nothing is worth packing.

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Threads, piece, pieces};

/// The rows of the larger operand that are read side by side.
const TOGETHER: usize = 4;
/// A longer sum is taken in stretches, so that rounding errors grow slowly.
const STRETCH: usize = 1 << 12;

pub(super) fn product(out: MatrixMut, a: Matrix, b: Matrix, epilogue: Epilogue, threads: Threads) {
    let ([m, k], [n, inner]) = (a.size(), b.size());
    assert_eq!(k, inner, "the inner sizes differ");
    let (many, each) = (m.max(n), (2 * VALUES_PER_TASK).div_ceil(k).next_multiple_of(16));
    threads.for_each(many.div_ceil(each), &|task| {
        let own = piece(task, each, many);
        let (rows, cols) = if m > n { (own, 0..n) } else { (0..m, own) };
        let (a, b) = (a.part(rows.clone(), 0..k), b.part(cols.clone(), 0..k));
        // SAFETY: each task has rows or columns of its own.
        let mut out = unsafe { out.share(rows, cols) };
        with_simd!(simd => dots(simd, &mut out, if m > n { [b, a] } else { [a, b] }, m > n));
        epilogue.apply(out);
    });
}

#[inline(always)]
fn dots<S: Simd>(simd: S, out: &mut MatrixMut, [few, many]: [Matrix; 2], is_swapped: bool) {
    for group in pieces(0..many.size()[0], TOGETHER) {
        let rows: [_; TOGETHER] =
            std::array::from_fn(|at| many.row((group.start + at).min(group.end - 1)));
        for index in 0..few.size()[0] {
            let (own, mut totals) = (few.row(index), [0.0; TOGETHER]);
            for stretch in pieces(0..own.len(), STRETCH) {
                let mut sums = [Vector::splat(simd, 0.0); TOGETHER];
                let add = inlined!(|at: Span<S>| {
                    let at = at.after(stretch.start);
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        *sum = at.load(own).mul_add(at.load(row), *sum);
                    }
                });
                for_spans(simd, stretch.len(), add);
                for (total, sum) in totals.iter_mut().zip(sums) {
                    *total += sum.sum();
                }
            }
            for (other, total) in group.clone().zip(totals) {
                let (row, col) = if is_swapped { (other, index) } else { (index, other) };
                out.row(row)[col] = total;
            }
        }
    }
}
