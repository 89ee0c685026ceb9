//! The order of the examples in an epoch, and the random numbers of each.
//!
//! Both are plain functions of the seed, written here so that no upgrade of a library can change
//! what a resumed run sees.

/// The output function of SplitMix64.
fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Random numbers for one example. They depend only on the loader's seed, the epoch and the
/// example's index.
#[derive(Clone, Debug)]
pub struct Draws(u64);

impl Draws {
    pub(crate) fn new(keys: &[u64]) -> Self {
        keys.iter().fold(Self(0), |mut draws, key| Self(mix(draws.bits() ^ key)))
    }

    /// 64 random bits, which can seed any other generator.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    /// A number that is uniform in `[0, 1)`.
    pub fn uniform(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// A number that is uniform in `0..end`, or 0 if that is empty.
    pub fn below(&mut self, end: usize) -> usize {
        ((u128::from(self.bits()) * end as u128) >> 64) as usize
    }
}

/// A permutation of `0..len` that takes no memory, so a run over billions of examples can start at
/// any step. It is a Feistel network on a larger range, applied until the result is in range.
pub(crate) struct Shuffle {
    len: u64,
    /// The bits of each half. Fewer than 4 would make some orders more likely than others.
    bits: u32,
    keys: [u64; 8],
}

impl Shuffle {
    pub fn new(len: usize, seed: u64, epoch: usize) -> Self {
        let mut draws = Draws::new(&[seed, epoch as u64]);
        let bits = (usize::BITS - len.saturating_sub(1).leading_zeros()).div_ceil(2).max(4);
        Self { len: len as u64, bits, keys: std::array::from_fn(|_| draws.bits()) }
    }

    pub fn at(&self, position: usize) -> usize {
        let (mut x, mask) = (position as u64, (1 << self.bits) - 1);
        loop {
            let (mut left, mut right) = (x >> self.bits, x & mask);
            for key in self.keys {
                (left, right) = (right, left ^ (mix(right ^ key) & mask));
            }
            x = left << self.bits | right;
            if x < self.len {
                return x as usize;
            }
        }
    }
}
