//! The register tile that all products run on: dense ones, convolutions and attention.

use super::fetch::{Ahead, LINE, Lines, fetch_tile};
use crate::matrix::{Matrix, MatrixMut};
use crate::pieces;
use crate::simd::{Simd, Span, Vector, for_spans, inlined, prefetch, with_simd};

/// The rows of a tile. Its width is 4 vectors, or 2 with the 16 registers of AVX2.
pub(crate) const ROWS: usize = 6;

/// The lanes of a vector, and the columns of a tile.
pub(crate) fn widths() -> (usize, usize) {
    fn of<S: Simd>(_: S) -> (usize, usize) {
        (S::F32_LANES, S::F32_LANES * S::REGISTER_COUNT / 8)
    }
    with_simd!(simd => of(simd))
}

/// Whether a row of a tile is one cache line. It then passes over its operands so often that copies
/// which suit the cache pay early.
pub(crate) fn is_narrow() -> bool {
    widths().1 <= LINE
}

/// A right operand as the tile reads it: by rows, in panels of a tile's width. Each row can be read
/// up to the end of its last vector.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    data: &'a [f32],
    size: [usize; 2],
    /// From row to row, and from panel to panel.
    strides: [usize; 2],
}

impl<'a> Panels<'a> {
    /// The matrix as it lies, if it can be read so.
    pub fn in_place(b: Matrix<'a>) -> Option<Self> {
        let (size @ [depth, cols], (lanes, width)) = (b.size(), widths());
        let end = depth.saturating_sub(1) * b.strides()[0] + cols.next_multiple_of(lanes);
        let panels = Self { data: b.data(), size, strides: [b.strides()[0], width] };
        (b.is_by_rows() && end <= b.data().len()).then_some(panels)
    }

    /// A block of scratch memory, which is `stride` wide.
    pub fn of(data: &'a [f32], depth: usize, cols: usize, stride: usize) -> Self {
        Self::in_place(Matrix::strided(data, depth, cols, stride)).expect("it has whole vectors")
    }

    /// The floats that [`pack`](Self::pack) needs.
    pub fn room(depth: usize, cols: usize) -> usize {
        depth * cols.next_multiple_of(widths().1)
    }

    /// Copies the matrix so that each panel is one stretch of memory.
    pub fn pack(b: Matrix, room: &'a mut [f32]) -> Self {
        let (size @ [depth, cols], (lanes, width)) = (b.size(), widths());
        let step = width.min(cols.next_multiple_of(lanes));
        let data = &mut room[..depth * cols.next_multiple_of(step)];
        if b.is_by_rows() {
            with_simd!(simd => pack_rows(simd, b, data, step));
        } else {
            for (panel, cols) in data.chunks_exact_mut(depth * step).zip(pieces(0..cols, step)) {
                if cols.len() < step {
                    panel.fill(0.0);
                }
                MatrixMut::strided(panel, depth, cols.len(), step)
                    .copy_from(b.part(0..depth, cols));
            }
        }
        Self { data, size, strides: [step, depth * step] }
    }
}

#[inline(always)]
fn pack_rows<S: Simd>(simd: S, b: Matrix, data: &mut [f32], step: usize) {
    let ([depth, cols], width) = (b.size(), S::F32_LANES * S::REGISTER_COUNT / 8);
    let (whole, later) = (cols / width, 8 * b.strides()[0]);
    for index in 0..depth {
        let (row, rest) = b.row(index).split_at(whole * width);
        for (panel, from) in row.chunks_exact(width).enumerate() {
            (0..width / LINE)
                .for_each(|at| prefetch(from.as_ptr().wrapping_add(later + at * LINE)));
            data[(panel * depth + index) * width..][..width].copy_from_slice(from);
        }
        let copy = inlined!(|at: Span<S>| {
            prefetch(rest.as_ptr().wrapping_add(later + at.start));
            Span::whole(simd, (whole * depth + index) * step + at.start).store(data, at.load(rest));
        });
        for_spans(simd, rest.len(), copy);
    }
}

/// A left operand as the tile reads it: in strips of a tile's height.
#[derive(Clone, Copy)]
pub(crate) struct Strips<'a> {
    data: &'a [f32],
    size: [usize; 2],
    /// From row to row, and from column to column.
    strides: [usize; 2],
    /// From strip to strip, unless the rows are all equally far apart.
    packed: Option<usize>,
}

impl<'a> From<Matrix<'a>> for Strips<'a> {
    fn from(a: Matrix<'a>) -> Self {
        Self { data: a.data(), size: a.size(), strides: a.strides(), packed: None }
    }
}

