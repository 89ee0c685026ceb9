//! The f32 matrix product with an epilogue: its operands, and how it is shared among threads.

mod general;
#[cfg(target_arch = "x86_64")]
mod large;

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

impl Epilogue<'_> {
    /// Finishes `out`, which starts at `col` of its row and at `start` of the whole output.
    #[inline(always)]
    fn apply(&self, out: &mut [f32], col: usize, start: usize) {
        let len = out.len();
        if let Some(bias) = self.bias {
            out.iter_mut().zip(&bias[col..][..len]).for_each(|(y, bias)| *y += bias);
        }
        if self.relu {
            out.iter_mut().for_each(|y| *y = if *y < 0.0 { 0.0 } else { *y });
        }
        if let Some(gate) = self.gate {
            out.iter_mut()
                .zip(&gate[start..][..len])
                .for_each(|(y, &gate)| *y = if gate > 0.0 { *y } else { 0.0 });
        }
    }
}

/// Waking a thread costs about as much as this many multiply-adds.
const WORK_PER_THREAD: usize = 1 << 21;
/// With so few rows a product waits for memory, and takes as long as one with many.
const FEW_ROWS: usize = 4;
const ROWS_PER_READ: usize = 64;
/// Enough rows to pay for packing `b` anew, and few enough to even out the threads.
const ROWS_PER_TASK: usize = 2560;
/// Tasks are cut at multiples of the register tile.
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

    let threads = useful_threads(threads, m, k * n);
    if m == 1 && b.col_stride == 1 && k >= 64 && threads > 1 {
        return row_times_rows(out, a.data, b.data, epilogue, threads);
    }

    // Each task packs all of the operand that is not split, so split the larger one.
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
        // The tasks cover disjoint parts of `out`, which is borrowed until they all end.
        let part = Part { product: &product, rows, cols };
        #[cfg(target_arch = "x86_64")]
        let Err(part) = large::compute(part) else { return };
        general::compute(part);
    });
}

/// One row times a matrix that is stored by rows. Memory is the limit, so each task reads a stretch
/// of its own, and their sums are added up.
fn row_times_rows(out: &mut [f32], a: &[f32], b: &[f32], epilogue: Epilogue, threads: usize) {
    let (n, depth) = (out.len(), (a.len() / (2 * threads)).max(1));
    let mut sums = vec![0.0; a.len().div_ceil(depth) * n];
    matmul_each(&mut sums, threads, |task| {
        let a = a.chunks(depth).nth(task).expect("there is a sum for each");
        [Matrix::new(a, 1, a.len()), Matrix::new(&b[task * depth * n..][..a.len() * n], a.len(), n)]
    });
    crate::sum_rows(out, &sums);
    epilogue.apply(out, 0, 0);
}

/// Writes the products of pairs of matrices, which `pair` gives by their index, one after the
/// other.
pub fn matmul_each<'a>(
    out: &mut [f32],
    threads: usize,
    pair: impl Fn(usize) -> [Matrix<'a>; 2] + Sync,
) {
    if out.is_empty() {
        return;
    }
    let [a, b] = pair(0);
    let len = a.rows * b.cols;
    let threads = useful_threads(threads, a.rows, b.data.len() * (out.len() / len));
    // With few pairs, the threads share each product.
    let (across, within) = if out.len() / len < threads { (1, threads) } else { (threads, 1) };
    threads::for_each_chunk(out, len, across, &|index, out| {
        let [a, b] = pair(index);
        matmul(out, a, b, Epilogue::default(), within);
    });
}

/// For so many rows, each of which meets `values` of the right operand.
fn useful_threads(threads: usize, rows: usize, values: usize) -> usize {
    let rows = if rows <= FEW_ROWS { ROWS_PER_READ } else { rows };
    threads.min(rows.saturating_mul(values) / WORK_PER_THREAD).max(1)
}

/// A product whose sizes are known to fit together.
struct Product<'a> {
    out: *mut f32,
    a: Matrix<'a>,
    b: Matrix<'a>,
    epilogue: Epilogue<'a>,
}

// SAFETY: `out` is written only through `Part`s, which do not overlap.
unsafe impl Sync for Product<'_> {}

/// A block inside the output, and the sole right to write it.
struct Part<'a> {
    product: &'a Product<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
}

impl Part<'_> {
    /// The rows of the block of `count` by `len` values at `corner`, each with its offset in the
    /// output.
    #[inline(always)]
    fn out(
        &mut self,
        (row, col): (usize, usize),
        count: usize,
        len: usize,
    ) -> impl Iterator<Item = (&mut [f32], usize)> {
        let within =
            |range: &Range<usize>, start, len| range.start <= start && start + len <= range.end;
        assert!(within(&self.rows, row, count) && within(&self.cols, col, len));
        let (out, stride) = (self.product.out, self.product.b.cols);
        (0..count).map(move |index| {
            let start = (row + index) * stride + col;
            // SAFETY: the rows do not overlap and lie in this part, which is borrowed while they
            // are.
            (unsafe { std::slice::from_raw_parts_mut(out.add(start), len) }, start)
        })
    }
}
