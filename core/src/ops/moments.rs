//! Means and variances along the middle axis of `[outer, len, inner]`, and the rescaling by them
//! that batch norm and group norm do. Their gradients take as few sums as can be.

use std::sync::Arc;

use gradlo_kernels::{Terms, sum};
use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::operand::Fixed;
use super::reduce::{Reduction, is_long_sum};
use crate::autodiff::{Backward, Pull, Tangents};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, apply, bind};
use crate::shape::Type;
use crate::{KernelCall, Tensor};

/// The `[outer, inner]` means and variances of f32 or f64 `[outer, len, inner]`.
#[track_caller]
pub fn moments(x: &Tensor) -> [Tensor; 2] {
    let both = apply(Arc::new(Whole(Along::Moments)), &[x]);
    [both[0].clone(), both[1].clone()]
}

/// `(x − centre) · gain + bias` of `[outer, len, inner]`, from three tensors that broadcast to
/// `[outer, inner]`.
#[track_caller]
pub fn rescaled(x: &Tensor, others: [&Tensor; 3]) -> Tensor {
    let [centre, gain, bias] = others.map(|other| other.broadcast_to([x.shape()[0], x.shape()[2]]));
    bind(Whole(Along::Rescale), &[x, &centre, &gain, &bias])
}

#[derive(Clone, Copy, Hash, PartialEq)]
enum Along {
    Moments,
    Rescale,
    /// The sums of `(x − centre) · factor`.
    Products,
}

fn total(x: &Tensor) -> Tensor {
    x.reduce(Reduction::Sum, &[1])
}

fn sizes(call: &KernelCall) -> [usize; 3] {
    call.shape(0).try_into().expect("it has three axes")
}

fn run_moments((): &(), call: &mut KernelCall) {
    let (x, sizes, [mean, variance]) =
        (call.input(0), sizes(call), [(); 2].map(|()| call.output::<f32>()));
    let average = |out: &mut [f32], terms| {
        sum(out, terms, sizes, call.threads());
        out.iter_mut().for_each(|sum| *sum /= sizes[1] as f32);
    };
    average(mean, Terms::Plain(x));
    average(variance, Terms::Squares(x, mean));
}

impl Composite for Along {
    fn name(&self) -> &'static str {
        ["mean and variance", "rescaling", "rescaling, gradient"][*self as usize]
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let (x, sums) =
            (inputs[0], inputs[0].with_shape(&[inputs[0].shape[0], inputs[0].shape[2]]));
        Ok(match self {
            Self::Moments => smallvec![sums; 2],
            Self::Rescale => smallvec![x.clone()],
            Self::Products => smallvec![sums],
        })
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let (x, count) = (&inputs[0], inputs[0].shape()[1] as u64);
        let each = |at: usize| inputs[at].expanded(1);
        match self {
            Self::Moments => {
                let mean = total(x) / Fixed(count);
                let variance = total(&(x - mean.expanded(1)).square()) / Fixed(count);
                smallvec![mean, variance]
            }
            Self::Rescale => smallvec![(x - each(1)) * each(2) + each(3)],
            Self::Products => smallvec![total(&((x - each(1)) * &inputs[2]))],
        }
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        (*self != Self::Products).then(|| Arc::new(*self) as _)
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        Some(batch.merged(Whole(*self)))
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let run = match self {
            _ if !is_long_sum(inputs[0].ty.shape[..].try_into().ok()?) => return None,
            Self::Rescale => return None,
            Self::Moments => run_moments,
            Self::Products => |(): &(), call: &mut KernelCall| {
                let terms = Terms::Products(call.input(0), call.input(1), call.input(2));
                sum(call.output(), terms, sizes(call), call.threads());
            },
        };
        code.counted(4 * inputs[0].ty.len(), |code| {
            code.float_kernel(self.name(), (), inputs, results, run)
        })
    }
}

impl Backward for Along {
    fn cotangents(&self, &Pull { inputs, results, cotangents, .. }: &Pull) -> Tangents {
        let x = &inputs[0];
        if *self == Self::Moments {
            // The distances from the mean add up to zero, so the variance does not depend on it.
            let each = |at: usize| {
                Some((cotangents[at].as_ref()? / Fixed(x.shape()[1] as u64)).expanded(1))
            };
            let of_variance =
                each(1).map(|share| (x - results[0].expanded(1)) * (share * Fixed(2)));
            return vec![
                super::add_tangents(each(0), of_variance).map(|dx| dx.broadcast_to(x.shape())),
            ];
        }
        let (dy, gain) =
            (cotangents[0].as_ref().expect("a node without cotangents is skipped"), &inputs[2]);
        let (of_gain, of_bias) = (bind(Whole(Self::Products), &[x, &inputs[1], dy]), total(dy));
        [dy * gain.expanded(1), -(&of_bias * gain), of_gain, of_bias].map(Some).into()
    }
}
