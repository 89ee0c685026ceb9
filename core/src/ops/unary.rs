//! Functions of one number, applied to each element.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use super::function::Computed::{As, By};
use super::function::Function;
use super::operand::Fixed;
use crate::error::OrPanic;
use crate::graph::{bind, fused};
use crate::shape::Type;
use crate::{DType, Tensor};

/// Each row gives a method, the check of its input, how it is computed, and its tangent from that
/// of the input, the input and the result. `None` is zero.
macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident: $check:ident, $computed:expr,
        |$dx:pat_param, $x:pat_param, $y:pat_param| $tangent:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[must_use]
            #[track_caller]
            pub fn $name(&self) -> Self {
                let function = Function {
                    name: stringify!($name),
                    check: Type::$check,
                    computed: $computed,
                    tangents: &[|$dx, inputs, $y| {
                        let $x = &inputs[0];
                        $tangent.into()
                    }],
                };
                bind(function, &[self])
            }
        )*}
    };
}

functions! {
    /// eˣ of each element.
    exp: check_float, By("stablehlo.exponential"), |dx, _, y| dx * y;
    /// eˣ − 1 of each element, which stays exact near 0.
    expm1: check_float, By("stablehlo.exponential_minus_one"), |dx, x, _| dx * x.exp();
    /// The natural logarithm of each element.
    log: check_float, By("stablehlo.log"), |dx, x, _| dx / x;
    /// log(1 + x) of each element, which stays exact near 0.
    log1p: check_float, By("stablehlo.log_plus_one"), |dx, x, _| dx / (x + Fixed(1));
    /// The logarithm to base 2 of each element.
    log2: check_float, As(|x| x[0].log() / Fixed(LN_2)), |dx, x, _| dx / (x * Fixed(LN_2));
    /// The logarithm to base 10 of each element.
    log10: check_float, As(|x| x[0].log() / Fixed(LN_10)), |dx, x, _| dx / (x * Fixed(LN_10));
    /// The square root of each element.
    sqrt: check_float, By("stablehlo.sqrt"), |dx, _, y| dx / (y + y);
    /// 1 / √x of each element.
    rsqrt: check_float, By("stablehlo.rsqrt"), |dx, x, y| dx * (y / x * Fixed(-0.5));
    /// 1 / x of each element.
    reciprocal: check_float, As(|x| x[0].ones_like() / &x[0]), |dx, _, y| dx * -(y * y);
    /// x² of each element.
    square: check_number, As(|x| &x[0] * &x[0]), |dx, x, _| dx * (x + x);
    /// The sine of each element.
    sin: check_float, By("stablehlo.sine"), |dx, x, _| dx * x.cos();
    /// The cosine of each element.
    cos: check_float, By("stablehlo.cosine"), |dx, x, _| dx * -x.sin();
    /// The tangent of each element.
    tan: check_float, By("stablehlo.tan"), |dx, _, y| dx * (y * y + Fixed(1));
    /// The inverse sine of each element.
    asin: check_float, By("chlo.asin"), |dx, x, _| dx * one_minus_square(x).rsqrt();
    /// The inverse cosine of each element.
    acos: check_float, By("chlo.acos"), |dx, x, _| dx * -one_minus_square(x).rsqrt();
    /// The inverse tangent of each element.
    atan: check_float, By("chlo.atan"), |dx, x, _| dx / (x * x + Fixed(1));
    /// The hyperbolic sine of each element.
    sinh: check_float, By("chlo.sinh"), |dx, x, _| dx * x.cosh();
    /// The hyperbolic cosine of each element.
    cosh: check_float, By("chlo.cosh"), |dx, x, _| dx * x.sinh();
    /// The hyperbolic tangent of each element.
    tanh: check_float, By("stablehlo.tanh"), |dx, _, y| dx * one_minus_square(y);
    /// The inverse hyperbolic sine of each element.
    asinh: check_float, By("chlo.asinh"), |dx, x, _| dx * (x * x + Fixed(1)).rsqrt();
    /// The inverse hyperbolic cosine of each element.
    acosh: check_float, By("chlo.acosh"), |dx, x, _| dx * (-one_minus_square(x)).rsqrt();
    /// The inverse hyperbolic tangent of each element.
    atanh: check_float, By("chlo.atanh"), |dx, x, _| dx / one_minus_square(x);
    /// 1 / (1 + e⁻ˣ) of each element.
    sigmoid: check_float, By("stablehlo.logistic"), |dx, _, y| dx * (y * (-y + Fixed(1)));
    /// The error function of each element.
    erf: check_float, By("chlo.erf"), |dx, x, _| dx * ((-(x * x)).exp() * Fixed(FRAC_2_SQRT_PI));
    /// The inverse of the error function of each element.
    erf_inv: check_float, By("chlo.erf_inv"),
        |dx, _, y| dx * ((y * y).exp() / Fixed(FRAC_2_SQRT_PI));
    /// The magnitude of each element. The derivative at 0 is 1, as in JAX.
    abs: check_number, As(|x| by_kind(x, "stablehlo.abs", Tensor::clone)),
        |dx, x, _| x.greater_equal(Fixed(0)).select(dx, -dx);
    /// −1, 0 or 1 for each element. NaN stays NaN.
    sign: check_number, As(|x| by_kind(x, "stablehlo.sign", |x| x.minimum(Fixed(1)))),
        |_, _, _| None;
    /// Each element rounded down.
    floor: check_number, As(|x| rounded(x, "stablehlo.floor")), |_, _, _| None;
    /// Each element rounded up.
    ceil: check_number, As(|x| rounded(x, "stablehlo.ceil")), |_, _, _| None;
    /// Each element rounded to the nearest integer, and a half to the even one.
    round: check_number, As(|x| rounded(x, "stablehlo.round_nearest_even")), |_, _, _| None;
    /// Each element rounded toward zero.
    trunc: check_number, As(|x| x[0].less(Fixed(0)).select(x[0].ceil(), x[0].floor())),
        |_, _, _| None;
}