impl<'a> Strips<'a> {
    /// Copies a matrix that is stored by columns, so that each strip is one stretch of memory.
    pub fn pack(a: Matrix, room: &'a mut [f32]) -> Self {
        let (size @ [rows, depth], columns) = (a.size(), a.transposed());
        let (data, _) = room[..rows.next_multiple_of(ROWS) * depth].as_chunks_mut::<ROWS>();
        for step in 0..depth {
            let (whole, rest) = columns.row(step).as_chunks::<ROWS>();
            for (strip, values) in whole.iter().enumerate() {
                data[strip * depth + step] = *values;
            }
            if !rest.is_empty() {
                data[whole.len() * depth + step][..rest.len()].copy_from_slice(rest);
            }
        }
        Self { data: data.as_flattened(), size, strides: [1, ROWS], packed: Some(ROWS * depth) }
    }
}

/// Writes `a · b` to `out`, or adds it. It is meant for operands that fit into the cache.
/// `later` is fetched in equal shares, one with each tile.
pub(crate) fn multiply<'a>(
    mut out: MatrixMut,
    a: impl Into<Strips<'a>>,
    b: Panels,
    adds: bool,
    ahead: Ahead,
    later: &mut [Lines],
) {
    let a = a.into();
    let ([rows, depth], cols, (lanes, width)) = (a.size, b.size[1], widths());
    assert!(out.size() == [rows, cols] && b.size[0] == depth, "the sizes differ");
    let ([down, across], whole) = (a.strides, rows / ROWS);
    // Two tiles of half the height keep the pipelines fuller than a whole one and a thin one.
    let runs = match rows % ROWS {
        rest @ (1 | 2) if whole > 0 && a.packed.is_none() => {
            [(ROWS, whole - 1), (4, 1), (2 + rest, 1)]
        }
        rest => [(ROWS, whole), (rest, usize::from(rest > 0)), (0, 0)],
    };
    later
        .iter_mut()
        .for_each(|lines| lines.share_among(rows.div_ceil(ROWS) * cols.div_ceil(width)));
    for (index, own) in pieces(0..cols, width).enumerate() {
        let (left, panel) = (a.data.as_ptr(), b.data.as_ptr().wrapping_add(index * b.strides[1]));
        let next = match own.end == cols {
            true => b.data.as_ptr().wrapping_add(depth * b.strides[0]),
            false => panel.wrapping_add(b.strides[1]),
        };
        let (ahead_of_tile, ahead_strides) = match (ahead, index, across) {
            (Ahead::Stretch(all), ..) => {
                (all.as_ptr().wrapping_add(own.start * depth), [LINE, width])
            }
            (Ahead::Panel, ..) => (next, [LINE, b.strides[0]]),
            (Ahead::Rows, 0, 1) => (left.wrapping_add(ROWS * down), [ROWS * down, ROWS]),
            (Ahead::Rows, 0, _) => (left.wrapping_add(ROWS + LINE), [ROWS, across]),
            _ => (panel, [0, 0]),
        };

        let mut tiles = Tiles {
            a: left,
            a_strides: [down, across],
            a_step: 0,
            b: panel,
            b_stride: b.strides[0],
            depth,
            out: out.as_mut_ptr().wrapping_add(own.start),
            out_stride: out.stride(),
            last_lanes: (own.len() - 1) % lanes + 1,
            adds,
            ahead: ahead_of_tile,
            ahead_strides,
            later,
        };
        for (height, count) in runs.into_iter().filter(|run| run.1 > 0) {
            tiles.a_step = a.packed.unwrap_or(height * down);
            // SAFETY: the runs add up to the rows of `a` and `out`, whose views hold all their
            // elements, and `Panels` lets whole vectors be read.
            unsafe { tiles.dispatch(height, own.len().div_ceil(lanes), count) };
        }
    }
}

/// The tiles under one panel, from the top down.
struct Tiles<'a> {
    a: *const f32,
    a_strides: [usize; 2],
    /// From tile to tile.
    a_step: usize,
    b: *const f32,
    b_stride: usize,
    depth: usize,
    out: *mut f32,
    out_stride: usize,
    /// Those of a row's last vector that are part of the output.
    last_lanes: usize,
    adds: bool,
    ahead: *const f32,
    /// From tile to tile, and from step to step.
    ahead_strides: [usize; 2],
    later: &'a mut [Lines],
}

