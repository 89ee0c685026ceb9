//! Comparisons, and choosing by their result.

use super::operand::{Fixed, binary, elementwise, pair};
use crate::error::{OrPanic, ensure};
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, nonlinear};
use crate::shape::Type;
use crate::{DType, Operand, Tensor};

macro_rules! comparisons {
    ($($name:ident: $symbol:literal, $direction:literal;)*) => {
        impl Tensor {$(
            #[doc = concat!("`self ", $symbol, " other` for each element, with broadcasting.")]
            #[must_use]
            #[track_caller]
            pub fn $name(&self, other: impl Operand) -> Self {
                binary(Compare { name: stringify!($name), direction: $direction }, self, &other)
            }
        )*}
    };
}

comparisons! {
    equal: "==", "EQ";
    not_equal: "!=", "NE";
    less: "<", "LT";
    less_equal: "<=", "LE";
    greater: ">", "GT";
    greater_equal: ">=", "GE";
}

impl Tensor {
    /// `on_true` where this boolean tensor is true and `on_false` elsewhere, with broadcasting.
    /// NumPy calls it `where`. Two numbers give f32.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let x = Tensor::new([-1.0f32, 2.0]);
    /// assert_eq!(x.less(0).select(-&x, 0.0).to_vec::<f32>()?, [1.0, 0.0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn select(&self, on_true: impl Operand, on_false: impl Operand) -> Self {
        let [on_true, on_false] = pair(&on_true, &on_false).or_panic("select");
        elementwise(Select, &[self, &on_true, &on_false])
    }

    /// As [`Tensor::select`], where this tensor has the leading axes of `on_true`.
    #[track_caller]
    pub(crate) fn select_leading(&self, on_true: &Self, on_false: &Self) -> Self {
        self.broadcast_from_start(on_true.shape()).select(on_true, on_false)
    }
}

#[derive(Hash)]
pub(super) struct Compare {
    name: &'static str,
    direction: &'static str,
}

impl Primitive for Compare {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_dtype(DType::Bool))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], _: &Type) -> Ssa {
        code.compare(self.direction, inputs[0], inputs[1])
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        unreachable!("the result is not a float")
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name)
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { ..*self })
    }
}

#[derive(Hash)]
pub(super) struct Select;

impl Primitive for Select {
    fn name(&self) -> &'static str {
        "select"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let dtype = inputs[0].dtype;
        ensure!(dtype == DType::Bool, "the condition is {dtype}, not bool: compare it first");
        Ok(inputs[1].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain("stablehlo.select", inputs, result)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let [a, b] = [1, 2].map(|at| crate::autodiff::or_zeros(&tangents[at], result));
        Some(inputs[0].select(a, b))
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let Input::Known(condition) = inputs[0] else { nonlinear(self.name()) };
        vec![
            None,
            inputs[1].cotangent(|| condition.select(cotangent, Fixed(0))),
            inputs[2].cotangent(|| condition.select(Fixed(0), cotangent)),
        ]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self)
    }
}
