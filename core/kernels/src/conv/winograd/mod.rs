//! 3×3 convolution by Winograd's method F(4×4, 3×3), after Lavin and Gray, "Fast algorithms for
//! convolutional neural networks" (2016). A tile of 4×4 results takes 36 multiplications for each
//! pair of channels, where the definition takes 144.
//!
//! Each task transforms the blocks that it multiplies, so they never leave its cache. A value that
//! is not finite would spread over its tile, so each function then reports a failure, and the
//! direct method takes over.

// A function that is passed by its name is called through a shim, which may not be inlined.
#![allow(clippy::redundant_closure)]

mod transforms;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use transforms::{Stack, evaluate, spread};

use super::Conv;
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, Span, Vector, inlined, prefetch, with_simd};
use crate::{Epilogue, Terms, Threads, even_piece, piece, pieces};

/// The most tiles and channels of a block.
const TILES: usize = 48;
const CHANNELS: usize = 64;

/// Whether the method applies, and saves more than its transforms cost.
pub(super) fn pays(conv: &Conv) -> bool {
    let is_plain = conv.stride == [1; 3] && conv.dilation == [1; 3] && conv.groups == 1;
    let is_flat = conv.window == [1, 3, 3] && conv.input[0] == 1 && conv.output[0] == 1;
    let ([_, tall, wide], [inputs, outputs]) = (conv.output, conv.channels);
    let (tiles, pairs) = (conv.batch * tall.div_ceil(4) * wide.div_ceil(4), inputs * outputs);
    let padded = conv.channels.map(|channels| channels.next_multiple_of(MAX_LANES));
    // In multiply-adds: the products, and the transforms of the weights and of the images.
    let cost =
        pairs * (40 * tiles + 200 * tiles.div_ceil(TILES)) + 250 * tiles * (padded[0] + padded[1]);
    is_plain && is_flat && inputs.min(outputs) >= 8 && cost < 9 * pairs * conv.batch * tall * wide
}

/// The tiles of a batch of results.
#[derive(Clone, Copy)]
struct Grid {
    count: usize,
    /// Down and across one image.
    each: [usize; 2],
}

impl Grid {
    fn new(batch: usize, [_, tall, wide]: [usize; 3]) -> Self {
        let each = [tall.div_ceil(4), wide.div_ceil(4)];
        Self { count: batch * each[0] * each[1], each }
    }

    /// A tile's image, and its first row and column.
    #[inline(always)]
    fn corner(self, tile: usize) -> [usize; 3] {
        let [tall, wide] = self.each;
        [tile / wide / tall, tile / wide % tall * 4, tile % wide * 4]
    }
}

/// Images that are zero beyond their edges.
#[derive(Clone, Copy)]
struct Images<'a> {
    values: &'a [f32],
    size: [usize; 3],
    channels: usize,
    /// From a tile's corner to the first pixel that it reads.
    shift: [isize; 2],
}

impl Images<'_> {
    /// Transforms the `N` by `N` pixels of each tile.
    #[inline(always)]
    fn transform<S: Simd, const N: usize>(
        self,
        simd: S,
        stack: &mut Stack,
        (grid, tiles, channels): (Grid, Range<usize>, Range<usize>),
        transform: impl Fn([Vector<S>; N]) -> [Vector<S>; 6] + Copy,
    ) {
        let [_, tall, wide] = self.size;
        for (row, tile) in tiles.enumerate() {
            let [image, top, left] = grid.corner(tile);
            let pixel = inlined!(|down: usize, across: usize| {
                let y = (top + down).wrapping_add_signed(self.shift[0]);
                let x = (left + across).wrapping_add_signed(self.shift[1]);
                match y < tall && x < wide {
                    true => {
                        &self.values
                            [((image * tall + y) * wide + x) * self.channels + channels.start..]
                    }
                    false => &[0.0; CHANNELS][..],
                }
            });
            stack.put(simd, (row, channels.len()), pixel, transform);
        }
    }

    /// Asks for the 4 by 4 pixels at the end of some tiles, which is what their neighbours leave.
    fn fetch<const N: usize>(
        self,
        grid: Grid,
        (tiles, point): (Range<usize>, usize),
        channels: Range<usize>,
    ) {
        let [_, tall, wide] = self.size;
        for tile in share(tiles, point) {
            let [image, top, left] = grid.corner(tile);
            let [top, left] = [(top, 0), (left, 1)]
                .map(|(at, axis)| (at + N - 4).wrapping_add_signed(self.shift[axis]));
            for y in top.min(tall)..tall.min(top.saturating_add(4)) {
                for x in left.min(wide)..wide.min(left.saturating_add(4)) {
                    fetch(
                        self.values.as_ptr(),
                        ((image * tall + y) * wide + x) * self.channels + channels.start,
                        channels.len(),
                    );
                }
            }
        }
    }

    fn spread(self, stack: &mut Stack, block: (Grid, Range<usize>, Range<usize>)) {
        with_simd!(simd => self.transform(simd, stack, block, inlined!(|d| spread(d))));
    }
}

