//! Counter-based random numbers: Threefry-2x32, with the bits that JAX draws from the same key.

use crate::dtype::Scalar;
use crate::error::OrPanic;
use crate::graph::{Fusion, SiteGuard};
use crate::ops::{self, Fixed};
use crate::shape::Type;
use crate::tree::{Walk, WalkMut};
use crate::{DType, Tensor, Tree};

/// A source of random tensors. It is a tree: keep it in the state that a step takes as `&mut`.
///
/// Each draw is JAX's `key, subkey = split(key)`, and then its draw from `subkey`. Inside
/// `replicate` or `pmap` each device draws other numbers, while the stored key stays the same on
/// all.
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
        let (_site, fusion) = (SiteGuard::caller(), Fusion::open_remembering());
        let key = self.advance();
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
                key = ops::fold_in(&key, &index.cast(DType::U32));
            }
            // 23 bits fill the mantissa.
            let unit = ops::random_bits(&key, ty.len()).shift_right(9).cast(DType::F32)
                * Fixed(f32::EPSILON);
            shaper(unit).reshaped(shape)
        };
        fusion.close_all();
        values
    }

    /// Moves on to the next key, and returns one to draw from.
    #[track_caller]
    fn advance(&mut self) -> Tensor {
        let ty = self.key.ty();
        assert!(
            ty.fits(&Type::new(DType::U32, &[2])),
            "Rng: its key has become {ty}: keep it out of map_tensors"
        );
        let [zero, one] = [0u32, 1].map(|index| ops::constant(Scalar::of(index)));
        let drawn = ops::fold_in(&self.key, &one);
        self.key = ops::fold_in(&self.key, &zero);
        drawn
    }
}
