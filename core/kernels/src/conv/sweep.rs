//! Which pixel of a source each tap of each result reads, and the matrix of those patches, which is
//! made a block at a time while a product needs it.

use std::ops::Range;

use super::Conv;
use crate::matmul::Left;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, Span, Vector, for_spans, inlined, with_simd};

/// Results `0..count` along one axis.
#[derive(Clone)]
struct Axis {
    count: usize,
    /// Result `i` reads `i · step + offset` for each tap, or zero outside `0..source`.
    step: usize,
    source: usize,
    /// Each tap's index in the window, and its offset. The offsets rise.
    taps: Vec<(usize, isize)>,
    /// Result `i` goes to `start + i · leap` of `0..target`.
    start: usize,
    leap: usize,
    target: usize,
}

pub(super) struct Sweep {
    batch: usize,
    axes: [Axis; 3],
    /// Each tap's index in the whole window, and its offsets.
    taps: Vec<(usize, [isize; 3])>,
    /// Of the source.
    pub channels: usize,
}

/// Results that are neighbours along the last axis.
pub(super) struct Line {
    image: usize,
    place: [usize; 2],
    along: Range<usize>,
}

impl Line {
    pub fn len(&self) -> usize {
        self.along.len()
    }
}

impl Sweep {
    fn new(conv: &Conv, axes: [Axis; 3], channels: usize) -> Self {
        let ([_, tall, wide], mut taps) = (conv.window, Vec::new());
        for &(i, deep) in &axes[0].taps {
            for &(j, down) in &axes[1].taps {
                let tap = |&(k, across)| ((i * tall + j) * wide + k, [deep, down, across]);
                taps.extend(axes[2].taps.iter().map(tap));
            }
        }
        Self { batch: conv.batch, axes, taps, channels }
    }

    /// From the input to the output.
    pub fn forward(conv: &Conv) -> Self {
        let axis = |at: usize| {
            let offset =
                |tap| (tap, (tap * conv.dilation[at]) as isize - conv.padding[at] as isize);
            let (count, taps) = (conv.output[at], (0..conv.window[at]).map(offset).collect());
            Axis {
                count,
                step: conv.stride[at],
                source: conv.input[at],
                taps,
                start: 0,
                leap: 1,
                target: count,
            }
        };
        Self::new(conv, [0, 1, 2].map(axis), conv.channels[0])
    }

    /// From the output to the input: a sweep for the pixels with each remainder by the stride.
    pub fn backward(conv: &Conv) -> impl Iterator<Item = Self> {
        let axis = |at: usize, start: usize| {
            let (leap, target) = (conv.stride[at], conv.input[at]);
            let offset = |tap| {
                let ahead =
                    (start + conv.padding[at]) as isize - (tap * conv.dilation[at]) as isize;
                (ahead % leap as isize == 0).then_some((tap, ahead / leap as isize))
            };
            let (count, taps) = (
                (target - start).div_ceil(leap),
                (0..conv.window[at]).rev().filter_map(offset).collect(),
            );
            Axis { count, step: 1, source: conv.output[at], taps, start, leap, target }
        };
        let [deep, tall, wide] = [0, 1, 2].map(|at| conv.stride[at].min(conv.input[at]));
        (0..deep * tall * wide).map(move |phase| {
            let axes =
                [axis(0, phase / wide / tall), axis(1, phase / wide % tall), axis(2, phase % wide)];
            Self::new(conv, axes, conv.channels[1])
        })
    }

    pub fn pixels(&self) -> usize {
        self.axes.iter().fold(self.batch, |count, axis| count * axis.count)
    }

    pub fn taps(&self) -> usize {
        self.taps.len()
    }

    /// A tap's index in the window.
    pub fn weights_of(&self, tap: usize) -> usize {
        self.taps[tap].0
    }

    /// From what a tap reads for one result to what it reads for the next, in floats.
    pub fn step(&self) -> usize {
        self.axes[2].step * self.channels
    }

    #[inline(always)]
    pub fn lines(&self, pixels: Range<usize>) -> impl Iterator<Item = Line> {
        let [deep, tall, wide] = [0, 1, 2].map(|at| self.axes[at].count);
        let (line, mut first, mut left) = (pixels.start / wide, pixels.start % wide, pixels.len());
        let (mut image, mut place) = (line / tall / deep, [line / tall % deep, line % tall]);
        std::iter::from_fn(move || {
            let line = Line { image, place, along: first..wide.min(first + left) };
            (first, left) = (0, left - line.len());
            (image, place) = match place {
                [plane, row] if row + 1 < tall => (image, [plane, row + 1]),
                [plane, _] if plane + 1 < deep => (image, [plane + 1, 0]),
                _ => (image + 1, [0, 0]),
            };
            (line.len() > 0).then_some(line)
        })
    }

    /// The results of a line for which a tap reads the source, and where it reads for the first.
    #[inline(always)]
    pub fn reads(&self, line: &Line, tap: usize) -> (Range<usize>, usize) {
        let (axis, offset) = (&self.axes[2], self.taps[tap].1[2]);
        let Some(row) = self.source_row(line, tap) else { return (0..0, 0) };
        // The first result that reads at `place` or later.
        let reaching = |place: usize| place.saturating_add_signed(-offset).div_ceil(axis.step);
        let [first, end] =
            [0, axis.source].map(|at| reaching(at).clamp(line.along.start, line.along.end));
        let col = if first < end { (first * axis.step).wrapping_add_signed(offset) } else { 0 };
        (first - line.along.start..end - line.along.start, row + col * self.channels)
    }

