//! Changing the dtype.

use crate::graph::{Input, Lowering, Primitive, Ssa, bind};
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
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { bind(Cast(dtype), &[self]) }
    }

    /// Floats as they are, and anything else as f32.
    #[track_caller]
    pub(super) fn to_float(&self) -> Self {
        self.cast(if self.dtype().is_float() { self.dtype() } else { DType::F32 })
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
struct Cast(DType);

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
}
