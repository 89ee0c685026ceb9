//! Views of matrices and of blocks in them.

use std::marker::PhantomData;
use std::ops::Range;

/// A matrix that is stored by rows or by columns, or a block of one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// From the first element on. It holds all the others.
    data: &'a [f32],
    size: [usize; 2],
    /// From row to row, and from column to column. One of them is 1.
    strides: [usize; 2],
}

/// The length from a block's first element to the end of its last.
fn reach([rows, cols]: [usize; 2], stride: usize) -> usize {
    if rows == 0 || cols == 0 { 0 } else { (rows - 1).saturating_mul(stride).saturating_add(cols) }
}

fn check_part(size: [usize; 2], rows: &Range<usize>, cols: &Range<usize>) {
    let within = |range: &Range<usize>, size| range.start <= range.end && range.end <= size;
    assert!(within(rows, size[0]) && within(cols, size[1]), "the block reaches over the edge");
}

impl<'a> Matrix<'a> {
    /// Views `data` as `rows` rows of `cols` values.
    pub fn new(data: &'a [f32], rows: usize, cols: usize) -> Self {
        assert_eq!(Some(data.len()), rows.checked_mul(cols), "not a {rows} by {cols} matrix");
        Self::strided(data, rows, cols, cols)
    }

    /// With rows that start `stride` apart.
    pub(crate) fn strided(data: &'a [f32], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(reach([rows, cols], stride) <= data.len(), "the last row is cut short");
        Self { data, size: [rows, cols], strides: [stride, 1] }
    }

    /// The transpose, without a copy.
    pub fn transposed(self) -> Self {
        let Self { data, size: [rows, cols], strides: [down, across] } = self;
        Self { data, size: [cols, rows], strides: [across, down] }
    }

    pub(crate) fn data(self) -> &'a [f32] {
        self.data
    }

    pub(crate) fn size(self) -> [usize; 2] {
        self.size
    }

    pub(crate) fn strides(self) -> [usize; 2] {
        self.strides
    }

    pub(crate) fn is_by_rows(self) -> bool {
        self.strides[1] == 1
    }

    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        check_part(self.size, &rows, &cols);
        let start = rows.start * self.strides[0] + cols.start * self.strides[1];
        let data = self.data.get(start..).unwrap_or_default();
        Self { data, size: [rows.len(), cols.len()], ..self }
    }

    /// Of a matrix that is stored by rows.
    #[inline(always)]
    pub(crate) fn row(self, index: usize) -> &'a [f32] {
        &self.data[index * self.strides[0]..][..self.size[1]]
    }
}

