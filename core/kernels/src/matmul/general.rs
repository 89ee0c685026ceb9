//! Products of any size on any processor, by the `gemm` crate.

use super::Part;

/// `gemm` copies the operand that lies across the output's memory order. With this few rows that
/// costs more than the product, so the output is made in the other order and turned.
const TURN_UP_TO: usize = 64;

pub(super) fn compute(mut part: Part) {
    let (product, rows, cols) = (part.product, part.rows.clone(), part.cols.clone());
    let (a, b) = (product.a, product.b);
    let is_turned =
        b.col_stride != 1 && (2..=TURN_UP_TO).contains(&rows.len()) && cols.len() > TURN_UP_TO;
    let mut turned = vec![0.0; if is_turned { rows.len() * cols.len() } else { 0 }];
    let (out, row_stride, col_stride) = match is_turned {
        true => (turned.as_mut_ptr(), 1, rows.len()),
        false => (product.out.wrapping_add(rows.start * b.cols + cols.start), b.cols, 1),
    };
    // SAFETY: `Matrix::new` checked the operands, and `out` is this part or a vector of its size.
    unsafe {
        gemm::gemm(
            rows.len(),
            cols.len(),
            a.cols,
            out,
            col_stride as isize,
            row_stride as isize,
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
    for (index, (out, start)) in
        part.out((rows.start, cols.start), rows.len(), cols.len()).enumerate()
    {
        out.iter_mut()
            .zip(turned.chunks_exact(rows.len()))
            .for_each(|(y, column)| *y = column[index]);
        product.epilogue.apply(out, cols.start, start);
    }
}