impl Tiles<'_> {
    /// # Safety
    /// As for `run`.
    unsafe fn dispatch(&mut self, height: usize, vectors: usize, count: usize) {
        macro_rules! by_size {
            ($($rows:literal)*; $all:tt) => { match height {
                $($rows => by_size!($rows, $all),)*
                _ => unreachable!("no tile is so tall"),
            }};
            ($rows:literal, [$($vectors:literal)*]) => { match vectors {
                // SAFETY: the caller's promise.
                $($vectors => with_simd!(simd => unsafe { self.run::<_, $rows, $vectors>(simd, count) }),)*
                _ => unreachable!("no tile is so wide"),
            }};
        }
        by_size!(1 2 3 4 5 6; [1 2 3 4]);
    }

    /// Computes `count` tiles of `R` rows and `V` vectors, and moves on past them.
    ///
    /// # Safety
    /// Their rows of `a` and `out`, and `depth` rows of `V` vectors of `b`, are valid.
    #[inline(always)]
    unsafe fn run<S: Simd, const R: usize, const V: usize>(&mut self, simd: S, count: usize) {
        if const { V > S::REGISTER_COUNT / 8 } {
            unreachable!("the tile does not fit into the registers");
        }
        let Self { a_strides: [down, across], b_stride, out_stride, ahead_strides, .. } = *self;
        for _ in 0..count {
            fetch_tile(self.out, out_stride, [R, V * S::F32_LANES]);
            self.later.iter_mut().for_each(Lines::fetch_share);
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            let (mut a, mut b, mut ahead) = (self.a, self.b, self.ahead);
            for _ in 0..self.depth {
                // Two tiles are then enough to fetch a panel.
                prefetch(ahead);
                if V * S::F32_LANES > 2 * LINE {
                    prefetch(ahead.wrapping_add(2 * LINE));
                }
                // SAFETY: the caller's promise.
                let factors = unsafe { b.cast::<[S::f32s; V]>().read_unaligned() };
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: as above.
                    let factor = simd.splat_f32s(unsafe { *a.add(row * down) });
                    for at in 0..V {
                        sums[at] = simd.mul_add_f32s(factor, factors[at], sums[at]);
                    }
                }
                (a, b) = (a.wrapping_add(across), b.wrapping_add(b_stride));
                ahead = ahead.wrapping_add(ahead_strides[1]);
            }
            // SAFETY: the caller's promise.
            unsafe {
                match self.last_lanes == S::F32_LANES {
                    true => self.write(simd, sums, S::F32_LANES),
                    false => self.write(simd, sums, self.last_lanes),
                }
            }
            self.a = self.a.wrapping_add(self.a_step);
            self.out = self.out.wrapping_add(R * out_stride);
            self.ahead = self.ahead.wrapping_add(ahead_strides[0]);
        }
    }

    /// # Safety
    /// `R` rows of `out` are valid, up to `last_lanes` of their last vector.
    #[inline(always)]
    unsafe fn write<S: Simd, const R: usize, const V: usize>(
        &self,
        simd: S,
        sums: [[S::f32s; V]; R],
        last_lanes: usize,
    ) {
        let Self { out, out_stride, adds, .. } = *self;
        // A loop would not be unrolled, and the sums would have to leave the registers.
        macro_rules! each {
            ($($row:literal)*; $all:tt) => { $(each!($row, $all);)* };
            ($row:literal, [$($at:literal)*]) => {$(
                if let Some(&sum) = sums.get($row).and_then(|sums| sums.get($at)) {
                    let len = if $at + 1 == V { last_lanes } else { S::F32_LANES };
                    let (at, sum) = (Span::first(simd, len), Vector(simd, sum));
                    let start = out.wrapping_add($row * out_stride + $at * S::F32_LANES);
                    // SAFETY: the caller's promise.
                    unsafe { at.write(start, if adds { at.read(start) + sum } else { sum }) };
                }
            )*};
        }
        each!(0 1 2 3 4 5; [0 1 2 3]);
    }
}

/// The floating-point operations of a second on this thread, when nothing but multiply-adds run.
pub fn peak_rate() -> f64 {
    #[inline(always)]
    fn spin<S: Simd>(simd: S) -> usize {
        const STEPS: usize = 1 << 22;
        let (factor, term) = std::hint::black_box((simd.splat_f32s(0.5), simd.splat_f32s(1.0)));
        let mut sums = std::hint::black_box([term; 12]);
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = simd.mul_add_f32s(*sum, factor, term);
            }
        }
        2 * STEPS * std::hint::black_box(sums).len() * S::F32_LANES
    }
    let start = std::time::Instant::now();
    with_simd!(simd => spin(simd)) as f64 / start.elapsed().as_secs_f64()
}
