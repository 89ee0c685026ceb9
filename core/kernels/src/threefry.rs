//! Threefry-2x32 with twenty rounds, from Salmon et al., "Parallel random numbers: as easy as
//! 1, 2, 3" (2011).

use std::ops::{Add, BitXor};

use crate::threads;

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
pub fn random_bits(out: &mut [u32], key: [u32; 2], threads: usize) {
    const TASK: usize = 1 << 17;
    let tasks: Vec<_> = out.chunks_mut(TASK).map(std::sync::Mutex::new).collect();
    threads::for_each(tasks.len(), threads, &|task| {
        let mut out = tasks[task].lock().expect("only this task has the lock");
        let (key, first) = (key.map(std::num::Wrapping), (task * TASK) as u64);
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for (offset, out) in out.iter_mut().enumerate() {
                    // A task never straddles a multiple of 2^32.
                    let [a, b] = threefry(
                        key,
                        [Word::of((first >> 32) as u32), Word::of(first as u32 + offset as u32)],
                    );
                    *out = (a ^ b).0;
                }
            },
        );
    });
}
