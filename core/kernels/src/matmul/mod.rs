//! The f32 matrix product with an epilogue: how it is cut into blocks for the caches, and into
//! tasks for the threads.

mod dots;
mod fetch;
mod tile;

use std::ops::Range;

pub(crate) use fetch::{Ahead, Lines};
pub use tile::peak_rate;
pub(crate) use tile::{Panels, multiply};

use tile::Strips;

use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::{Epilogue, Terms, Threads, even_piece, piece, pieces};

/// Waking a thread costs about as much as this many multiply-adds.
const WORK_PER_THREAD: usize = 1 << 20;
/// Smaller tasks lose more by packing than they gain by evening out the threads.
const WORK_PER_TASK: usize = 1 << 24;
/// With so few rows a product waits for memory, and takes as long as one with `ROWS_PER_READ`.
const FEW_ROWS: usize = 4;
const ROWS_PER_READ: usize = 16;
/// Up to so many rows, a right operand that is stored by rows is read where it lies: by a wide
/// tile, and by a narrow one.
const IN_PLACE_UP_TO: [usize; 2] = [144, 18];
/// Up to so many rows, one that is stored by columns is fetched a panel at a time.
const STREAMED_UP_TO: usize = 288;
/// The floats of a packed block, which stays in the second-level cache.
const BLOCK: usize = 1 << 17;
/// The rows that meet all panels of a block before the next ones do.
const BAND: usize = 8 * tile::ROWS;
/// Enough rows to pay for packing a block anew, and few enough to even out the threads.
const ROWS_PER_TASK: usize = 2560;
/// Tasks are cut at multiples of the widest tile.
const COLS: usize = 64;

/// Writes `epilogue(a · b)` to the row-major `out`.
///
/// ```
/// use gradlo_kernels::{Epilogue, Matrix, Threads, matmul};
///
/// let (a, b) = (Matrix::new(&[1.0, 2.0], 1, 2), Matrix::new(&[3.0, -4.0, 5.0, -6.0], 2, 2));
/// let mut out = [0.0; 2];
/// matmul(&mut out, a, b, Epilogue { relu: true, ..Epilogue::default() }, Threads::ONE);
/// assert_eq!(out, [13.0, 0.0]);
/// ```
pub fn matmul(out: &mut [f32], a: Matrix, b: Matrix, epilogue: Epilogue, threads: Threads) {
    let ([m, k], [_, n]) = (a.size(), b.size());
    let out = MatrixMut::new(out, m, n);
    if m.min(n) <= FEW_ROWS && k >= 32 && a.is_by_rows() && b.transposed().is_by_rows() {
        return dots::product(out, a, b.transposed(), epilogue, threads);
    }
    product(out, &a, b, epilogue, threads);
}

/// Writes the products of pairs of matrices, which `pair` gives by their index, one after the
/// other.
pub fn matmul_each<'a>(
    out: &mut [f32],
    threads: Threads,
    pair: &(dyn Fn(usize) -> [Matrix<'a>; 2] + Sync),
) {
    if out.is_empty() {
        return;
    }
    let [[m, k], [_, n]] = pair(0).map(Matrix::size);
    let together = WORK_PER_THREAD.div_ceil(work(m, k, n).max(1));
    let (across, within) = among(threads, (out.len() / (m * n)).div_ceil(together));
    across.for_each_of(out.chunks_mut(together * m * n), &|task, out| {
        for (index, out) in out.chunks_mut(m * n).enumerate() {
            let [a, b] = pair(task * together + index);
            matmul(out, a, b, Epilogue::default(), within);
        }
    });
}

/// The threads that share out `count` products, and those that share each of them.
pub(crate) fn among(threads: Threads, count: usize) -> (Threads, Threads) {
    if count < 2 * threads.limit() { (Threads::ONE, threads) } else { (threads, Threads::ONE) }
}

fn work(m: usize, k: usize, n: usize) -> usize {
    m.max(ROWS_PER_READ).saturating_mul(k.max(ROWS_PER_READ) * n.max(ROWS_PER_READ))
}

/// A left operand, which may be made a block at a time.
pub(crate) trait Left: Sync {
    fn size(&self) -> [usize; 2];
    fn is_by_rows(&self) -> bool;
    /// The memory of a block, if it is stored as one.
    fn lines(&self, _block: [Range<usize>; 2]) -> Lines {
        Lines::default()
    }
    /// `room` has space for the block.
    fn block<'a>(
        &'a self,
        rows: Range<usize>,
        cols: Range<usize>,
        room: &'a mut [f32],
    ) -> Matrix<'a>;
}

