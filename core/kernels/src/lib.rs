//! CPU kernels on slices. They know nothing of tensors or graphs.
//!
//! The instruction set (AVX-512, AVX2 or NEON) is chosen at run time. How a sum is split depends on
//! the sizes alone, so a call gives the same bits on every run, with any number of threads.
//! Each kernel panics if the sizes do not fit together.

#![allow(unsafe_code)]

mod activation;
mod attention;
mod conv;
mod epilogue;
mod erf_inv;
mod extreme;
mod formula;
mod matmul;
mod matrix;
mod norm;
mod pool;
mod scratch;
mod simd;
mod sine;
mod softmax;
mod sort;
mod sum;
mod threads;
mod threefry;
mod triangular;

pub use activation::Activation;
pub use attention::{Attention, PerScore};
pub use conv::Conv;
pub use epilogue::Epilogue;
pub use erf_inv::erf_inv;
pub use extreme::first_extreme;
pub use formula::{Formula, Source, Step, apply};
pub use matmul::{matmul, matmul_each, peak_rate};
pub use matrix::Matrix;
pub use norm::Norm;
pub use pool::Pool;
pub use sine::sine;
pub use softmax::{Softmax, cross_entropy, cross_entropy_gradient};
pub use sort::smallest;
pub use sum::{Terms, add_rows, sum};
pub use threads::{Task, Threads, cores};
pub use threefry::{Word, random_bits, threefry};
pub use triangular::{Real, cholesky, solve_triangular};

/// Whether the kernels can be called, and are worth it. They need one of the instruction sets, and
/// unoptimized they lose to XLA's own code.
pub fn are_usable() -> bool {
    cfg!(optimized) && simd::Isa::find().is_some()
}

/// Cuts a range into pieces of `size`, of which the last may be shorter.
#[inline(always)]
fn pieces(
    range: std::ops::Range<usize>,
    size: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// The piece at `index`, of those that `0..total` is cut into.
fn piece(index: usize, size: usize, total: usize) -> std::ops::Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// The size of the fewest pieces of at most `limit`, as alike as can be, that `total` falls into.
fn even_piece(total: usize, limit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit).max(1)).max(1)
}
