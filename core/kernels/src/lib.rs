//! CPU kernels on slices. They know nothing of tensors or graphs.
//!
//! The instruction set (AVX-512, AVX2 or NEON) is chosen at run time. The same call gives the same
//! bits on every run.

#![allow(unsafe_code)]

mod matmul;
mod sort;
mod sum;
mod threads;
mod threefry;
mod triangular;

pub use matmul::{Epilogue, Matrix, matmul, matmul_each};
pub use sort::smallest;
pub use sum::sum_rows;
pub use threads::cores;
pub use threefry::{Word, random_bits, threefry};
pub use triangular::{Real, cholesky, solve_triangular};

/// Whether this build of the kernels is worth calling. Unoptimized, they lose to XLA's own code.
pub const OPTIMIZED: bool = cfg!(optimized);
