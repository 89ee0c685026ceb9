//! The f32 matrix product with an epilogue, on the `gemm` crate.

use std::ops::Range;

use crate::threads;

/// A dense matrix, stored by rows or by columns.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    data: &'a [f32],
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Views `data` as `rows` rows of `cols` values. Panics if the length differs.
    pub fn new(data: &'a [f32], rows: usize, cols: usize) -> Self {
        assert_eq!(Some(data.len()), rows.checked_mul(cols), "not a {rows} by {cols} matrix");
        Self { data, rows, cols, row_stride: cols, col_stride: 1 }
    }

    /// The transpose, without a copy.
    pub fn transposed(self) -> Self {
        let Self { data, rows, cols, row_stride, col_stride } = self;
        Self { data, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }
}

/// What happens to the product while it is still in cache, in the order of the fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// Added to each row.
    pub bias: Option<&'a [f32]>,
    /// Replaces negative values by zero. NaN stays.
    pub relu: bool,
    /// As large as the output, which becomes zero wherever this is not positive.
    pub gate: Option<&'a [f32]>,
}

/// Waking a thread costs about as much as this many multiply-adds.
const WORK_PER_THREAD: usize = 1 << 21;
/// Enough rows to pay for packing `b` anew, and few enough to find them in cache for the epilogue.
const ROWS_PER_TASK: usize = 1024;
/// Tasks are cut at multiples of the register tile of `gemm`.
const TILE: (usize, usize) = (6, 64);

/// Writes `epilogue(a · b)` to the row-major `out`, on at most `threads` threads.
///
/// Panics if the sizes do not fit together.
///
/// ```
/// use gradlo_kernels::{Epilogue, Matrix, matmul};
///
/// let (a, b) = (Matrix::new(&[1.0, 2.0], 1, 2), Matrix::new(&[3.0, -4.0, 5.0, -6.0], 2, 2));
/// let mut out = [0.0; 2];
/// matmul(&mut out, a, b, Epilogue { relu: true, ..Epilogue::default() }, 1);
/// assert_eq!(out, [13.0, 0.0]);
/// ```
pub fn matmul(out: &mut [f32], a: Matrix, b: Matrix, epilogue: Epilogue, threads: usize) {
    let (m, k, n) = (a.rows, a.cols, b.cols);
    assert_eq!(k, b.rows, "the inner sizes differ");
    assert_eq!(Some(out.len()), m.checked_mul(n), "the output has the wrong size");
    assert!(epilogue.bias.is_none_or(|bias| bias.len() == n), "the bias has the wrong size");
    assert!(epilogue.gate.is_none_or(|gate| gate.len() == m * n), "the gate has the wrong size");
    if out.is_empty() {
        return;
    }

    // Each task packs all of the operand that is not split, so split the larger one.
    let threads = threads.min(out.len().saturating_mul(k) / WORK_PER_THREAD).max(1);
    let (height, width) = if m >= n {
        let tasks = m.div_ceil(ROWS_PER_TASK).next_multiple_of(threads);
        (m.div_ceil(tasks).next_multiple_of(TILE.0), n)
    } else {
        (m, n.div_ceil(threads).next_multiple_of(TILE.1))
    };
    let across = n.div_ceil(width);
    let product = Product { out: out.as_mut_ptr(), a, b, epilogue };
    threads::for_each(m.div_ceil(height) * across, threads, &|task| {
        let piece = |index, size, total: usize| index * size..total.min((index + 1) * size);
        let (rows, cols) = (piece(task / across, height, m), piece(task % across, width, n));
        // SAFETY: the tasks cover disjoint parts of `out`, which is borrowed until they all end.
        unsafe { product.compute(rows, cols) }
    });
}

/// A product whose sizes are known to fit together.
struct Product<'a> {
    out: *mut f32,
    a: Matrix<'a>,
    b: Matrix<'a>,
    epilogue: Epilogue<'a>,
}

// SAFETY: `out` is written only through `compute`, whose callers keep threads apart.
unsafe impl Sync for Product<'_> {}

impl Product<'_> {
    /// # Safety
    /// The ranges lie inside the output, and nothing else touches that part of it meanwhile.
    unsafe fn compute(&self, rows: Range<usize>, cols: Range<usize>) {
        let &Self { out, a, b, epilogue } = self;
        // SAFETY: `Matrix::new` checked the operands, and the caller owns this part of `out`.
        unsafe {
            gemm::gemm(
                rows.len(),
                cols.len(),
                a.cols,
                out.add(rows.start * b.cols + cols.start),
                1,
                b.cols as isize,
                false,
                a.data.as_ptr().wrapping_add(rows.start * a.row_stride),
                a.col_stride as isize,
                a.row_stride as isize,
                b.data.as_ptr().wrapping_add(cols.start * b.col_stride),
                b.col_stride as isize,
                b.row_stride as isize,
                0.0,
                1.0,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
        for row in rows {
            let start = row * b.cols + cols.start;
            // SAFETY: one row of the caller's part of `out`.
            let out = unsafe { std::slice::from_raw_parts_mut(out.add(start), cols.len()) };
            if let Some(bias) = epilogue.bias {
                out.iter_mut().zip(&bias[cols.start..]).for_each(|(y, bias)| *y += bias);
            }
            if epilogue.relu {
                out.iter_mut().for_each(|y| *y = if *y < 0.0 { 0.0 } else { *y });
            }
            if let Some(gate) = epilogue.gate {
                let pairs = out.iter_mut().zip(&gate[start..]);
                pairs.for_each(|(y, &gate)| *y = if gate > 0.0 { *y } else { 0.0 });
            }
        }
    }
}
