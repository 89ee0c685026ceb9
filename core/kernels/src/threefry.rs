//! Threefry-2x32 with twenty rounds, from Salmon et al., "Parallel random numbers: as easy as
//! 1, 2, 3" (2011).

use std::ops::{Add, BitXor};

use crate::Threads;
use crate::simd::with_simd;

/// A 32-bit word whose sums wrap: a number, or something that records what is done with it.
pub trait Word: Clone + Add<Output = Self> + BitXor<Output = Self> {
    /// A constant.
    fn of(value: u32) -> Self;
    /// Rotated toward the high bits.
    fn rotated(self, bits: u32) -> Self;
}

impl Word for std::num::Wrapping<u32> {
    #[inline(always)]
    fn of(value: u32) -> Self {
        Self(value)
    }

    #[inline(always)]
    fn rotated(self, bits: u32) -> Self {
        Self(self.0.rotate_left(bits))
    }
}

/// Encrypts one block.
#[inline(always)]
pub fn threefry<W: Word>([k0, k1]: [W; 2], [mut a, mut b]: [W; 2]) -> [W; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    const PARITY: u32 = 0x1BD1_1BDA;
    let schedule = [k0.clone(), k1.clone(), k0.clone() ^ k1.clone() ^ W::of(PARITY)];
    (a, b) = (a + k0, b + k1);
    for group in 1..=5 {
        for bits in ROTATIONS[(group - 1) % 2] {
            a = a + b.clone();
            b = b.rotated(bits) ^ a.clone();
        }
        a = a + schedule[group % 3].clone();
        b = b + (schedule[(group + 1) % 3].clone() + W::of(group as u32));
    }
    [a, b]
}

/// Fills `out` with the two words, combined by xor, of each position's encrypted 64-bit index.
pub fn random_bits(out: &mut [u32], key: [u32; 2], threads: Threads) {
    const TASK: usize = 1 << 15;
    threads.for_each_of(out.chunks_mut(TASK), &|task, out| {
        with_simd!(simd => fill(out, key, task * TASK));
    });
}

#[inline(always)]
fn fill(out: &mut [u32], key: [u32; 2], start: usize) {
    for (block, out) in out.chunks_mut(LANES).enumerate() {
        // The lanes never straddle a multiple of 2^32.
        let first = (start + block * LANES) as u64;
        let mut low = Lanes::of(first as u32);
        for lane in 0..LANES {
            low.0[lane] += lane as u32;
        }
        let key = [Lanes::of(key[0]), Lanes::of(key[1])];
        let [a, b] = threefry(key, [Lanes::of((first >> 32) as u32), low]);
        out.copy_from_slice(&(a ^ b).0[..out.len()]);
    }
}

const LANES: usize = 32;

/// Words side by side. The compiler does not vectorize a loop around the rounds by itself.
#[derive(Clone)]
struct Lanes([u32; LANES]);

impl Lanes {
    #[inline(always)]
    fn with(mut self, other: Self, combine: impl Fn(u32, u32) -> u32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl Add for Lanes {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.with(other, u32::wrapping_add)
    }
}

impl BitXor for Lanes {
    type Output = Self;
    #[inline(always)]
    fn bitxor(self, other: Self) -> Self {
        self.with(other, u32::bitxor)
    }
}

impl Word for Lanes {
    #[inline(always)]
    fn of(value: u32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn rotated(self, bits: u32) -> Self {
        self.with(Self::of(bits), u32::rotate_left)
    }
}
