//! Products with a vector or a few of them. Memory is the limit, so the matrix is read in order and
//! nothing is packed.

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Threads, piece, pieces};

/// The rows of the larger operand that are read side by side.
const TOGETHER: usize = 4;
/// A longer sum is taken in stretches, so that rounding errors grow slowly.
const STRETCH: usize = 1 << 12;

/// `a · bᵀ`, where one of the two has only a few rows.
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
    let ahead = TOGETHER * many.strides()[0];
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
                        at.after(ahead).prefetch(row);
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

/// `a · b` of one row, and a matrix that is stored by rows.
pub(super) fn row_times_rows(out: &mut [f32], a: Matrix, b: Matrix) {
    #[inline(always)]
    fn add<S: Simd, const N: usize>(simd: S, out: &mut [f32], [a, b]: [Matrix; 2], first: usize) {
        let terms: [_; N] =
            std::array::from_fn(|at| (a.data()[(first + at) * a.strides()[1]], b.row(first + at)));
        let (len, ahead) = (out.len(), N * b.strides()[0]);
        let add = inlined!(|at: Span<S>| {
            let mut sum = at.load(out);
            for (factor, row) in terms {
                at.after(ahead).prefetch(row);
                sum = at.load(row).mul_add(factor, sum);
            }
            at.store(out, sum);
        });
        for_spans(simd, len, add);
    }
    out.fill(0.0);
    let (depth, rest) = (b.size()[0], b.size()[0] % TOGETHER);
    for first in (0..depth - rest).step_by(TOGETHER) {
        with_simd!(simd => add::<_, TOGETHER>(simd, out, [a, b], first));
    }
    for first in depth - rest..depth {
        with_simd!(simd => add::<_, 1>(simd, out, [a, b], first));
    }
}
