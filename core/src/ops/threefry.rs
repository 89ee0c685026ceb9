//! Random bits and derived keys as a composite, and its CPU kernel. Keys are `u32[…, 2]`.
//!
//! XLA takes several times as long to compile the rounds as all the rest of a draw.

use std::num::Wrapping;
use std::ops::{Add, BitXor};
use std::sync::Arc;

use gradlo_kernels::{Word, threefry};
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::{Fixed, constant, iota};
use crate::autodiff::Backward;
use crate::dtype::Scalar;
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::{DType, KernelCall, Tensor};

/// The key derived from each key for a u32 beside it. JAX's `split` gives those for 0, 1 and so on.
#[track_caller]
pub(crate) fn fold_in(key: &Tensor, index: &Tensor) -> Tensor {
    bind(Whole(Threefry::FoldIn), &[key, index])
}

/// `len` random u32 values for each key.
pub(crate) fn random_bits(key: &Tensor, len: usize) -> Tensor {
    bind(Whole(Threefry::Bits(len)), &[key])
}

#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Threefry {
    FoldIn,
    Bits(usize),
}

impl Composite for Threefry {
    fn name(&self) -> &'static str {
        "threefry"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let len = if let Self::Bits(len) = *self { len } else { 2 };
        Ok(smallvec![inputs[0].resized(inputs[0].rank() - 1, len)])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let last = inputs[0].ndim() - 1;
        let key = [0, 1].map(|at| Words(inputs[0].cut(last, at..at + 1)));
        let counters = match *self {
            Self::FoldIn => [Words::of(0), Words(inputs[1].expanded(last))],
            Self::Bits(len) if u32::try_from(len).is_ok() => {
                [Words::of(0), Words(iota(DType::U32, &[len], 0))]
            }
            Self::Bits(len) => {
                let wide = iota(DType::U64, &[len], 0);
                [&wide >> Fixed(32), wide].map(|half| Words(half.cast(DType::U32)))
            }
        };
        let [Words(a), Words(b)] = threefry(key, counters);
        smallvec![if *self == Self::FoldIn { Tensor::concat([&a, &b], -1) } else { a ^ b }]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        None
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        Some(smallvec![batch.bind(Whole(*self))])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        code.target.has_kernels.then(|| code.kernel("threefry", *self, inputs, results, Self::run))
    }
}

impl Threefry {
    fn run(&self, call: &mut KernelCall) {
        let (out, (keys, _)) = (call.output::<u32>(), call.input::<u32>(0).as_chunks());
        let parts = out.chunks_mut(out.len() / keys.len()).zip(keys);
        if *self != Self::FoldIn {
            return parts
                .for_each(|(out, &key)| gradlo_kernels::random_bits(out, key, call.threads()));
        }
        for ((out, key), &index) in parts.zip(call.input(1)) {
            let words = threefry(key.map(Wrapping), [0, index].map(Wrapping));
            out.copy_from_slice(&words.map(|word| word.0));
        }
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
        Self((&self.0 << Fixed(bits)) | (&self.0 >> Fixed(32 - bits)))
    }
}
