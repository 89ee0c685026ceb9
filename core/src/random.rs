//! Counter-based random numbers: Threefry-2x32, with the bits that JAX draws from the same key.

use std::ops::Range;

use crate::dtype::Scalar;
use crate::error::ensure;
use crate::graph::Mapped;
use crate::ops::{self, Fixed};
use crate::shape::Type;
use crate::transform::transform;
use crate::tree::{Walk, WalkMut};
use crate::{DType, Operand, Tensor, Tree};

/// A source of random tensors. It is a tree: keep it in the state that a step takes as `&mut`.
///
/// Each draw is JAX's `key, subkey = split(key)`, and then its draw from `subkey`. Floats are f32.
/// Devices with different parts of the batch draw different numbers, while the stored key stays
/// the same on all.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut rng = Rng::new(0);
/// let (a, b) = (rng.normal([2, 3]), rng.normal([2, 3]));
/// assert_ne!(a.to_vec::<f32>()?, b.to_vec::<f32>()?);
/// assert_eq!(a.to_vec::<f32>()?, Rng::new(0).normal([2, 3]).to_vec::<f32>()?);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rng {
    key: Tensor,
    shared: bool,
}

impl Tree for Rng {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.key(&self.key);
        walk.child(&"shared", &self.shared);
    }

    fn visit_mut(&mut self, walk: &mut WalkMut) {
        self.key.visit_mut(walk);
    }

    fn duplicate(&self) -> Self {
        self.clone()
    }
}

impl Rng {
    /// The generator of a seed.
    #[track_caller]
    pub fn new(seed: u64) -> Self {
        Self { key: Tensor::new([(seed >> 32) as u32, seed as u32]), shared: false }
    }

    /// An independent generator.
    #[track_caller]
    pub fn split(&mut self) -> Self {
        transform("split", || {
            let [next, key] = derived(self.key()?);
            self.key = next;
            Ok(Self { key, shared: self.shared })
        })
    }

    /// An independent generator whose draws are the same on all devices.
    #[track_caller]
    pub fn shared(&mut self) -> Self {
        Self { shared: true, ..self.split() }
    }

    /// The generator for `data`, an integer scalar such as a step's number, of which the low 32
    /// bits count. This one stays as it is.
    ///
    /// As in JAX, `split` gives the generator for 1 and goes on with that for 0, so do not both
    /// fold into a generator and draw from it.
    #[track_caller]
    #[must_use]
    pub fn fold_in(&self, data: impl Operand) -> Self {
        transform("fold_in", || {
            let data = data.to_tensor(DType::I64)?;
            data.ty().check_integer()?;
            ensure!(data.ndim() == 0, "the data is {}, not a scalar", data.ty());
            Ok(Self { key: ops::fold_in(self.key()?, &data.cast(DType::U32)), ..*self })
        })
    }

    /// u32 values whose bits are all random.
    #[track_caller]
    pub fn bits(&mut self, shape: impl AsRef<[usize]>) -> Tensor {
        self.draw("bits", shape.as_ref(), |key| Ok(bits(key, shape.as_ref())))
    }

    /// Values that are uniform in `[0, 1)`.
    #[track_caller]
    pub fn uniform(&mut self, shape: impl AsRef<[usize]>) -> Tensor {
        self.draw("uniform", shape.as_ref(), |key| Ok(unit(key, shape.as_ref())))
    }

    /// Values from the standard normal distribution.
    #[track_caller]
    pub fn normal(&mut self, shape: impl AsRef<[usize]>) -> Tensor {
        self.draw("normal", shape.as_ref(), |key| {
            // The interval is open at -1, where the inverse is infinite.
            Ok(quantile(unit(key, shape.as_ref()) * Fixed(2) + Fixed((-1f32).next_up())))
        })
    }

    /// Values from the standard normal distribution that lie strictly inside `range`. It must
    /// reach within 5 of 0, since f32 cannot resolve the tails beyond.
    #[track_caller]
    pub fn truncated_normal(&mut self, shape: impl AsRef<[usize]>, range: Range<f32>) -> Tensor {
        self.draw("truncated_normal", shape.as_ref(), |key| {
            let (least, most) = (range.start.next_up(), range.end.next_down());
            let is_valid = least <= most && least < 5.0 && most > -5.0;
            ensure!(is_valid, "the range {range:?} is empty, or does not reach within 5 of 0");
            let [low, high] = [range.start, range.end]
                .map(|bound| (Tensor::from(bound) / Fixed(std::f32::consts::SQRT_2)).erf());
            let level = unit(key, shape.as_ref()) * (high - &low) + low;
            let open = 1f32.next_down();
            Ok(quantile(level.clip(Fixed(-open), Fixed(open))).clip(least, most))
        })
    }

