//! The place of each row's largest or smallest value.

use crate::Threads;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;

/// Values that are looked at together, to pass over those without the extreme.
const BLOCK: usize = 32;

/// For each row of `x`, writes the index of its first NaN, or else of the first of its largest or
/// smallest values.
pub fn first_extreme(out: &mut [i32], x: &[f32], is_largest: bool, threads: Threads) {
    let width = x.len() / out.len();
    assert!(width > 0 && x.len() == out.len() * width, "the rows are not whole");
    let (rows, sign) = (VALUES_PER_TASK.div_ceil(width), if is_largest { 1.0 } else { -1.0 });
    threads.for_each_of(out.chunks_mut(rows), &|task, out| {
        let rows = x[task * rows * width..].chunks(width);
        with_simd!(simd => for (out, row) in out.iter_mut().zip(rows) {
            *out = find(row, sign * largest(simd, row, sign)) as i32;
        });
    });
}

/// The largest of the values times `sign`, or NaN if there is one.
#[inline(always)]
fn largest<S: Simd>(simd: S, row: &[f32], sign: f32) -> f32 {
    let (mut best, mut nans) = (Vector::splat(simd, f32::NEG_INFINITY), Vector::splat(simd, 0.0));
    let look = inlined!(|at: Span<S>| {
        let x = at.or(at.load(row) * sign, f32::NEG_INFINITY);
        (best, nans) = (best.max(x), x.equal(x).select(nans, 1.0));
    });
    for_spans(simd, row.len(), look);
    if nans.sum() > 0.0 { f32::NAN } else { best.largest() }
}

#[inline(always)]
fn find(row: &[f32], value: f32) -> usize {
    let is_it = inlined!(|x: f32| (x == value) | x.is_nan());
    let (mut start, blocks) = (0, row.as_chunks::<BLOCK>().0);
    for block in blocks {
        let mut found = 0;
        for &x in block {
            found += u32::from(is_it(x));
        }
        if found > 0 {
            break;
        }
        start += BLOCK;
    }
    start + row[start..].iter().position(|&x| is_it(x)).expect("the row has its extreme")
}
