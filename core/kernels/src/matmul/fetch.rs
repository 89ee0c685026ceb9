//! Brings memory into the cache while a product runs, which hides the wait for it.

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::prefetch;

/// The floats in a cache line.
pub(super) const LINE: usize = 16;

/// What a tile fetches with each step of its sum.
#[derive(Clone, Copy)]
pub(crate) enum Ahead<'a> {
    /// The next rows of `a`.
    Rows,
    /// The next panel of `b`.
    Panel,
    /// As much of this as `b` holds.
    Stretch(&'a [f32]),
    Nothing,
}

/// A block that is needed after a product, and how far it has been fetched. It is never read, so
/// its memory need not be valid.
#[derive(Default)]
pub(crate) struct Lines {
    row: *const f32,
    col: usize,
    cols: usize,
    stride: usize,
    left: usize,
    share: usize,
}

impl Lines {
    fn new(start: *const f32, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let [rows, cols] = if cols == stride { [1, rows * cols] } else { [rows, cols] };
        // A row that starts within a line reaches into one more.
        let is_aligned = ((start.addr() / size_of::<f32>()) | stride).is_multiple_of(LINE);
        let cols = if is_aligned || cols == 0 { cols } else { cols + LINE - 1 };
        Self { row: start, col: 0, cols, stride, left: rows * cols.div_ceil(LINE), share: 0 }
    }

    /// In the order in which it is stored.
    pub fn of(block: Matrix) -> Self {
        let block = if block.is_by_rows() { block } else { block.transposed() };
        Self::new(block.data().as_ptr(), block.size(), block.strides()[0])
    }

    /// Of an array in the shape of an output, what lies as a block of that does.
    pub fn beside(block: &MatrixMut, all: &[f32]) -> Self {
        Self::new(all.as_ptr().wrapping_add(block.offset()), block.size(), block.stride())
    }

    pub(super) fn share_among(&mut self, tiles: usize) {
        self.share = self.left.div_ceil(tiles.max(1));
    }

    #[inline(always)]
    pub(super) fn fetch_share(&mut self) {
        if self.left == 0 {
            return;
        }
        let count = self.share.min(self.left);
        let Self { mut row, mut col, cols, stride, .. } = *self;
        for _ in 0..count {
            prefetch(row.wrapping_add(col));
            col += LINE;
            if col >= cols {
                (row, col) = (row.wrapping_add(stride), 0);
            }
        }
        (self.row, self.col, self.left) = (row, col, self.left - count);
    }
}

#[inline(always)]
pub(super) fn fetch_tile(mut start: *const f32, stride: usize, [rows, cols]: [usize; 2]) {
    // Unrolled, the loop would keep all its addresses on the stack.
    for _ in 0..std::hint::black_box(rows) {
        (0..cols.div_ceil(LINE)).for_each(|line| prefetch(start.wrapping_add(line * LINE)));
        start = start.wrapping_add(stride);
    }
}
