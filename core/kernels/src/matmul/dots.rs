//! Products with a vector or a few of them. Memory is the limit, so the matrix is read in order and
//! nothing is packed.

use std::array::from_fn;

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
        let rows = from_fn(|at| many.row((group.start + at).min(group.end - 1)));
        let mut write = inlined!(|index: usize, totals: [f32; TOGETHER]| {
            for (other, total) in group.clone().zip(totals) {
                let (row, col) = if is_swapped { (other, index) } else { (index, other) };
                out.row(row)[col] = total;
            }
        });
        for pair in pieces(0..few.size()[0], 2) {
            let (first, last) = (pair.start, pair.end - 1);
            if first == last {
                write(first, each_with_each(simd, [few.row(first)], rows, ahead)[0]);
            } else {
                let totals = each_with_each(simd, [few.row(first), few.row(last)], rows, ahead);
                write(first, totals[0]);
                write(last, totals[1]);
            }
        }
    }
}

#[inline(always)]
fn each_with_each<S: Simd, const M: usize>(
    simd: S,
    few: [&[f32]; M],
    many: [&[f32]; TOGETHER],
    ahead: usize,
) -> [[f32; TOGETHER]; M] {
    let mut totals = [[0.0; TOGETHER]; M];
    for stretch in pieces(0..few[0].len(), STRETCH) {
        let (few, many) =
            (few.map(|row| &row[stretch.clone()]), many.map(|row| &row[stretch.clone()]));
        let mut sums = [[Vector::splat(simd, 0.0); TOGETHER]; M];
        let add = inlined!(|at: Span<S>| {
            for other in 0..TOGETHER {
                at.after(ahead).prefetch(many[other]);
                let x = at.load(many[other]);
                for own in 0..M {
                    sums[own][other] = at.load(few[own]).mul_add(x, sums[own][other]);
                }
            }
        });
        for_spans(simd, stretch.len(), add);
        for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *total += sum.sum();
        }
    }
    totals
}

/// `a · b` of a few rows, and a matrix that is stored by rows.
pub(super) fn rows_times_rows(out: &mut MatrixMut, a: Matrix, b: Matrix) {
    out.fill(0.0);
    for steps in pieces(0..b.size()[0], TOGETHER) {
        for pair in pieces(0..a.size()[0], 2) {
            let at = [pair.start, steps.start];
            with_simd!(simd => match (pair.len(), steps.len()) {
                (1, TOGETHER) => add::<_, 1, TOGETHER>(simd, out, [a, b], at),
                (_, TOGETHER) => add::<_, 2, TOGETHER>(simd, out, [a, b], at),
                _ => for row in pair {
                    for step in steps.clone() {
                        add::<_, 1, 1>(simd, out, [a, b], [row, step]);
                    }
                },
            });
        }
    }
}

/// Adds `N` terms to each of `M` rows, from that row and step on.
#[inline(always)]
fn add<S: Simd, const M: usize, const N: usize>(
    simd: S,
    out: &mut MatrixMut,
    [a, b]: [Matrix; 2],
    [row, step]: [usize; 2],
) {
    let (len, ahead, [down, across]) = (out.size()[1], N * b.strides()[0], a.strides());
    let factors: [[_; N]; M] =
        from_fn(|own| from_fn(|at| a.data()[(row + own) * down + (step + at) * across]));
    let terms: [_; N] = from_fn(|at| &b.row(step + at)[..len]);
    let outs: [_; M] = from_fn(|own| out.row(row + own).as_mut_ptr());
    let add = inlined!(|at: Span<S>| {
        let mut sums = [Vector::splat(simd, 0.0); M];
        for own in 0..M {
            // SAFETY: each row has `len` values.
            sums[own] = unsafe { at.read(outs[own]) };
        }
        for term in 0..N {
            at.after(ahead).prefetch(terms[term]);
            let x = at.load(terms[term]);
            for own in 0..M {
                sums[own] = x.mul_add(factors[own][term], sums[own]);
            }
        }
        for own in 0..M {
            // SAFETY: as above, and `out` is borrowed for this alone.
            unsafe { at.write(outs[own], sums[own]) };
        }
    });
    for_spans(simd, len, add);
}
