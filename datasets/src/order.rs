//! The order of the examples in an epoch.

use rand::rngs::ChaCha8Rng;
use rand::{Rng, SeedableRng};

/// A permutation of `0..len` that depends on the seed and the epoch alone.
///
/// `rand` promises a stable stream for this generator but not for its own shuffle, and a resumed
/// run must see the same order after an upgrade.
pub(crate) fn shuffled(len: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let mut key = [0; 32];
    key[..16].copy_from_slice([seed, epoch].map(u64::to_le_bytes).as_flattened());
    let mut generator = ChaCha8Rng::from_seed(key);
    let mut order: Vec<_> = (0..len).collect();
    for last in (1..len).rev() {
        // The bias of this draw is below `len` in 2^64.
        let other = (u128::from(generator.next_u64()) * (last as u128 + 1)) >> 64;
        order.swap(last, other as usize);
    }
    order
}
