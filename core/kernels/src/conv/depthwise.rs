//! Convolution in which each channel stays apart, so that there is no matrix to multiply.

use std::ops::Range;

use super::sweep::{Line, Sweep};
use crate::matrix::MatrixMut;
use crate::scratch::Scratch;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, prefetch, with_simd};
use crate::threads::VALUES_PER_TASK;
use crate::{Epilogue, Terms, Threads, piece};

/// The pixels whose sums run side by side, so that none waits for its last term.
const TOGETHER: usize = 4;
/// How many floats ahead the operands are fetched.
const AHEAD: usize = 1 << 11;

/// A tap that reads the source for some results of a line.
struct Tap<'a> {
    inside: Range<usize>,
    /// From what it reads for the first of those.
    x: &'a [f32],
    weights: &'a [f32],
}

pub(super) fn forward(
    sweep: &Sweep,
    out: &MatrixMut,
    [x, weights]: [&[f32]; 2],
    epilogue: Epilogue,
    threads: Threads,
) {
    let (pixels, each) = (sweep.pixels(), (VALUES_PER_TASK / 2).div_ceil(sweep.channels));
    threads.for_each(pixels.div_ceil(each), &|task| {
        let (channels, mut taps) = (sweep.channels, Vec::new());
        for line in sweep.lines(piece(task, each, pixels)) {
            taps.clear();
            taps.extend((0..sweep.taps()).filter_map(|tap| {
                let (inside, start) = sweep.reads(&line, tap);
                let weights = &weights[sweep.weights_of(tap) * channels..][..channels];
                (!inside.is_empty()).then(|| Tap { inside, x: &x[start..], weights })
            }));
            // SAFETY: each pixel is in one line of one task.
            let mut own = unsafe { sweep.targets(&line, out, 0..channels) };
            with_simd!(simd => write_line(simd, &mut own, &taps, sweep.step()));
            epilogue.apply(own);
        }
    });
}

#[inline(always)]
fn write_line<S: Simd>(simd: S, out: &mut MatrixMut, taps: &[Tap], step: usize) {
    let (len, mut row) = (out.size()[0], 0);
    let inner = taps.iter().fold(0..len, |all, Tap { inside, .. }| {
        all.start.max(inside.start)..all.end.min(inside.end)
    });
    while row < len {
        row += match inner.start <= row && row + TOGETHER <= inner.end {
            true => write_pixels::<S, TOGETHER>(simd, out, row, taps, step),
            false => write_pixels::<S, 1>(simd, out, row, taps, step),
        };
    }
}

/// Writes `N` results, for which the same taps read the source, and returns `N`.
#[inline(always)]
fn write_pixels<S: Simd, const N: usize>(
    simd: S,
    out: &mut MatrixMut,
    first: usize,
    taps: &[Tap],
    step: usize,
) -> usize {
    let channels = out.size()[1];
    let write = inlined!(|at: Span<S>| {
        let mut sums = [Vector::splat(simd, 0.0); N];
        for tap in taps {
            if N > 1 || tap.inside.contains(&first) {
                let x = at.after((first - tap.inside.start) * step).load_every::<N>(tap.x, step);
                let weight = at.load(tap.weights);
                for index in 0..N {
                    sums[index] = x[index].mul_add(weight, sums[index]);
                }
            }
        }
        for (row, sum) in (first..).zip(sums) {
            // The last tap is the first to read each part of the source.
            taps.last().inspect(|tap| at.after(row * step + AHEAD).prefetch(tap.x));
            at.store(out.row(row), sum);
        }
    });
    for_spans(simd, channels, write);
    N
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
    let newest = sweep.reads(line, sweep.taps() - 1).1;
    let share = (line.len() * channels).div_ceil(sweep.taps());
    for (tap, sums) in sums.chunks_mut(channels).enumerate() {
        let (inside, start) = sweep.reads(line, tap);
        // Each tap fetches its share of a later line.
        for at in (tap * share..(tap + 1) * share).step_by(16) {
            prefetch(x.as_ptr().wrapping_add(newest + at + AHEAD));
            prefetch(dy.as_ptr().wrapping_add(at + AHEAD));
        }
        let whole = inside.len() - inside.len() % TOGETHER;
        let add = inlined!(|at: Span<S>| {
            let mut parts = [Vector::splat(simd, 0.0); TOGETHER];
            let of_x = inlined!(|index: usize| at.after(start + index * step));
            let of_dy = inlined!(|index: usize| at.after((inside.start + index) * channels));
            for index in (0..whole).step_by(TOGETHER) {
                let x = of_x(index).load_every::<TOGETHER>(x, step);
                let dy = of_dy(index).load_every::<TOGETHER>(dy, channels);
                for part in 0..TOGETHER {
                    parts[part] = x[part].mul_add(dy[part], parts[part]);
                }
            }
            let mut sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
            for index in whole..inside.len() {
                sum = of_x(index).load(x).mul_add(of_dy(index).load(dy), sum);
            }
            at.add_to(sums, sum);
        });
        for_spans(simd, channels, add);
    }
}
