//! The operators `&`, `|` and `^` on booleans and integers, and shifts.

use super::operand::{Fixed, binary, operator};
use crate::Tensor;
use crate::error::ensure;
use crate::graph::{Input, Lowering, Primitive, Ssa, nonlinear};
use crate::shape::Type;

operator!(BitAnd::bitand, BitAndAssign::bitand_assign, Bitwise("and"),);
operator!(BitOr::bitor, BitOrAssign::bitor_assign, Bitwise("or"),);
operator!(BitXor::bitxor, BitXorAssign::bitxor_assign, Bitwise("xor"),);

impl Tensor {
    pub(crate) fn shift_left(&self, bits: u32) -> Self {
        binary(Bitwise("shift_left"), self, &Fixed(bits))
    }

    /// Fills with zeros.
    pub(crate) fn shift_right(&self, bits: u32) -> Self {
        binary(Bitwise("shift_right_logical"), self, &Fixed(bits))
    }
}

/// The StableHLO operation of that name.
#[derive(Hash)]
struct Bitwise(&'static str);

impl Primitive for Bitwise {
    fn name(&self) -> &'static str {
        self.0
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        ensure!(!inputs[0].dtype.is_float(), "needs booleans or integers, not {}", inputs[0]);
        Ok(inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain(&format!("stablehlo.{}", self.0), inputs, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        unreachable!("the result is not a float")
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.0)
    }
}
