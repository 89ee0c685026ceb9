//! Smooth functions of one float, applied to each element.

use std::hash::{Hash, Hasher};

use super::operand::Fixed;
use crate::Tensor;
use crate::graph::{Input, Lowering, Primitive, Ssa, bind, nonlinear};
use crate::shape::Type;

/// Each row gives a method, its operation, and the tangent from that of the input, the input and
/// the result.
macro_rules! functions {
    ($($(#[$doc:meta])* $visibility:vis $name:ident: $operation:literal, $tangent:expr;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            $visibility fn $name(&self) -> Self {
                let name = stringify!($name);
                bind(Unary { name, operation: $operation, tangent: $tangent }, &[self])
            }
        )*}
    };
}

functions! {
    /// eˣ of each element.
    pub exp: "stablehlo.exponential", |dx, _, y| dx * y;
    /// The natural logarithm of each element.
    pub log: "stablehlo.log", |dx, x, _| dx / x;
    /// The square root of each element.
    pub sqrt: "stablehlo.sqrt", |dx, _, y| dx / (y + y);
    /// The hyperbolic tangent of each element.
    pub tanh: "stablehlo.tanh", |dx, _, y| dx * ((y + Fixed(1)) * (-y + Fixed(1)));
    /// The inverse of the error function.
    pub(crate) erf_inv: "chlo.erf_inv",
        |dx, _, y| dx * ((y * y).exp() / Fixed(std::f64::consts::FRAC_2_SQRT_PI));
}

struct Unary {
    name: &'static str,
    operation: &'static str,
    tangent: fn(&Tensor, &Tensor, &Tensor) -> Tensor,
}

impl Hash for Unary {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Primitive for Unary {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        inputs[0].check_float().map(|()| inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        code.plain(self.operation, inputs, result)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        Some((self.tangent)(tangents[0].as_ref()?, &inputs[0], result))
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name)
    }
}