    /// Booleans that are true with `probability`, a number or floats that broadcast to `shape`.
    #[track_caller]
    pub fn bernoulli(&mut self, shape: impl AsRef<[usize]>, probability: impl Operand) -> Tensor {
        let shape = shape.as_ref();
        self.draw("bernoulli", shape, |key| {
            let probability = probability.to_tensor(DType::F32)?;
            let ty = probability.ty();
            ty.check_float()?;
            ensure!(ty.broadcasts_to(shape), "cannot broadcast the probability {ty} to {shape:?}");
            let wrong = probability
                .host_floats()
                .and_then(|mut all| all.find(|p| !(0.0..=1.0).contains(p)));
            wrong.map_or(Ok(()), |wrong| Err(format!("{wrong} is not a probability")))?;
            Ok(unit(key, shape).less(probability.cast(DType::F32)))
        })
    }

    /// i32 values that are uniform in `range`.
    #[track_caller]
    pub fn integers(&mut self, shape: impl AsRef<[usize]>, range: Range<i32>) -> Tensor {
        self.draw("integers", shape.as_ref(), |key| {
            ensure!(!range.is_empty(), "the range {range:?} is empty");
            let [high, low] = derived(key).map(|key| bits(&key, shape.as_ref()).cast(DType::U64));
            // The remainder of 64 bits has no bias that could be measured.
            let offset = ((high << Fixed(32)) | low).remainder(range.end.abs_diff(range.start));
            Ok(offset.cast(DType::I32) + range.start)
        })
    }

    /// An i32 class for each vector along the last axis of `logits`, with the probabilities that
    /// `softmax` gives.
    #[track_caller]
    pub fn categorical(&mut self, logits: &Tensor) -> Tensor {
        self.draw("categorical", logits.shape(), |key| {
            let ty = logits.ty();
            ty.check_float()?;
            ensure!(ty.shape.last() > Some(&0), "the logits {ty} need a last axis of classes");
            let level = unit(key, logits.shape()).maximum(Fixed(f32::MIN_POSITIVE));
            let (gumbel, dtype) = (-(-level.log()).log(), ty.dtype.accumulator());
            Ok((logits.cast(dtype) + gumbel.cast(dtype)).argmax(-1))
        })
    }

    /// The i32 values `0..len` in a random order. To shuffle a tensor, [take](Tensor::take) them.
    #[track_caller]
    pub fn permutation(&mut self, len: usize) -> Tensor {
        self.draw("permutation", &[len], |key| {
            ensure!(i32::try_from(len).is_ok(), "{len} is out of the range of i32");
            // Enough rounds that equal sort keys in all of them are very unlikely.
            let rounds = (3.0 * (len.max(1) as f64).ln() / f64::from(u32::MAX).ln()).ceil();
            let (mut order, mut key) = (Tensor::arange(len), key.clone());
            for _ in 0..rounds as usize {
                let [next, drawn] = derived(&key);
                (order, key) = (order.take(&bits(&drawn, &[len]).argsort(0), 0), next);
            }
            Ok(order)
        })
    }

    /// Moves on, and gives `sampler` this device's key. A mistake leaves the generator as it was.
    #[track_caller]
    fn draw(
        &mut self,
        name: &str,
        shape: &[usize],
        sampler: impl FnOnce(&Tensor) -> Result<Tensor, String>,
    ) -> Tensor {
        transform(name, || {
            Type::new(DType::U64, shape).check_limits()?;
            let [next, mut key] = derived(self.key()?);
            if let Some(index) = ops::batch_index().filter(|_| !self.shared) {
                key = ops::fold_in(&key, &index.cast(DType::U32));
            }
            sampler(&key).inspect(|_| self.key = next)
        })
    }

    fn key(&self) -> Result<&Tensor, String> {
        let ty = self.key.ty();
        ensure!(
            ty.fits(&Type::new(DType::U32, &[2])),
            "the Rng's key has become {ty}: keep it out of map_tensors, and use a stack of \
             generators inside vmap or scan"
        );
        self.key.check_not_escaped().map(|()| &self.key)
    }
}

/// The key to go on with, and `count` keys for `vmap`: JAX's `split(subkey, count)`.
pub(crate) fn split_key(key: &Tensor, count: usize) -> (Tensor, Tensor) {
    let [next, drawn] = derived(key);
    let keys = Mapped::shared(drawn).for_each(count);
    (next, ops::fold_in(&keys, &ops::iota(DType::U32, &[count], 0)))
}

/// JAX's `split(key)`.
fn derived(key: &Tensor) -> [Tensor; 2] {
    [0u32, 1].map(|index| ops::fold_in(key, &ops::constant(Scalar::of(index))))
}

fn bits(key: &Tensor, shape: &[usize]) -> Tensor {
    ops::random_bits(key, shape.iter().product()).reshaped(shape)
}

/// Uniform values in `[0, 1)`, whose 23 bits fill the mantissa.
fn unit(key: &Tensor, shape: &[usize]) -> Tensor {
    (bits(key, shape) >> Fixed(9)).cast(DType::F32) * Fixed(f32::EPSILON)
}

/// The normal value for a level in `(-1, 1)`.
fn quantile(level: Tensor) -> Tensor {
    level.erf_inv() * Fixed(std::f32::consts::SQRT_2)
}