    /// Where the source's line starts that a tap reads for a line of results, if it is inside.
    #[inline(always)]
    fn source_row(&self, line: &Line, tap: usize) -> Option<usize> {
        let ([a, b, c], offsets) = (&self.axes, self.taps[tap].1);
        let at =
            |axis: &Axis, index: usize, offset| (index * axis.step).wrapping_add_signed(offset);
        let (plane, row) = (at(a, line.place[0], offsets[0]), at(b, line.place[1], offsets[1]));
        let is_inside = plane < a.source && row < b.source;
        is_inside
            .then(|| ((line.image * a.source + plane) * b.source + row) * c.source * self.channels)
    }

    /// The rows of `out` that a line's results go to.
    ///
    /// # Safety
    /// As for [`MatrixMut::share`].
    pub unsafe fn targets<'a>(
        &self,
        line: &Line,
        out: &'a MatrixMut,
        cols: Range<usize>,
    ) -> MatrixMut<'a> {
        let place = self.axes.iter().zip([line.place[0], line.place[1], line.along.start]);
        let first = place.fold(line.image, |outer, (axis, at)| {
            outer * axis.target + axis.start + at * axis.leap
        });
        // SAFETY: the caller's promise.
        unsafe { out.share_every([first, line.len(), self.axes[2].leap], cols) }
    }
}

/// A row for each result, with the channels of one group for each tap.
#[derive(Clone)]
pub(super) struct Patches<'a> {
    sweep: &'a Sweep,
    source: &'a [f32],
    /// Of the group, and its first.
    channels: usize,
    first: usize,
    pixels: Range<usize>,
    is_transposed: bool,
}

impl<'a> Patches<'a> {
    pub fn new(sweep: &'a Sweep, source: &'a [f32], channels: usize, group: usize) -> Self {
        Self {
            sweep,
            source,
            channels,
            first: group * channels,
            pixels: 0..sweep.pixels(),
            is_transposed: false,
        }
    }

    /// Only those of some results.
    pub fn of(&self, pixels: Range<usize>) -> Self {
        Self { pixels, ..*self }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Whether the source is this matrix already, as it is for a window of one pixel.
    fn is_source(&self) -> bool {
        let is_plain = |axis: &Axis| axis.step == 1 && axis.count == axis.source;
        matches!(self.sweep.taps[..], [(_, [0, 0, 0])]) && self.sweep.axes.iter().all(is_plain)
    }

    #[inline(always)]
    fn gather<S: Simd>(
        &self,
        simd: S,
        mut room: &mut [f32],
        pixels: Range<usize>,
        cols: Range<usize>,
    ) {
        let (Sweep { axes: [.., axis], channels: all, .. }, width) = (self.sweep, cols.len());
        // Taps that are neighbours in memory are copied as one run.
        let are_joined =
            self.channels == *all && axis.taps.windows(2).all(|pair| pair[1].1 == pair[0].1 + 1);
        let taps = if are_joined { axis.taps.len() } else { 1 };
        let (run, step) = (taps * self.channels, self.sweep.step());
        let (first_tap, first_skipped) = (cols.start / run * taps, cols.start % run);
        for line in self.sweep.lines(pixels) {
            let rows = room.split_off_mut(..line.len() * width).expect("there is room");
            let (mut tap, mut skipped, mut col) = (first_tap, first_skipped, 0);
            while col < width {
                let len = (run - skipped).min(width - col);
                let source = self
                    .sweep
                    .source_row(&line, tap)
                    .map_or(&[][..], |start| &self.source[start..][..axis.source * all]);
                let mut start = (line.along.start * step + self.first + skipped)
                    .wrapping_add_signed(self.sweep.taps[tap].1[2] * *all as isize);
                for row in 0..line.len() {
                    copy_or_zero(simd, &mut rows[row * width + col..][..len], source, start);
                    start = start.wrapping_add(step);
                }
                (tap, skipped, col) = (tap + taps, 0, col + len);
            }
        }
    }
}

/// Copies from `start` on, which may have wrapped below zero. Outside the source there are zeros.
#[inline(always)]
fn copy_or_zero<S: Simd>(simd: S, out: &mut [f32], source: &[f32], start: usize) {
    let (len, zero) = (out.len(), Vector::splat(simd, 0.0));
    if let Some(values) = source.get(start..).and_then(|rest| rest.get(..len)) {
        return for_spans(simd, len, inlined!(|at: Span<S>| at.store(out, at.load(values))));
    }
    for_spans(simd, len, inlined!(|at: Span<S>| at.store(out, zero)));
    let before = if (start as isize) < 0 { start.wrapping_neg().min(len) } else { 0 };
    let values = source.get(start.wrapping_add(before)..).unwrap_or_default();
    let inside = values.len().min(len - before);
    for_spans(simd, inside, inlined!(|at: Span<S>| at.after(before).store(out, at.load(values))));
}

impl Left for Patches<'_> {
    fn size(&self) -> [usize; 2] {
        let (rows, cols) = (self.pixels.len(), self.sweep.taps() * self.channels);
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    fn is_by_rows(&self) -> bool {
        !self.is_transposed
    }

    fn block<'a>(
        &'a self,
        rows: Range<usize>,
        cols: Range<usize>,
        room: &'a mut [f32],
    ) -> Matrix<'a> {
        let (rows, cols) = if self.is_transposed { (cols, rows) } else { (rows, cols) };
        let pixels = self.pixels.start + rows.start..self.pixels.start + rows.end;
        let block = if self.is_source() {
            Matrix::strided(
                &self.source[self.first..],
                pixels.end,
                self.channels,
                self.sweep.channels,
            )
            .part(pixels, cols)
        } else {
            with_simd!(simd => self.gather(simd, room, pixels, cols.clone()));
            Matrix::strided(room, rows.len(), cols.len(), cols.len())
        };
        if self.is_transposed { block.transposed() } else { block }
    }
}
