//! Layer norm and RMS norm along the last axis, as a composite.

use std::sync::Arc;

use smallvec::smallvec;

use super::composite::{Composite, Whole};
use super::gradient::{Gradient, Reversible, by_definition};
use super::operand::Fixed;
use crate::autodiff::{Backward, Pull, Tangents};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, bind};
use crate::shape::Type;
use crate::{KeepDims, KernelCall, Tensor};

/// `(x − mean) / √(variance + epsilon) · weight + bias` of floats along the last axis, in at least
/// f32. The settings are whether the mean is subtracted, and epsilon. Call it inside
/// `one_program!`.
#[track_caller]
pub fn normalized(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    (is_centred, epsilon): (bool, f64),
) -> Tensor {
    let wide = x.widened_float();
    let params: Vec<_> = [weight].into_iter().chain(bias).map(|x| x.cast(wide.dtype())).collect();
    for param in &params {
        assert!(
            param.ty().broadcasts_to(x.shape()),
            "a norm's parameter {} does not fit {}",
            param.ty(),
            x.ty()
        );
    }
    let op = Normalize { is_centred, epsilon: epsilon.to_bits(), has_bias: bias.is_some() };
    bind(Whole(op), &Vec::from_iter([&wide].into_iter().chain(&params))).cast(x.dtype())
}

/// As [`normalized`], where `mean` takes the means and keeps the axis.
#[track_caller]
pub fn normalized_by(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    (is_centred, epsilon): (bool, f64),
    mean: impl Fn(&Tensor) -> Tensor,
) -> Tensor {
    let wide = x.widened_float();
    let centred = if is_centred { &wide - mean(&wide) } else { wide };
    let y = &centred
        * (mean(&centred.square()) + Fixed(epsilon)).rsqrt()
        * weight.cast(centred.dtype());
    bias.iter().fold(y, |y, bias| y + bias.cast(centred.dtype())).cast(x.dtype())
}

#[derive(Clone, Copy, Hash)]
struct Normalize {
    is_centred: bool,
    /// The bits of an f64.
    epsilon: u64,
    has_bias: bool,
}

impl Normalize {
    /// Parameters that broadcast are left to the definition.
    fn has_kernel(&self, inputs: &[&Ssa]) -> bool {
        let fits =
            |param: &&Ssa| param.ty.rank() == 1 && inputs[0].ty.shape.ends_with(&param.ty.shape);
        inputs[1..2 + usize::from(self.has_bias)].iter().all(fits)
    }

    fn of<'a>(&self, call: &KernelCall<'a>) -> gradlo_kernels::Norm<'a> {
        let epsilon = f64::from_bits(self.epsilon) as f32;
        gradlo_kernels::Norm { is_centred: self.is_centred, epsilon, weight: call.input(1) }
    }
}

impl Composite for Normalize {
    fn name(&self) -> &'static str {
        if self.is_centred { "LayerNorm" } else { "RmsNorm" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![inputs[0].clone()])
    }

    fn define(&self, inputs: &[Tensor]) -> Tensors {
        let settings = (self.is_centred, f64::from_bits(self.epsilon));
        smallvec![normalized_by(&inputs[0], &inputs[1], inputs.get(2), settings, |x| x
            .mean_along(KeepDims(-1)))]
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        Some(Gradient::rule(*self, 2 + usize::from(self.has_bias)))
    }

    /// The examples are only more rows, if they share all else.
    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        let inputs: Vec<_> = batch.inputs.iter().map(|input| &input.tensor).collect();
        let stays_whole = batch.inputs[1..].iter().all(|input| !input.is_mapped);
        stays_whole.then(|| smallvec![bind(Whole(*self), &inputs)])
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        let flops = self.has_kernel(inputs).then(|| 7 * results[0].len())?;
        code.counted(flops, |code| {
            code.float_kernel(self.name(), *self, inputs, results, |norm, call| {
                let bias = norm.has_bias.then(|| call.input(2));
                norm.of(call).forward(call.output(), call.input(0), bias, call.threads());
            })
        })
    }
}

impl Reversible for Normalize {
    fn gradient(&self, pull: &Pull) -> Tangents {
        by_definition(self, pull)
    }

    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>> {
        let flops = self.has_kernel(inputs).then(|| 16 * results[0].len())?;
        let (name, inputs) =
            (format!("{}, gradient", self.name()), [inputs[0], inputs[1], inputs.last()?]);
        let types = [0, 1, 1].map(|at| results[at].clone());
        let mut made = code.counted(flops, |code| {
            code.float_kernel(&name, *self, &inputs, &types, |norm, call| {
                let outputs = [(); 3].map(|()| call.output());
                norm.of(call).backward(outputs, [call.input(0), call.input(2)], call.threads());
            })
        })?;
        made.truncate(results.len());
        Some(made)
    }

    fn batch_gradient(&self, _: &Batch, _: Whole<Gradient<Self>>) -> Option<Tensors> {
        None
    }
}
