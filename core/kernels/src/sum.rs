//! Sums of rows: statistics, and the gradients of biases and of embeddings.

use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, sum_spans, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Threads, piece, pieces};

/// What is summed. A centre has the shape of the result.
#[derive(Clone, Copy)]
pub enum Terms<'a> {
    /// The values.
    Plain(&'a [f32]),
    /// `(x − centre)²`, from `x` and the centre.
    Squares(&'a [f32], &'a [f32]),
    /// `(x − centre) · factor`, from `x`, the centre and the factor.
    Products(&'a [f32], &'a [f32], &'a [f32]),
}

/// Rows that are added in a register before their sum is stored.
const RUN: usize = 16;

/// Writes the sums along the middle axis of `[outer, len, inner]`. A long one is taken in parts,
/// whose sums are then summed, so that rounding errors grow slowly.
pub fn sum(out: &mut [f32], terms: Terms, [outer, len, inner]: [usize; 3], threads: Threads) {
    assert_eq!(out.len(), outer * inner, "the output has the wrong size");
    if out.is_empty() || len == 0 {
        return out.fill(0.0);
    }
    let part = (VALUES_PER_TASK / inner).max(16 * RUN);
    let (parts, each) = (len.div_ceil(part), VALUES_PER_TASK.div_ceil(part.min(len)));
    let each = if inner == 1 { each } else { each.next_multiple_of(inner.min(1024)) };
    let sum_parts = |sums: &mut [f32]| {
        threads.for_each_of(sums.chunks_mut(each), &|task, sums| {
            let parts = Parts { terms, len, inner, part };
            with_simd!(simd => parts.write(simd, sums, task * each));
        });
    };
    if parts == 1 {
        return sum_parts(out);
    }
    let mut sums = Scratch::new(outer * parts * inner);
    sum_parts(&mut sums);
    sum(out, Terms::Plain(&sums), [outer, parts, inner], threads);
}

/// Adds each of `rows` to the row of `out` at its position, in their order. One whose
/// position is out of range is dropped.
pub fn add_rows(out: &mut [f32], positions: &[i64], rows: &[f32], threads: Threads) {
    let width = rows.len() / positions.len();
    let threads = threads.at_most(rows.len() / VALUES_PER_TASK);
    // Each task looks at all positions, so there are few.
    let each = (out.len() / width).div_ceil(threads.limit());
    threads.for_each_of(out.chunks_mut(each * width), &|task, out| {
        for (&position, row) in positions.iter().zip(rows.chunks(width)) {
            let own = (position as usize).wrapping_sub(task * each);
            if let Some(sum) = out.chunks_mut(width).nth(own) {
                with_simd!(simd => for_spans(simd, width, inlined!(|at: Span<_>| at.add_to(sum, at.load(row)))));
            }
        }
    });
}

struct Parts<'a> {
    terms: Terms<'a>,
    len: usize,
    inner: usize,
    /// The rows of each.
    part: usize,
}

impl Parts<'_> {
    /// `out` is a stretch of `[outer, parts, inner]` from `start` on.
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, out: &mut [f32], start: usize) {
        // A run is read across its rows, which the processor does not foresee.
        let ahead = (RUN * self.inner).max(1024);
        let load = inlined!(|at: Span<S>, all: &[f32]| {
            at.after(ahead).prefetch(all);
            at.load(all)
        });
        match self.terms {
            Terms::Plain(x) => {
                self.add(simd, out, start, None, inlined!(|at: Span<S>, _| load(at, x)));
            }
            Terms::Squares(x, centres) => {
                let term = inlined!(|at: Span<S>, centre: Vector<S>| {
                    let distance = load(at, x) - centre;
                    distance * distance
                });
                self.add(simd, out, start, Some(centres), term);
            }
            Terms::Products(x, centres, factor) => {
                let term = inlined!(
                    |at: Span<S>, centre: Vector<S>| (load(at, x) - centre) * load(at, factor)
                );
                self.add(simd, out, start, Some(centres), term);
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd>(
        &self,
        simd: S,
        mut out: &mut [f32],
        start: usize,
        centres: Option<&[f32]>,
        term: impl Fn(Span<S>, Vector<S>) -> Vector<S>,
    ) {
        let (&Self { len, inner, part, .. }, zero) = (self, Vector::splat(simd, 0.0));
        let (parts, mut col) = (len.div_ceil(part), start % inner);
        let (mut outer, mut index) = (start / inner / parts, start / inner % parts);
        while let Some(sums @ [_, ..]) = out.split_off_mut(..out.len().min(inner - col)) {
            let (rows, first) = (piece(index, part, len), outer * len * inner + col);
            let centres = centres.map(|centres| &centres[outer * inner + col..]);
            if inner == 1 {
                let centre = Vector::splat(simd, centres.map_or(0.0, |centres| centres[0]));
                let term = inlined!(|at: Span<S>| term(at.after(first + rows.start), centre));
                sums[0] = sum_spans(simd, rows.len(), term);
            } else {
                sums.fill(0.0);
                for run in pieces(rows, RUN) {
                    let cols = sums.len();
                    let add = inlined!(|at: Span<S>| {
                        let (mut sum, centre) = match centres {
                            Some(centres) => (zero, at.load(centres)),
                            None => (zero, zero),
                        };
                        for row in run.clone() {
                            sum = sum + term(at.after(first + row * inner), centre);
                        }
                        at.add_to(sums, sum);
                    });
                    for_spans(simd, cols, add);
                }
            }
            (outer, index) = if index + 1 == parts { (outer + 1, 0) } else { (outer, index + 1) };
            col = 0;
        }
    }
}