/// The part of a range that is fetched during the product at `point`.
fn share(range: Range<usize>, point: usize) -> Range<usize> {
    range.start + range.len() * point / 36..range.start + range.len() * (point + 1) / 36
}

#[inline(always)]
fn fetch(all: *const f32, start: usize, len: usize) {
    (0..len.div_ceil(MAX_LANES))
        .for_each(|line| prefetch(all.wrapping_add(start + line * MAX_LANES)));
}

fn block_size(channels: usize) -> usize {
    even_piece(channels, CHANNELS).next_multiple_of(MAX_LANES).min(channels)
}

/// Writes the output from the input, or `is_backward` the input's cotangent from the output's.
/// Returns whether all went well.
pub(super) fn forward(
    conv: &Conv,
    out: &mut [f32],
    [values, weights]: [&[f32]; 2],
    is_backward: bool,
    epilogue: Epilogue,
    threads: Threads,
) -> bool {
    let (mut sizes, mut channels) = ([conv.input, conv.output], conv.channels);
    let mut shift = [1, 2].map(|axis| -(conv.padding[axis] as isize));
    if is_backward {
        sizes.reverse();
        channels.reverse();
        shift = shift.map(|shift| -2 - shift);
    }
    let (images, grid) = (
        Images { values, size: sizes[0], channels: channels[0], shift },
        Grid::new(conv.batch, sizes[1]),
    );
    let out = MatrixMut::new(out, conv.batch * sizes[1][1] * sizes[1][2], channels[1]);
    let taps: [_; 9] = std::array::from_fn(|tap| {
        let ([inputs, outputs], tap) = (conv.channels, if is_backward { 8 - tap } else { tap });
        let own = Matrix::strided(&weights[tap * inputs * outputs..], inputs, outputs, outputs);
        if is_backward { own.transposed() } else { own }
    });
    let ([depth, width], tiles) = (channels.map(block_size), even_piece(grid.count, TILES));
    let across = channels[1].div_ceil(width);
    // A task whose weights fit into one block transforms them once, for several blocks of tiles.
    let run = tiles * (grid.count.div_ceil(tiles) * across / (4 * threads.limit())).clamp(1, 8);
    let failed = AtomicBool::new(false);
    threads.for_each(grid.count.div_ceil(run) * across, &|task| {
        let cols = piece(task % across, width, channels[1]);
        let (mut a, mut b, mut sums) =
            (Stack::new(tiles, depth), Stack::new(depth, width), Stack::new(tiles, width));
        for (index, tiles) in pieces(piece(task / across, run, grid.count), tiles).enumerate() {
            for steps in pieces(0..channels[0], depth) {
                if index == 0 || depth < channels[0] {
                    transform_weights(
                        &mut b,
                        taps.map(|tap| tap.part(steps.clone(), cols.clone())),
                    );
                }
                images.spread(&mut a, (grid, tiles.clone(), steps.clone()));
                let (next_tiles, next_steps) = match steps.end == channels[0] {
                    true => (tiles.end..grid.count.min(tiles.end + tiles.len()), 0..depth),
                    false => (tiles.clone(), steps.end..channels[0].min(steps.end + depth)),
                };
                sums.multiply(
                    (&a, false),
                    &b,
                    [tiles.len(), steps.len(), cols.len()],
                    steps.start > 0,
                    |point| {
                        images.fetch::<6>(grid, (next_tiles.clone(), point), next_steps.clone());
                        let (rows, cols) =
                            if is_backward { (&cols, &next_steps) } else { (&next_steps, &cols) };
                        for at in
                            share(0..if depth < channels[0] { 9 * rows.len() } else { 0 }, point)
                        {
                            let row = at % 9 * conv.channels[0] + rows.start + at / 9;
                            fetch(
                                weights.as_ptr(),
                                row * conv.channels[1] + cols.start,
                                cols.len(),
                            );
                        }
                    },
                );
            }
            let block = (grid, tiles, cols.clone());
            if !with_simd!(simd => write_tiles(simd, &out, sizes[1], &sums, block, &epilogue)) {
                failed.store(true, Ordering::Relaxed);
            }
        }
    });
    !failed.into_inner()
}

fn transform_weights(stack: &mut Stack, taps: [Matrix; 9]) {
    #[inline(always)]
    fn by_rows<S: Simd>(simd: S, stack: &mut Stack, taps: &[Matrix; 9]) {
        let [rows, cols] = taps[0].size();
        for row in 0..rows {
            let pixel = inlined!(|down: usize, across: usize| taps[3 * down + across].row(row));
            stack.put(simd, (row, cols), pixel, inlined!(|c| evaluate::<S, 3>(c)));
        }
    }
    let [rows, cols] = taps[0].size();
    let (apart, mut taps) = (rows * cols + MAX_LANES, taps);
    let mut turned = Scratch::new(9 * apart);
    if !taps[0].is_by_rows() {
        for (tap, turned) in taps.iter_mut().zip(turned.chunks_mut(apart)) {
            MatrixMut::strided(turned, rows, cols, cols).copy_from(*tap);
            *tap = Matrix::strided(turned, rows, cols, cols);
        }
    }
    with_simd!(simd => by_rows(simd, stack, &taps));
}

