//! Functions of two numbers, applied to each pair of elements.

use super::function::Computed::{As, By};
use super::function::{Function, any_dtype};
use super::operand::{Fixed, binary};
use super::unary::raw;
use crate::graph::fused;
use crate::shape::Type;
use crate::{Operand, Tensor};

/// Each row gives a method, the check of its inputs, how it is computed, and each input's share of
/// the tangent, from that input's tangent, the inputs and the result. `None` is zero.
macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($other:ident): $check:expr, $computed:expr,
        $(|$d:pat_param, $a:pat_param, $b:pat_param, $y:pat_param| $tangent:expr),*;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[must_use]
            #[track_caller]
            pub fn $name(&self, $other: impl Operand) -> Self {
                let function = Function {
                    name: stringify!($name),
                    check: $check,
                    computed: $computed,
                    tangents: &[$(|$d, inputs, $y| {
                        let ($a, $b) = (&inputs[0], &inputs[1]);
                        $tangent.into()
                    }),*],
                };
                binary(function, self, &$other)
            }
        )*}
    };
}

functions! {
    /// The larger of each pair, or NaN if either is. A tie shares the gradient equally.
    maximum(other): any_dtype, By("stablehlo.maximum"),
        |da, a, b, y| da * share(a, b, y),
        |db, a, b, y| db * share(b, a, y);
    /// The smaller of each pair, or NaN if either is. A tie shares the gradient equally.
    minimum(other): any_dtype, By("stablehlo.minimum"),
        |da, a, b, y| da * share(a, b, y),
        |db, a, b, y| db * share(b, a, y);
    /// Each element to the power of `exponent`. For integers, a negative power is rounded toward
    /// zero. See also [`Tensor::powi`].
    pow(exponent): Type::check_number, As(power),
        |da, a, b, _| {
            let base = (a.equal(Fixed(0)) & b.equal(Fixed(0))).select(Fixed(1), a);
            da * (b * base.pow(b - Fixed(1)))
        },
        |db, a, _, y| db * (a.equal(Fixed(0)).select(Fixed(1), a).log() * y);
    /// The angle of each point whose y coordinate is in this tensor.
    atan2(x): Type::check_float, By("stablehlo.atan2"),
        |da, a, b, _| da * (b / (a * a + b * b)),
        |db, a, b, _| db * (-a / (a * a + b * b));
    /// √(a² + b²) of each pair, without overflow on the way. The derivatives at the origin are 0.
    hypot(other): Type::check_float, As(hypotenuse),
        |da, a, _, y| da * (a / y.equal(Fixed(0)).select(Fixed(1), y)),
        |db, _, b, y| db * (b / y.equal(Fixed(0)).select(Fixed(1), y));
    /// log(eᵃ + eᵇ) of each pair, without overflow on the way.
    logaddexp(other): Type::check_float, As(log_add_exp),
        |da, a, b, _| da * difference(a, b).sigmoid(),
        |db, a, b, _| db * difference(b, a).sigmoid();
    /// The magnitude of each element, with the sign of `sign`.
    copysign(sign): Type::check_float, As(|x| x[1].signbit().select(-x[0].abs(), x[0].abs())),
        |da, a, b, _| a.signbit().equal(b.signbit()).select(da, -da),
        |_, _, _, _| None;
    /// The next float after each element, on the way to `toward`.
    nextafter(toward): Type::check_float, By("chlo.next_after"),
        |da, _, _, _| da.clone(),
        |_, _, _, _| None;
    /// Each quotient rounded down, as Python's `//`. An integer divided by 0 gives an arbitrary
    /// value.
    floor_divide(divisor): Type::check_number, As(floor_divide),
        |_, _, _, _| None,
        |_, _, _, _| None;
    /// What [`Tensor::floor_divide`] leaves. As with Python's `%`, and unlike Rust's, it has the
    /// sign of the divisor.
    remainder(divisor): Type::check_number, As(remainder),
        |da, _, _, _| da.clone(),
        |db, a, b, _| db * -a.floor_divide(b);
}

/// 1 where only `a` is the result, ½ where both are, and else 0.
fn share(a: &Tensor, b: &Tensor, result: &Tensor) -> Tensor {
    let [a, b] = [a, b].map(|x| x.equal(result).cast(result.dtype()));
    a / (b + Fixed(1))
}

/// a − b, where equal infinities cancel.
fn difference(a: &Tensor, b: &Tensor) -> Tensor {
    (a.equal(b) & a.is_infinite()).select(Fixed(0), a - b)
}

fn log_add_exp(x: &[Tensor]) -> Tensor {
    x[0].maximum(&x[1]) + (-difference(&x[0], &x[1]).abs()).exp().log1p()
}

fn hypotenuse(x: &[Tensor]) -> Tensor {
    let (a, b) = (x[0].abs(), x[1].abs());
    let (long, short) = (a.maximum(&b), a.minimum(&b));
    let ratio = long.equal(Fixed(0)).select(Fixed(0), short / &long);
    let length = long * (ratio.square() + Fixed(1)).sqrt();
    (a.is_infinite() | b.is_infinite()).select(Fixed(f64::INFINITY), length)
}

/// XLA's own power of integers looks at only a few bits of the exponent.
fn power(x: &[Tensor]) -> Tensor {
    let [base, exponent] = [&x[0], &x[1]];
    if base.dtype().is_float() {
        return raw("stablehlo.power", &[base, exponent]);
    }
    let (mut square, mut product) = (base.clone(), base.ones_like());
    for bit in 0..8 * base.dtype().size() as u32 {
        let is_set = ((exponent >> Fixed(bit)) & Fixed(1)).equal(Fixed(1));
        (product, square) = (is_set.select(&product * &square, &product), square.square());
    }
    (exponent.less(Fixed(0)) & base.abs().not_equal(Fixed(1))).select(Fixed(0), product)
}

/// The remainder of the quotient that is rounded toward zero, and where that was upward.
fn truncated(x: &[Tensor]) -> (Tensor, Tensor) {
    let rest = raw("stablehlo.remainder", &[&x[0], &x[1]]);
    let signs_differ = rest.less(Fixed(0)).not_equal(x[1].less(Fixed(0)));
    (rest.clone(), signs_differ & rest.not_equal(Fixed(0)))
}

fn remainder(x: &[Tensor]) -> Tensor {
    let (rest, went_up) = truncated(x);
    went_up.select(&rest + &x[1], &rest)
}

fn floor_divide(x: &[Tensor]) -> Tensor {
    let (rest, went_up) = truncated(x);
    let whole = raw("stablehlo.divide", &[&(&x[0] - rest), &x[1]]);
    let quotient = went_up.select(&whole - Fixed(1), &whole).round();
    match quotient.dtype().is_float() {
        true => x[1].equal(Fixed(0)).select(&x[0] / &x[1], quotient),
        false => quotient,
    }
}

impl Tensor {
    /// Each element, raised to at least `min` and then lowered to at most `max`.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// assert_eq!(Tensor::arange(5).clip(1, 3).to_vec::<i32>()?, [1, 1, 2, 3, 3]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn clip(&self, min: impl Operand, max: impl Operand) -> Self {
        fused!(self.maximum(min).minimum(max))
    }
}