impl Left for Matrix<'_> {
    fn size(&self) -> [usize; 2] {
        Matrix::size(*self)
    }

    fn is_by_rows(&self) -> bool {
        Matrix::is_by_rows(*self)
    }

    fn lines(&self, [rows, cols]: [Range<usize>; 2]) -> Lines {
        Lines::of(self.part(rows, cols))
    }

    fn block<'a>(&'a self, rows: Range<usize>, cols: Range<usize>, _: &'a mut [f32]) -> Matrix<'a> {
        self.part(rows, cols)
    }
}

/// As [`matmul`], with any left operand, into a block of an output.
pub(crate) fn product(
    mut out: MatrixMut,
    a: &dyn Left,
    b: Matrix,
    epilogue: Epilogue,
    threads: Threads,
) {
    let ([m, k], [inner, n]) = (a.size(), b.size());
    assert!(k == inner && out.size() == [m, n], "the inner sizes differ");
    if m * n * k == 0 {
        out.fill(0.0);
        return epilogue.apply(out);
    }
    let (plan, threads) = (Plan::new(a, b), threads.at_most(work(m, k, n) / WORK_PER_THREAD));
    // A small result of a long sum has too few blocks to share, and few rows are bound by memory.
    // Then each task takes a stretch of the sum, and so of the operands.
    let parts = match m {
        ..=FEW_ROWS if n <= 1 << 14 && plan.is_in_place => ((k * n) >> 16).min(k / 32),
        _ if m * n <= 1 << 15 => k / 1024,
        _ => 1,
    };
    if parts > 1 {
        let depth = k.div_ceil(parts.min(32)).next_multiple_of(16);
        let (parts, mut sums) = (k.div_ceil(depth), Scratch::new((k.div_ceil(depth) + 1) * m * n));
        let (total, sums) = sums.split_at_mut(m * n);
        threads.for_each_of(sums.chunks_mut(m * n), &|part, sum| {
            let mut sum = MatrixMut::new(sum, m, n);
            for cols in pieces(0..n, plan.width) {
                let ranges = [0..m, piece(part, depth, k), cols.clone()];
                plan.compute(sum.part(0..m, cols), ranges, &Epilogue::default());
            }
        });
        crate::sum(total, Terms::Plain(sums), [1, parts, m * n], Threads::ONE);
        out.copy_from(Matrix::new(total, m, n));
        return epilogue.apply(out);
    }
    let (height, width) = plan.task_size(threads.free());
    let (down, across) = (m.div_ceil(height), n.div_ceil(width));
    threads.for_each(down * across, &|task| {
        // Neighbours go to one core, so they share their part of the larger operand.
        let [row, col] =
            if n > m { [task % down, task / down] } else { [task / across, task % across] };
        let (rows, cols) = (piece(row, height, m), piece(col, width, n));
        // SAFETY: each task has rows and columns of its own.
        let out = unsafe { out.share(rows.clone(), cols.clone()) };
        plan.compute(out, [rows, 0..k, cols], &epilogue);
    });
}

/// The operands, and the blocks in which `b` is read.
struct Plan<'a> {
    a: &'a dyn Left,
    b: Matrix<'a>,
    is_in_place: bool,
    /// Whether `b` is stored by columns, and each panel is fetched while the one before is used.
    is_streamed: bool,
    /// Whether `a` is stored by columns, and copied a band at a time.
    packs_left: bool,
    depth: usize,
    width: usize,
}

impl<'a> Plan<'a> {
    fn new(a: &'a dyn Left, b: Matrix<'a>) -> Self {
        let ([m, k], n) = (a.size(), b.size()[1]);
        let is_in_place = m <= IN_PLACE_UP_TO[usize::from(tile::is_narrow())] && b.is_by_rows();
        // Rows that lie a large power of two apart compete for their place in the cache.
        let depth = match m {
            ..=FEW_ROWS if is_in_place => 8,
            _ if is_in_place => even_piece(k, 128),
            _ if a.is_by_rows() => even_piece(k, 1024),
            _ => even_piece(k, 256),
        };
        let is_streamed = b.strides() == [1, depth] && m * k <= BLOCK && m <= STREAMED_UP_TO;
        let panels = if is_streamed { 1 } else { (BLOCK / depth / COLS).max(1) };
        let width = even_piece(n.div_ceil(COLS), panels) * COLS;
        let packs_left = !a.is_by_rows() && tile::is_narrow() && n >= COLS;
        Self { a, b, is_in_place, is_streamed, packs_left, depth, width }
    }