#[inline(always)]
fn write_tiles<S: Simd>(
    simd: S,
    out: &MatrixMut,
    [_, tall, wide]: [usize; 3],
    sums: &Stack,
    (grid, tiles, cols): (Grid, Range<usize>, Range<usize>),
    epilogue: &Epilogue,
) -> bool {
    let mut is_finite = true;
    for (row, tile) in tiles.enumerate() {
        let [image, top, left] = grid.corner(tile);
        let line = inlined!(|down: usize| {
            let first = (image * tall + top + down) * wide + left;
            let pixels = if top + down < tall { first..first + 4.min(wide - left) } else { 0..0 };
            // SAFETY: each task has tiles and channels of its own.
            unsafe { out.share(pixels, cols.clone()) }
        });
        let mut lines = [line(0), line(1), line(2), line(3)];
        let store = inlined!(|at: Span<S>, down: usize, across: usize, value| {
            if across < lines[down].size()[0] {
                at.store(lines[down].row(across), value);
            }
        });
        is_finite &= sums.take::<S, 4>(simd, (row, cols.len()), store);
        if !epilogue.is_empty() {
            for line in &mut lines {
                epilogue.rows(simd, line);
            }
        }
    }
    is_finite
}

/// Writes the cotangent of the weights. Returns whether all went well.
pub(super) fn toward_weights(
    conv: &Conv,
    out: &mut [f32],
    [x, dy]: [&[f32]; 2],
    threads: Threads,
) -> bool {
    let ([inputs, outputs], grid) = (conv.channels, Grid::new(conv.batch, conv.output));
    let shift = [1, 2].map(|axis| -(conv.padding[axis] as isize));
    let x = Images { values: x, size: conv.input, channels: inputs, shift };
    let dy = Images { values: dy, size: conv.output, channels: outputs, shift: [0; 2] };
    let [height, width] = conv.channels.map(block_size);
    let (down, across) = (inputs.div_ceil(height), outputs.div_ceil(width));
    // With few channels, the tasks also take different tiles, and their sums are added up.
    let run = grid.count.div_ceil((16 / (down * across)).min(grid.count / (4 * TILES)).max(1));
    let (parts, tiles) = (grid.count.div_ceil(run), even_piece(run, TILES));
    let mut partial = Scratch::new(if parts > 1 { parts * out.len() } else { 0 });
    let all = MatrixMut::new(
        if parts > 1 { &mut partial } else { &mut *out },
        parts * 9 * inputs,
        outputs,
    );
    let failed = AtomicBool::new(false);
    threads.for_each(parts * down * across, &|task| {
        let (part, rows) = (task / across / down, piece(task / across % down, height, inputs));
        let cols = piece(task % across, width, outputs);
        let (mut a, mut b, mut sums) = (Stack::new(tiles, height), Stack::new(tiles, width), Stack::new(height, width));
        for (index, tiles) in pieces(piece(part, run, grid.count), tiles).enumerate() {
            x.spread(&mut a, (grid, tiles.clone(), rows.clone()));
            let block = (grid, tiles.clone(), cols.clone());
            with_simd!(simd => dy.transform(simd, &mut b, block, inlined!(|c| evaluate::<_, 4>(c))));
            sums.multiply((&a, true), &b, [rows.len(), tiles.len(), cols.len()], index > 0, |point| {
                let next = (tiles.end..grid.count.min(tiles.end + tiles.len()), point);
                x.fetch::<6>(grid, next.clone(), rows.clone());
                dy.fetch::<4>(grid, next, cols.clone());
            });
        }
        for (row, input) in rows.enumerate() {
            // SAFETY: each task has a part and channels of its own.
            let mut taps = unsafe { all.share_every([part * 9 * inputs + input, 9, inputs], cols.clone()) };
            if !with_simd!(simd => write_taps(simd, &mut taps, &sums, row)) {
                failed.store(true, Ordering::Relaxed);
            }
        }
    });
    if parts > 1 {
        crate::sum(out, Terms::Plain(&partial), [1, parts, out.len()], threads);
    }
    !failed.into_inner()
}

#[inline(always)]
fn write_taps<S: Simd>(simd: S, taps: &mut MatrixMut, sums: &Stack, row: usize) -> bool {
    let len = taps.size()[1];
    let store = inlined!(|at: Span<S>, down: usize, across: usize, value| at
        .store(taps.row(3 * down + across), value));
    sums.take::<S, 3>(simd, (row, len), store)
}
