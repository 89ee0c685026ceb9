//! The rectifier, and the gate that is its derivative. Both fuse into the kernel before them.

use crate::Tensor;
use crate::dtype::Scalar;
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, nonlinear};
use crate::shape::Type;

impl Tensor {
    /// max(x, 0) of each float. NaN stays NaN, and the derivative at 0 is 0.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([-1.0f32, 2.0]).relu().to_vec::<f32>()?, [0.0, 2.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn relu(&self) -> Self {
        bind(Relu, &[self])
    }

    /// This tensor where `gate` is positive, and zero elsewhere.
    pub(super) fn gated(&self, gate: &Self) -> Self {
        bind(Gate, &[self, gate])
    }
}

#[derive(Hash)]
pub(super) struct Relu;

impl Primitive for Relu {
    fn name(&self) -> &'static str {
        "relu"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        inputs[0].check_float().map(|()| inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let zero = code.constant(Scalar::zero(result.dtype), &result.shape);
        code.plain("stablehlo.maximum", &[inputs[0], &zero], result)
    }

    /// The gate is the result and not the input, which then need not be kept or even written.
    fn jvp(&self, _: &[Tensor], result: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.gated(result))
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self)
    }
}

#[derive(Hash)]
pub(super) struct Gate;

impl Primitive for Gate {
    fn name(&self) -> &'static str {
        "gate"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let zero = code.constant(Scalar::zero(result.dtype), &result.shape);
        let open = code.compare("GT", inputs[1], &zero);
        code.plain("stablehlo.select", &[&open, inputs[0], &zero], result)
    }

    fn jvp(&self, inputs: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.gated(&inputs[1]))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(gate) = inputs[1] else { nonlinear(self.name()) };
        vec![Some(cotangent.gated(gate)), None]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self)
    }
}
