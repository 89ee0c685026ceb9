//! Convolution in which each channel stays apart, so that there is no matrix to multiply.

use super::sweep::{Line, Sweep};
use crate::matrix::MatrixMut;
use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Terms, Threads, piece};

pub(super) fn forward(
    sweep: &Sweep,
    out: &MatrixMut,
    operands: [&[f32]; 2],
    epilogue: Epilogue,
    threads: Threads,
) {
    let (pixels, each) = (sweep.pixels(), (VALUES_PER_TASK / 2).div_ceil(sweep.channels));
    threads.for_each(pixels.div_ceil(each), &|task| {
        for line in sweep.lines(piece(task, each, pixels)) {
            // SAFETY: each pixel is in one line of one task.
            let mut own = unsafe { sweep.targets(&line, out, 0..sweep.channels) };
            own.fill(0.0);
            with_simd!(simd => add_taps(simd, sweep, &line, &mut own, operands));
            epilogue.apply(own);
        }
    });
}

#[inline(always)]
fn add_taps<S: Simd>(
    simd: S,
    sweep: &Sweep,
    line: &Line,
    out: &mut MatrixMut,
    [x, weights]: [&[f32]; 2],
) {
    let (channels, step) = (sweep.channels, sweep.step());
    for tap in 0..sweep.taps() {
        let (inside, start) = sweep.reads(line, tap);
        let weights = &weights[sweep.weights_of(tap) * channels..][..channels];
        for (index, row) in inside.enumerate() {
            let (row, x) = (out.row(row), &x[start + index * step..][..channels]);
            let add = inlined!(
                |at: Span<S>| at.store(row, at.load(x).mul_add(at.load(weights), at.load(row)))
            );
            for_spans(simd, channels, add);
        }
    }
}

pub(super) fn toward_weights(
    sweep: &Sweep,
    out: &mut [f32],
    [x, dy]: [&[f32]; 2],
    threads: Threads,
) {
    let (pixels, each) = (sweep.pixels(), VALUES_PER_TASK.div_ceil(sweep.channels).max(256));
    let mut sums = Scratch::new(pixels.div_ceil(each) * out.len());
    threads.for_each_of(sums.chunks_mut(out.len()), &|task, sums| {
        sums.fill(0.0);
        let mut first = task * each;
        for line in sweep.lines(piece(task, each, pixels)) {
            with_simd!(simd => add_line(simd, sweep, &line, sums, [x, &dy[first * sweep.channels..]]));
            first += line.len();
        }
    });
    crate::sum(out, Terms::Plain(&sums), [1, pixels.div_ceil(each), out.len()], threads);
}

#[inline(always)]
fn add_line<S: Simd>(simd: S, sweep: &Sweep, line: &Line, sums: &mut [f32], [x, dy]: [&[f32]; 2]) {
    let (channels, step) = (sweep.channels, sweep.step());
    for (tap, sums) in sums.chunks_mut(channels).enumerate() {
        let (inside, start) = sweep.reads(line, tap);
        let add = inlined!(|at: Span<S>| {
            let mut sum = Vector::splat(simd, 0.0);
            for (index, row) in inside.clone().enumerate() {
                sum = at
                    .after(start + index * step)
                    .load(x)
                    .mul_add(at.after(row * channels).load(dy), sum);
            }
            at.add_to(sums, sum);
        });
        for_spans(simd, channels, add);
    }
}