/// A block of a row-major output, and the sole right to write it.
pub(crate) struct MatrixMut<'a> {
    start: *mut f32,
    size: [usize; 2],
    stride: usize,
    /// Where it starts in the whole output.
    offset: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut` of each of its rows.
unsafe impl Send for MatrixMut<'_> {}
// SAFETY: as above. Through `&self`, only `share` gives access, and has its own terms.
unsafe impl Sync for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    pub fn new(data: &'a mut [f32], rows: usize, cols: usize) -> Self {
        assert_eq!(Some(data.len()), rows.checked_mul(cols), "the output has the wrong size");
        Self::strided(data, rows, cols, cols)
    }

    pub fn strided(data: &'a mut [f32], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(cols <= stride && reach([rows, cols], stride) <= data.len(), "the rows do not fit");
        Self {
            start: data.as_mut_ptr(),
            size: [rows, cols],
            stride,
            offset: 0,
            borrow: PhantomData,
        }
    }

    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn as_ptr(&self) -> *const f32 {
        self.start
    }

    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.start
    }

    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_> {
        // SAFETY: the whole is borrowed exclusively while the part lives.
        unsafe { self.share(rows, cols) }
    }

    /// A part for one of several tasks.
    ///
    /// # Safety
    /// No other part that overlaps it is used while it lives.
    #[inline(always)]
    pub unsafe fn share(&self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_> {
        check_part(self.size, &rows, &cols);
        let skipped = rows.start * self.stride + cols.start;
        MatrixMut {
            start: self.start.wrapping_add(skipped),
            size: [rows.len(), cols.len()],
            offset: self.offset + skipped,
            ..*self
        }
    }

    #[inline(always)]
    pub fn row(&mut self, index: usize) -> &mut [f32] {
        assert!(index < self.size[0], "there is no such row");
        // SAFETY: the row lies in the block, which is borrowed exclusively while it lives.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(index * self.stride), self.size[1]) }
    }

    /// As [`share`](Self::share), with `count` rows from `first` on that lie `step` apart.
    ///
    /// # Safety
    /// As for `share`, of only those rows.
    pub unsafe fn share_every(
        &self,
        [first, count, step]: [usize; 3],
        cols: Range<usize>,
    ) -> MatrixMut<'_> {
        // SAFETY: the rows in between are left out before anything is used.
        let spanned = unsafe { self.share(first..first + reach([count, 1], step), cols) };
        MatrixMut { size: [count, spanned.size[1]], stride: self.stride * step.max(1), ..spanned }
    }

    /// Its one row, cut into rows of `cols` values.
    pub fn into_rows(self, cols: usize) -> Self {
        assert_eq!(self.size[0], 1, "it is not one row");
        Self { size: [self.size[1] / cols, cols], stride: cols, ..self }
    }

    pub fn fill(&mut self, value: f32) {
        (0..self.size[0]).for_each(|index| self.row(index).fill(value));
    }

    /// Copies a matrix of the same size, whichever way that is stored.
    pub fn copy_from(&mut self, source: Matrix) {
        assert_eq!(self.size, source.size, "the sizes differ");
        let [rows, cols] = self.size;
        if source.is_by_rows() {
            return (0..rows).for_each(|index| self.row(index).copy_from_slice(source.row(index)));
        }
        let [tall, wide] = self.transpose_squares(source);
        for index in 0..rows {
            let (row, done) = (self.row(index), if index < tall { wide } else { 0 });
            (done..cols).for_each(|col| row[col] = source.data[col * source.strides[1] + index]);
        }
    }

    /// Copies the whole squares of 8 by 8 of a source that is stored by columns, and returns their
    /// extent.
    #[cfg(target_arch = "x86_64")]
    fn transpose_squares(&mut self, source: Matrix) -> [usize; 2] {
        use std::arch::x86_64::*;

        #[target_feature(enable = "avx2")]
        fn squares(out: &mut MatrixMut, source: Matrix, [tall, wide]: [usize; 2]) {
            for col in (0..wide).step_by(8) {
                for row in (0..tall).step_by(8) {
                    for half in [row, row + 4] {
                        let from =
                            |at| source.data.as_ptr().wrapping_add(at * source.strides[1] + half);
                        // SAFETY: the square lies in the source.
                        let pair = |at| unsafe { _mm256_loadu2_m128(from(at + 4), from(at)) };
                        let [a, b, c, d] = [pair(col), pair(col + 1), pair(col + 2), pair(col + 3)];
                        let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                        let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                        for (at, [x, y]) in [(half, low), (half + 2, high)] {
                            let to = |row: usize| out.start.wrapping_add(row * out.stride + col);
                            // SAFETY: the square lies in the output, which is as large.
                            unsafe {
                                _mm256_storeu_ps(to(at), _mm256_shuffle_ps::<0x44>(x, y));
                                _mm256_storeu_ps(to(at + 1), _mm256_shuffle_ps::<0xEE>(x, y));
                            }
                        }
                    }
                }
            }
        }
        if !is_x86_feature_detected!("avx2") {
            return [0, 0];
        }
        let extent = self.size.map(|size| size - size % 8);
        // SAFETY: the processor has AVX2.
        unsafe { squares(self, source, extent) };
        extent
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn transpose_squares(&mut self, _: Matrix) -> [usize; 2] {
        [0, 0]
    }
}
