//! Large products on x86-64, where this beats `gemm` by about a tenth.
//!
//! Blocks of `b` are packed to stay in the second-level cache. `a` is read where it lies, and
//! fetched ahead. The epilogue meets each tile as it leaves the registers.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::cell::Cell;
use std::ops::Range;

use pulp::x86::{V3, V4};
use pulp::{Simd, bytemuck};

use super::{Matrix, Part, Product};

/// The rows of a tile. Its width is 4 vectors with AVX-512 and 2 with AVX2, to fill the registers.
const ROWS: usize = 6;
/// Below these sizes, packing does not pay or the tiles are mostly empty.
const MIN_ROWS: usize = 96;
const MIN_COLS: usize = 48;
const MIN_DEPTH: usize = 128;
/// A packed block has at most this many rows of a tile's width: 512 KiB with AVX-512.
const BLOCK: usize = 2048;
/// The floats in a cache line.
const LINE: usize = 16;

thread_local! {
    static PACKED: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Computes the part, or hands it back if this is not the way to.
pub(super) fn compute(part: Part) -> Result<(), Part> {
    if part.rows.len() < MIN_ROWS || part.cols.len() < MIN_COLS || part.product.a.cols < MIN_DEPTH {
        return Err(part);
    }
    match (V4::try_new(), V3::try_new()) {
        (Some(simd), _) => Simd::vectorize(simd, Blocks::<4>(part)),
        (_, Some(simd)) => Simd::vectorize(simd, Blocks::<2>(part)),
        _ => return Err(part),
    }
    Ok(())
}

/// A part, to be computed in tiles that are `V` vectors wide.
struct Blocks<'a, const V: usize>(Part<'a>);

impl<const V: usize> pulp::WithSimd for Blocks<'_, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (a, b, width) = (self.0.product.a, self.0.product.b, V * S::F32_LANES);
        // A tile's rows of `a` should stay in the first-level cache. Transposed, each step takes a
        // line, and lines that are a large power of two apart compete for their place.
        let depth = match a.col_stride {
            1 => even_piece(a.cols, 1024),
            stride => even_piece(a.cols, if stride.is_multiple_of(128) { 256 } else { 512 }),
        };
        let panels = even_piece(self.0.cols.len().div_ceil(width), BLOCK / depth);
        let mut memory = PACKED.take();
        memory.resize(BLOCK * width + LINE, 0.0);
        let aligned = memory.as_ptr().align_offset(LINE * size_of::<f32>());
        for steps in pieces(0..a.cols, depth) {
            for cols in pieces(self.0.cols.clone(), panels * width) {
                let packed =
                    &mut memory[aligned..][..cols.len().next_multiple_of(width) * steps.len()];
                pack(packed, b, steps.clone(), cols.clone(), width);
                self.block(simd, bytemuck::cast_slice(packed), steps.clone(), cols);
            }
        }
        PACKED.set(memory);
    }
}

impl<const V: usize> Blocks<'_, V> {
    /// Adds the terms in `steps` to the columns `cols`, whose part of `b` is `packed`.
    #[inline(always)]
    fn block<S: Simd>(
        &mut self,
        simd: S,
        packed: &[S::f32s],
        steps: Range<usize>,
        cols: Range<usize>,
    ) {
        let &Product { out, a, b: Matrix { cols: stride, .. }, epilogue } = self.0.product;
        let (width, adds) = (V * S::F32_LANES, steps.start > 0);
        let panels = packed.as_chunks::<V>().0.chunks_exact(steps.len());
        let share = ROWS.div_ceil(panels.len());
        for rows in pieces(self.0.rows.clone(), ROWS) {
            let at =
                |row| a.data.as_ptr().wrapping_add(row * a.row_stride + steps.start * a.col_stride);
            // A tile that hangs over the edge repeats the last row, and drops those results.
            let starts: [_; ROWS] =
                std::array::from_fn(|row| at((rows.start + row).min(rows.end - 1)));
            for (index, panel) in panels.clone().enumerate() {
                let cols =
                    cols.start + index * width..cols.end.min(cols.start + (index + 1) * width);
                let ahead = match a.col_stride {
                    1 if index * share < ROWS => (at(rows.end + index * share), share),
                    stride if stride > 1 && index == 0 => (at(rows.end + LINE), stride),
                    _ => (starts[0], 0),
                };
                let (corner, offset) = ((rows.start, cols.start), rows.start * stride + cols.start);
                fetch_tile(out.wrapping_add(offset), stride, width);
                if let Some(gate) = epilogue.gate {
                    fetch_tile(gate.as_ptr().wrapping_add(offset), stride, width);
                }
                // SAFETY: `starts` are in rows of `a` at `steps.start`, and `panel` is as long as
                // `steps`.
                let sums = unsafe { tile(simd, starts, a.col_stride, panel, ahead) };
                // With constant sizes, a whole tile goes from the registers to the output.
                if rows.len() == ROWS && cols.len() == width {
                    for (sums, (out, _)) in sums.into_iter().zip(self.0.out(corner, ROWS, width)) {
                        for (sum, out) in sums.into_iter().zip(S::as_mut_simd_f32s(out).0) {
                            *out = if adds { simd.add_f32s(*out, sum) } else { sum };
                        }
                    }
                    self.finish(corner, ROWS, width, &steps);
                } else {
                    // This copy keeps the other branch from spilling its sums to the stack.
                    let sums = std::hint::black_box(sums);
                    for (sums, (out, _)) in
                        sums.iter().zip(self.0.out(corner, rows.len(), cols.len()))
                    {
                        let pairs = out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums));
                        pairs.for_each(|(out, &sum)| *out = if adds { *out + sum } else { sum });
                    }
                    self.finish(corner, rows.len(), cols.len(), &steps);
                }
            }
        }
    }

    /// Applies the epilogue to a tile, if `steps` were its last.
    #[inline(always)]
    fn finish(&mut self, corner: (usize, usize), count: usize, len: usize, steps: &Range<usize>) {
        let Product { a, epilogue, .. } = self.0.product;
        if steps.end == a.cols {
            for (out, start) in self.0.out(corner, count, len) {
                epilogue.apply(out, corner.1, start);
            }
        }
    }
}

