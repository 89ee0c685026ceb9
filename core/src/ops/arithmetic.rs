//! The operators `+`, `-`, `*` and `/`, and negation.

use super::operand::operator;
use crate::Tensor;
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind};
use crate::shape::Type;

// With f32 on the left too, Rust could not tell the type of `(0.5 * x)` in time for a method call.
operator!(Add::add, AddAssign::add_assign, Arithmetic::Add, i32, f64);
operator!(Sub::sub, SubAssign::sub_assign, Arithmetic::Subtract, i32, f64);
operator!(Mul::mul, MulAssign::mul_assign, Arithmetic::Multiply, i32, f64);
operator!(Div::div, DivAssign::div_assign, Arithmetic::Divide, i32, f64);

impl std::ops::Neg for &Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        bind(Arithmetic::Negate, &[self])
    }
}

impl std::ops::Neg for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn neg(self) -> Tensor {
        -&self
    }
}

/// The sum of two tangents or cotangents, where `None` is zero.
pub(crate) fn add_tangents(a: Option<Tensor>, b: Option<Tensor>) -> Option<Tensor> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Negate,
}

impl Primitive for Arithmetic {
    fn name(&self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
            Self::Divide => "divide",
            Self::Negate => "negate",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let ty = inputs[0];
        // NumPy divides integers exactly and Rust rounds the quotient, so neither is assumed.
        if *self == Self::Divide {
            ty.check_float().map_err(|why| format!("{why}, or use floor_divide"))?;
        }
        ty.check_number().map(|()| ty.clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.count(result, 1);
        code.plain(&format!("stablehlo.{}", self.name()), inputs, result)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let (da, db) = (tangents[0].clone(), tangents.get(1).cloned().flatten());
        match self {
            Self::Add => add_tangents(da, db),
            Self::Subtract => add_tangents(da, db.map(|db| -db)),
            Self::Multiply => {
                add_tangents(da.map(|da| da * &inputs[1]), db.map(|db| &inputs[0] * db))
            }
            Self::Divide => {
                let b = &inputs[1];
                add_tangents(da.map(|da| da / b), db.map(|db| db * -(result / b)))
            }
            Self::Negate => da.map(|da| -da),
        }
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let (same, negated) = (|| cotangent.clone(), || -cotangent);
        match (self, inputs) {
            (Self::Add, [a, b]) => vec![a.cotangent(same), b.cotangent(same)],
            (Self::Subtract, [a, b]) => vec![a.cotangent(same), b.cotangent(negated)],
            (Self::Multiply, [Input::Known(a), _]) => vec![None, Some(*a * cotangent)],
            (Self::Multiply, [_, Input::Known(b)]) => vec![Some(cotangent * b), None],
            (Self::Divide, [_, Input::Known(b)]) => vec![Some(cotangent / b), None],
            (Self::Negate, _) => vec![Some(negated())],
            _ => crate::graph::nonlinear(self.name()),
        }
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(*self)
    }
}
