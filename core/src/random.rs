//! Counter-based random numbers: Threefry-2x32, with the bits that JAX draws from the same key.

use crate::dtype::Scalar;
use crate::error::OrPanic;
use crate::graph::{Fusion, SiteGuard};
use crate::ops::{self, Fixed};
use crate::shape::Type;
use crate::{DType, Tensor, Tree};

/// A source of random tensors. It is a tree: keep it in the state that a step takes as `&mut`.
///
/// Each draw is JAX's `key, subkey = split(key)`, and then its draw from `subkey`. Inside
/// `replicate` or `pmap` each device draws other numbers, while the stored key stays the same on all.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut rng = Rng::new(0);
/// let (a, b) = (rng.normal([2, 3]), rng.normal([2, 3]));
/// assert_ne!(a.to_vec::<f32>()?, b.to_vec::<f32>()?);
/// assert_eq!(a.to_vec::<f32>()?, Rng::new(0).normal([2, 3]).to_vec::<f32>()?);
/// # gradlo::Result::Ok(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = crate)]
pub struct Rng {
    key: Tensor,
    shared: bool,
}

/// The two words of a key or of a block, as u32 tensors.
type Words = [Tensor; 2];

impl Rng {
    /// The generator of a seed.
    #[track_caller]
    pub fn new(seed: u64) -> Self {
        Self { key: Tensor::new([(seed >> 32) as u32, seed as u32]), shared: false }
    }

    /// An independent generator.
    #[track_caller]
    pub fn split(&mut self) -> Self {
        let (_site, fusion) = (SiteGuard::caller(), Fusion::open_remembering());
        let key = join(self.advance());
        fusion.close_all();
        Self { key, shared: self.shared }
    }

    /// An independent generator whose draws are the same on all devices.
    #[track_caller]
    pub fn shared(&mut self) -> Self {
        Self { shared: true, ..self.split() }
    }

    /// f32 values that are uniform in `[0, 1)`.
    #[track_caller]
    pub fn uniform(&mut self, shape: impl AsRef<[usize]>) -> Tensor {
        self.draw("uniform", shape.as_ref(), |unit| unit)
    }

    /// f32 values from the standard normal distribution.
    #[track_caller]
    pub fn normal(&mut self, shape: impl AsRef<[usize]>) -> Tensor {
        // The interval is open at -1, where the inverse is infinite.
        let centered = |unit: Tensor| unit * Fixed(2) + Fixed((-1f32).next_up());
        self.draw("normal", shape.as_ref(), |unit| {
            centered(unit).erf_inv() * Fixed(std::f32::consts::SQRT_2)
        })
    }

    /// Applies `shaper` to uniform values in `[0, 1)`.
    #[track_caller]
    fn draw(
        &mut self,
        name: &str,
        shape: &[usize],
        shaper: impl FnOnce(Tensor) -> Tensor,
    ) -> Tensor {
        let ty = Type::new(DType::F32, shape);
        ty.check_limits().or_panic(name);
        let (_site, fusion) = (SiteGuard::caller(), Fusion::open_remembering());
        let values = {
            let mut key = self.advance();
            if let Some(index) = ops::replica_index().filter(|_| !self.shared) {
                key = threefry(&key, [zero(), index.cast(DType::U32)]);
            }
            let [high, low] = threefry(&key, counters(ty.len()));
            // 23 bits fill the mantissa.
            let unit = (high ^ low).shift_right(9).cast(DType::F32) * Fixed(f32::EPSILON);
            shaper(unit).reshaped(shape)
        };
        fusion.close_all();
        values
    }

    /// Moves on to the next key, and returns one to draw from.
    fn advance(&mut self) -> Words {
        let both = threefry(&[0, 1].map(|at| word(&self.key, at)), counters(2));
        let [next, drawn] = [0, 1].map(|at| both.each_ref().map(|words| word(words, at)));
        self.key = join(next);
        drawn
    }
}

fn zero() -> Tensor {
    ops::constant(Scalar::zero(DType::U32))
}

fn word(words: &Tensor, at: usize) -> Tensor {
    words.slice_along(0, at..at + 1).reshaped(&[])
}

fn join(words: Words) -> Tensor {
    Tensor::concat(&words.map(|word| word.reshaped(&[1])), 0)
}

/// The 64-bit numbers below `len`.
fn counters(len: usize) -> Words {
    if u32::try_from(len).is_ok() {
        return [zero(), ops::iota(DType::U32, &[len], 0)];
    }
    let wide = ops::iota(DType::U64, &[len], 0);
    [wide.shift_right(32), wide].map(|word| word.cast(DType::U32))
}

/// Twenty rounds, as in Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
fn threefry(key: &Words, block: Words) -> Words {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    const PARITY: u32 = 0x1BD1_1BDA;
    let schedule = [key[0].clone(), key[1].clone(), &key[0] ^ &key[1] ^ Fixed(PARITY)];
    let [mut a, mut b] = [&block[0] + &key[0], &block[1] + &key[1]];
    for group in 1..=5 {
        for bits in ROTATIONS[(group - 1) % 2] {
            a += &b;
            b = (b.shift_left(bits) | b.shift_right(32 - bits)) ^ &a;
        }
        a += &schedule[group % 3];
        b += &schedule[(group + 1) % 3] + Fixed(group as u32);
    }
    [a, b]
}