fn one_minus_square(x: &Tensor) -> Tensor {
    (x + Fixed(1)) * (-x + Fixed(1))
}

/// An MLIR operation as it is, for a definition.
pub(super) fn raw(operation: &'static str, inputs: &[&Tensor]) -> Tensor {
    let check = super::function::any_dtype;
    bind(Function { name: operation, check, computed: By(operation), tangents: &[] }, inputs)
}

/// StableHLO has these operations for all numbers but unsigned ones.
fn by_kind(x: &[Tensor], operation: &'static str, unsigned: fn(&Tensor) -> Tensor) -> Tensor {
    if x[0].dtype().is_unsigned() { unsigned(&x[0]) } else { raw(operation, &[&x[0]]) }
}

fn rounded(x: &[Tensor], operation: &'static str) -> Tensor {
    if x[0].dtype().is_float() { raw(operation, &[&x[0]]) } else { x[0].clone() }
}

impl Tensor {
    /// Each element to an integer power, by multiplications. A negative power needs floats.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::new([-2, 3]).powi(3).to_vec::<i32>()?, [-8, 27]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn powi(&self, exponent: i32) -> Self {
        let check = if exponent < 0 { Type::check_float } else { Type::check_number };
        check(self.ty()).or_panic("powi");
        fused!({
            let bits = exponent.unsigned_abs();
            let base = self.widened_float();
            let base = if exponent < 0 { base.reciprocal() } else { base };
            let mut power = if bits == 0 { base.ones_like() } else { base.clone() };
            for bit in (0..bits.checked_ilog2().unwrap_or(0)).rev() {
                power = if bits >> bit & 1 == 1 { power.square() * &base } else { power.square() };
            }
            power.cast(self.dtype())
        })
    }

    /// Whether each element is NaN.
    #[must_use]
    #[track_caller]
    pub fn is_nan(&self) -> Self {
        self.not_equal(self)
    }

    /// Whether each element is infinite.
    #[must_use]
    #[track_caller]
    pub fn is_infinite(&self) -> Self {
        fused!(self.to_float().abs().equal(Fixed(f64::INFINITY)))
    }

    /// Whether each element is neither infinite nor NaN.
    #[must_use]
    #[track_caller]
    pub fn is_finite(&self) -> Self {
        fused!(self.to_float().abs().less(Fixed(f64::INFINITY)))
    }

    /// Whether each element has its sign bit set, as negative numbers and −0 have.
    #[must_use]
    #[track_caller]
    pub fn signbit(&self) -> Self {
        self.ty().check_number().or_panic("signbit");
        fused!(
            match self.dtype() {
                DType::F16 | DType::Bf16 => self.reinterpreted(DType::I16),
                DType::F32 => self.reinterpreted(DType::I32),
                DType::F64 => self.reinterpreted(DType::I64),
                _ => self.clone(),
            }
            .less(Fixed(0))
        )
    }
}
