//! The operators `&`, `|`, `^` and `!` on booleans and integers, and `<<` and `>>` on integers.

use super::function::{Computed, Function};
use super::operand::operator;
use super::unary::raw;
use crate::Tensor;
use crate::error::ensure;
use crate::graph::bind;
use crate::shape::Type;

operator!(BitAnd::bitand, BitAndAssign::bitand_assign, logical("and", "stablehlo.and"),);
operator!(BitOr::bitor, BitOrAssign::bitor_assign, logical("or", "stablehlo.or"),);
operator!(BitXor::bitxor, BitXorAssign::bitxor_assign, logical("xor", "stablehlo.xor"),);
operator!(Shl::shl, ShlAssign::shl_assign, SHIFT_LEFT,);
operator!(Shr::shr, ShrAssign::shr_assign, SHIFT_RIGHT,);

impl std::ops::Not for &Tensor {
    type Output = Tensor;
    #[track_caller]
    fn not(self) -> Tensor {
        bind(logical("not", "stablehlo.not"), &[self])
    }
}

impl std::ops::Not for Tensor {
    type Output = Tensor;
    #[track_caller]
    fn not(self) -> Tensor {
        !&self
    }
}

fn logical(name: &'static str, operation: &'static str) -> Function {
    let check = |ty: &Type| {
        ensure!(!ty.dtype.is_float(), "needs booleans or integers, not {ty}");
        Ok(())
    };
    Function { name, check, computed: Computed::By(operation), tangents: &[] }
}

const SHIFT_LEFT: Function = Function {
    name: "shift_left",
    check: Type::check_integer,
    computed: Computed::By("stablehlo.shift_left"),
    tangents: &[],
};

/// It keeps the sign of a signed integer, as Rust's does.
const SHIFT_RIGHT: Function = Function {
    name: "shift_right",
    computed: Computed::As(|x| match x[0].dtype().is_unsigned() {
        true => raw("stablehlo.shift_right_logical", &[&x[0], &x[1]]),
        false => raw("stablehlo.shift_right_arithmetic", &[&x[0], &x[1]]),
    }),
    ..SHIFT_LEFT
};