    /// Halves the tasks until the threads can share them evenly.
    fn task_size(&self, threads: usize) -> (usize, usize) {
        let ([m, k], n) = (self.a.size(), self.b.size()[1]);
        let (mut down, mut across) = (m.div_ceil(ROWS_PER_TASK), n.div_ceil(self.width));
        // Each task reads its operands anew, which a long sum finds in no cache, or packs both.
        let (least, most) = match k {
            _ if self.packs_left => (1, 1),
            ..=1024 if n > m => (4, 8),
            ..=1024 => (2, 8),
            _ => (2, 2),
        };
        let enough = (work(m, k, n) / WORK_PER_TASK).clamp(least * threads, most * threads);
        loop {
            let height = m.div_ceil(down).next_multiple_of(tile::ROWS);
            let width = n.div_ceil(across).next_multiple_of(COLS);
            let tasks = m.div_ceil(height) * n.div_ceil(width);
            let is_even = tasks.is_multiple_of(threads) || tasks >= 4 * threads;
            match () {
                _ if threads == 1 || (tasks >= enough && is_even) => return (height, width),
                _ if height >= 768 || (self.packs_left && height >= width.max(2 * BAND)) => {
                    down *= 2
                }
                _ if width > COLS => across *= 2,
                _ if height >= 4 * BAND || (height >= BAND && tasks < 2 * threads) => down *= 2,
                _ => return (height, width),
            }
        }
    }

    fn compute(
        &self,
        mut out: MatrixMut,
        [rows, steps, cols]: [Range<usize>; 3],
        epilogue: &Epilogue,
    ) {
        if self.is_in_place && self.a.size()[0] <= FEW_ROWS {
            let mut room = Scratch::new(rows.len() * steps.len());
            let a = self.a.block(rows, steps.clone(), &mut room);
            dots::rows_times_rows(&mut out, a, self.b.part(steps, cols));
            return epilogue.apply(out);
        }
        let band = if self.is_in_place || self.is_streamed { rows.len() } else { BAND };
        let left = band.next_multiple_of(tile::ROWS) * self.depth;
        let [mut packed, mut gathered, mut strips] =
            [Panels::room(self.depth, cols.len()), left, left * usize::from(self.packs_left)]
                .map(Scratch::new);
        // The band of `a` that starts at a row and a step, or else the first of the next steps.
        let band_at = |row: usize, step: usize| {
            let (row, step) = if row < rows.end {
                (row, step)
            } else {
                (rows.start, steps.end.min(step + self.depth))
            };
            [row..rows.end.min(row + band), step..steps.end.min(step + self.depth)]
        };
        for own in pieces(steps.clone(), self.depth) {
            let (block, is_last) = (self.b.part(own.clone(), cols.clone()), own.end == steps.end);
            let in_place = Panels::in_place(block).filter(|_| self.is_in_place);
            let beside = epilogue.gate.or(epilogue.addend).filter(|_| is_last);
            let ahead = match in_place {
                Some(_) => Ahead::Panel,
                None if self.is_streamed => {
                    Ahead::Stretch(block.data().get(COLS * own.len()..).unwrap_or_default())
                }
                None if self.packs_left => Ahead::Nothing,
                None => Ahead::Rows,
            };
            let b = in_place.unwrap_or_else(|| Panels::pack(block, &mut packed));
            for band in pieces(rows.clone(), band) {
                let within = band.start - rows.start..band.end - rows.start;
                let a = self.a.block(band.clone(), own.clone(), &mut gathered);
                let (a, next) = match self.packs_left && a.strides()[1] > BAND {
                    true => {
                        (Strips::pack(a, &mut strips), self.a.lines(band_at(band.end, own.start)))
                    }
                    false => (a.into(), Lines::default()),
                };
                let part = out.part(within.clone(), 0..cols.len());
                let beside = beside.map(|all| Lines::beside(&part, all)).unwrap_or_default();
                multiply(part, a, b, own.start > steps.start, ahead, &mut [next, beside]);
                if is_last {
                    epilogue.apply(out.part(within, 0..cols.len()));
                }
            }
        }
    }
}
