//! The sum of a matrix's rows, which is the gradient of a bias.

/// Rows that are added in turn. Longer sums are halved, so that rounding errors grow slowly.
const RUN: usize = 128;

/// Writes the sum of the rows of `matrix`, each as long as `out`.
///
/// Panics if `matrix` does not hold whole rows.
pub fn sum_rows(out: &mut [f32], matrix: &[f32]) {
    assert!(matrix.len().is_multiple_of(out.len()), "the last row is cut short");
    let Some(rows) = matrix.len().checked_div(out.len()) else { return };
    let add = |out: &mut [f32], row: &[f32]| out.iter_mut().zip(row).for_each(|(a, b)| *a += b);
    if rows <= RUN {
        out.fill(0.0);
        matrix.chunks_exact(out.len()).for_each(|row| add(out, row));
    } else {
        let (upper, lower) = matrix.split_at(rows / 2 * out.len());
        let mut rest = vec![0.0; out.len()];
        sum_rows(out, upper);
        sum_rows(&mut rest, lower);
        add(out, &rest);
    }
}