/// The product of some rows of `a` and a packed panel. Each step also fetches `ahead.0`, and moves
/// that on by `ahead.1`.
///
/// # Safety
/// From each of `starts`, `panel.len()` floats that lie `stride` apart can be read.
#[inline(always)]
unsafe fn tile<S: Simd, const V: usize>(
    simd: S,
    starts: [*const f32; ROWS],
    stride: usize,
    panel: &[[S::f32s; V]],
    ahead: (*const f32, usize),
) -> [[S::f32s; V]; ROWS] {
    let mut sums = [[simd.splat_f32s(0.0); V]; ROWS];
    for (step, b) in panel.iter().enumerate() {
        prefetch::<_MM_HINT_T1>(ahead.0.wrapping_add(step * ahead.1));
        for (sums, start) in sums.iter_mut().zip(starts) {
            // SAFETY: the caller's promise.
            let a = simd.splat_f32s(unsafe { *start.add(step * stride) });
            for (sum, &b) in sums.iter_mut().zip(b) {
                *sum = simd.mul_add_f32s(a, b, *sum);
            }
        }
    }
    sums
}

#[inline(always)]
fn fetch_tile(corner: *const f32, stride: usize, width: usize) {
    for row in 0..ROWS {
        for line in 0..width / LINE {
            prefetch::<_MM_HINT_T0>(corner.wrapping_add(row * stride + line * LINE));
        }
    }
}

#[inline(always)]
fn prefetch<const HINT: i32>(address: *const f32) {
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe { _mm_prefetch::<HINT>(address.cast()) }
}

/// Copies a block of `b` into panels of `width` columns, each stored by rows and padded with zeros.
#[inline(always)]
fn pack(packed: &mut [f32], b: Matrix, steps: Range<usize>, cols: Range<usize>, width: usize) {
    let panel_len = steps.len() * width;
    if !cols.len().is_multiple_of(width) {
        packed[cols.len() / width * panel_len..].fill(0.0);
    }
    if b.col_stride == 1 {
        for (index, step) in steps.enumerate() {
            let row = &b.data[step * b.row_stride..][cols.clone()];
            let (whole, start) =
                (row.chunks_exact(width), |panel| panel * panel_len + index * width);
            if let rest @ [_, ..] = whole.remainder() {
                packed[start(whole.len())..][..rest.len()].copy_from_slice(rest);
            }
            for (panel, values) in whole.enumerate() {
                packed[start(panel)..][..width].copy_from_slice(values);
            }
        }
        return;
    }
    for (panel, cols) in packed.chunks_exact_mut(panel_len).zip(pieces(cols, width)) {
        // A line of each column at a time, so that what is written stays in cache.
        for (rows, steps) in panel.chunks_mut(LINE * width).zip(pieces(steps.clone(), LINE)) {
            for (index, col) in cols.clone().enumerate() {
                let values = &b.data[col * b.col_stride..][steps.clone()];
                rows.chunks_exact_mut(width)
                    .zip(values)
                    .for_each(|(row, &value)| row[index] = value);
            }
        }
    }
}

/// The size of the fewest pieces of at most `limit`, as alike as can be, that `total` falls into.
fn even_piece(total: usize, limit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit))
}

#[inline(always)]
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Epilogue;

    /// Where there is AVX-512, `matmul` never takes this way.
    #[test]
    fn avx2_tiles_give_exact_products_of_small_integers() {
        let simd = V3::try_new().expect("this test needs AVX2");
        let (m, k, n) = (13, 1100, 83);
        let numbers = |len: usize| Vec::from_iter((0..len).map(|at| (at * 7 % 11) as f32 - 5.0));
        let (left, right) = (numbers(m * k), numbers(k * n));
        let views = |data, rows, cols| {
            [Matrix::new(data, rows, cols), Matrix::new(data, cols, rows).transposed()]
        };
        for (a, b) in
            views(&left, m, k).into_iter().flat_map(|a| views(&right, k, n).map(|b| (a, b)))
        {
            let mut out = vec![f32::NAN; m * n];
            let product = Product { out: out.as_mut_ptr(), a, b, epilogue: Epilogue::default() };
            Simd::vectorize(simd, Blocks::<2>(Part { product: &product, rows: 0..m, cols: 0..n }));
            let at = |x: Matrix, row, col| x.data[row * x.row_stride + col * x.col_stride];
            let entry = |index| {
                (0..k).map(|step| at(a, index / n, step) * at(b, step, index % n)).sum::<f32>()
            };
            assert_eq!(out, Vec::from_iter((0..m * n).map(entry)));
        }
    }
}
