//! Changing the dtype, by value or bit for bit.

use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, nonlinear};
use crate::shape::Type;
use crate::{DType, Tensor};

impl Tensor {
    /// Converts each element, as Rust's `as` does: floats round toward zero and saturate when they
    /// become integers, and integers wrap. Anything but zero becomes `true`.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([1.9f32, -1.9]).cast(DType::I32).to_vec::<i32>()?, [1, -1]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { bind(Cast(dtype), &[self]) }
    }

    /// Floats as they are, and anything else as f32.
    #[track_caller]
    pub(super) fn to_float(&self) -> Self {
        self.cast(self.dtype().as_float())
    }

    /// f16 and bf16 as f32, and anything else as it is.
    #[track_caller]
    pub(crate) fn widened_float(&self) -> Self {
        self.cast(self.dtype().accumulator())
    }

    /// The bits of each element as another dtype of the same size. It has no derivative.
    #[track_caller]
    pub(super) fn reinterpreted(&self, dtype: DType) -> Self {
        bind(Reinterpret(dtype), &[self])
    }

    /// Booleans and narrow integers as 32-bit integers, so that their sums do not wrap.
    #[track_caller]
    pub(super) fn to_summable(&self) -> Self {
        self.cast(match self.dtype() {
            DType::Bool | DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            wide => wide,
        })
    }
}

#[derive(Hash)]
pub(super) struct Cast(DType);

impl Primitive for Cast {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_dtype(self.0))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain("stablehlo.convert", inputs, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.cast(self.0))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.cast(inputs[0].ty().dtype))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).cast(self.0)
    }
}

#[derive(Hash)]
struct Reinterpret(DType);

impl Primitive for Reinterpret {
    fn name(&self) -> &'static str {
        "reinterpret"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_dtype(self.0))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain("stablehlo.bitcast_convert", inputs, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        unreachable!("its input or its result is not a float")
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).reinterpreted(self.0)
    }
}
