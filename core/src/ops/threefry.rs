//! Random bits and derived keys as a composite, and its CPU kernel. A key is `u32[2]`.
//!
//! XLA takes several times as long to compile the rounds as all the rest of a draw.

use std::num::Wrapping;
use std::ops::{Add, BitXor};
use std::sync::Arc;

use gradlo_kernels::{Word, threefry};
use gradlo_pjrt::ffi::{Call, Handler};
use smallvec::smallvec;

use super::composite::{Backward, Composite, Whole};
use super::{constant, iota};
use crate::dtype::Scalar;
use crate::graph::{Lowering, Op, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::{DType, Tensor};

/// The key derived for a u32 scalar. JAX's `split` gives those for 0, 1 and so on.
#[track_caller]
pub(crate) fn fold_in(key: &Tensor, index: &Tensor) -> Tensor {
    bind(Whole(Threefry::FoldIn), &[key, index])
}

/// `len` random u32 values.
pub(crate) fn random_bits(key: &Tensor, len: usize) -> Tensor {
    bind(Whole(Threefry::Bits(len)), &[key])
}

#[derive(Hash, PartialEq)]
pub(super) enum Threefry {
    FoldIn,
    Bits(usize),
}

impl Composite for Threefry {
    fn name(&self) -> &'static str {
        "threefry"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[0].with_shape(&[if let Self::Bits(len) = *self { len } else { 2 }])])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let key = [0, 1].map(|at| Words(inputs[0].slice_along(0, at..at + 1)));
        let counters = match *self {
            Self::FoldIn => [Words::of(0), Words(inputs[1].clone())],
            Self::Bits(len) if u32::try_from(len).is_ok() => {
                [Words::of(0), Words(iota(DType::U32, &[len], 0))]
            }
            Self::Bits(len) => {
                let wide = iota(DType::U64, &[len], 0);
                [wide.shift_right(32), wide].map(|half| Words(half.cast(DType::U32)))
            }
        };
        let [Words(a), Words(b)] = threefry(key, counters);
        smallvec![if *self == Self::FoldIn { Tensor::concat([&a, &b], 0) } else { a ^ b }]
    }

    fn backward(&self) -> Option<&dyn Backward> {
        None
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let config = [
            ("fold_in", usize::from(*self == Self::FoldIn)),
            ("threads", code.target.kernel_threads?),
        ];
        Some(vec![code.kernel(Self::NAME, inputs, &config, &results[0])])
    }

    fn fuse(&self, _: &dyn Op) -> Option<Arc<dyn Op>> {
        None
    }
}

impl Handler for Threefry {
    const NAME: &'static str = "gradlo_threefry";

    fn run(mut call: Call<'_>) {
        let (out, key) = (call.output(), [0, 1].map(|at| call.input(0).1[at]));
        if call.attribute("fold_in") == 0 {
            return gradlo_kernels::random_bits(out, key, call.attribute("threads") as usize);
        }
        out.copy_from_slice(
            &threefry(key.map(Wrapping), [0, call.input(1).1[0]].map(Wrapping)).map(|word| word.0),
        );
    }
}

/// A u32 tensor, so that the definition and the kernel share the rounds.
#[derive(Clone)]
struct Words(Tensor);

impl Add for Words {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl BitXor for Words {
    type Output = Self;
    fn bitxor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

impl Word for Words {
    fn of(value: u32) -> Self {
        Self(constant(Scalar::of(value)))
    }

    fn rotated(self, bits: u32) -> Self {
        Self(self.0.shift_left(bits) | self.0.shift_right(32 - bits))
    }
}
