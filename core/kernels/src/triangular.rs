//! Cholesky factors and triangular solves of many small row-major matrices.

use std::ops::{Add, Div, Mul, Sub};

use crate::Threads;

/// Waking a thread costs about as much as this many multiply-adds in these loops.
const WORK_PER_TASK: usize = 1 << 18;

/// `f32` or `f64`.
pub trait Real:
    Copy
    + PartialOrd
    + From<f32>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Send
    + Sync
{
    /// The square root.
    fn sqrt(self) -> Self;
}

impl Real for f32 {
    fn sqrt(self) -> Self {
        self.sqrt()
    }
}

impl Real for f64 {
    fn sqrt(self) -> Self {
        self.sqrt()
    }
}

/// Writes the lower factor of each symmetric `size` by `size` matrix, and leaves anything above the
/// diagonal. One that is not positive definite gives NaN throughout.
///
/// Panics if the lengths do not fit.
pub fn cholesky<T: Real>(out: &mut [T], matrices: &[T], size: usize, threads: Threads) {
    out.copy_from_slice(matrices);
    for_each_matrix(out, size * size, size.pow(3) / 6, threads, |_, a| {
        // It finds the upper factor, whose rows are contiguous, and mirrors it.
        for row in 0..size {
            let (done, rest) = a.split_at_mut(row * size);
            let (mirror, own) = rest[..size].split_at_mut(row);
            for (earlier, mirror) in done.chunks_exact(size).zip(mirror) {
                *mirror = earlier[row];
                subtract(own, &earlier[row..], earlier[row]);
            }
            if own[0].partial_cmp(&T::from(0.0)) != Some(std::cmp::Ordering::Greater) {
                return a.fill(T::from(f32::NAN));
            }
            let root = own[0].sqrt();
            own.iter_mut().for_each(|value| *value = *value / root);
            own[0] = root;
        }
    });
}

/// Overwrites each right-hand side of `size` rows in `sides` with the solution for its matrix, of
/// which only the lower or the upper triangle is read, and then perhaps transposed.
///
/// Panics if the lengths do not fit.
pub fn solve_triangular<T: Real>(
    sides: &mut [T],
    matrices: &[T],
    size: usize,
    [is_lower, is_transposed]: [bool; 2],
    threads: Threads,
) {
    let Some(columns) = (sides.len() * size).checked_div(matrices.len()) else { return };
    let (down, across) = if is_transposed { (1, size) } else { (size, 1) };
    let in_order = |at: usize| if is_lower != is_transposed { at } else { size - 1 - at };
    for_each_matrix(sides, size * columns, size * size * columns / 2, threads, |index, x| {
        let a = &matrices[index * size * size..][..size * size];
        let range = |row: usize| row * columns..(row + 1) * columns;
        for (solved, row) in (0..size).map(in_order).enumerate() {
            let pivot = a[row * (size + 1)];
            x[range(row)].iter_mut().for_each(|value| *value = *value / pivot);
            for later in (solved + 1..size).map(in_order) {
                let [own, known] =
                    x.get_disjoint_mut([range(later), range(row)]).expect("two rows");
                subtract(own, known, a[later * down + row * across]);
            }
        }
    });
}

#[inline(always)]
fn subtract<T: Real>(from: &mut [T], row: &[T], times: T) {
    from.iter_mut().zip(row).for_each(|(value, &other)| *value = *value - other * times);
}

fn for_each_matrix<T: Send>(
    all: &mut [T],
    len: usize,
    work: usize,
    threads: Threads,
    each: impl Fn(usize, &mut [T]) + Sync,
) {
    assert!(all.len().is_multiple_of(len), "the last matrix is cut short");
    let count = WORK_PER_TASK.div_ceil(work.max(1));
    threads.for_each_of(all.chunks_mut(count * len.max(1)), &|task, all| {
        all.chunks_mut(len).zip(task * count..).for_each(|(matrix, index)| each(index, matrix));
    });
}
