//! The primitive behind the tables of elementwise functions in `unary` and `binary`.

use std::hash::{Hash, Hasher};

use gradlo_kernels::{erf_inv, sine};

use super::add_tangents;
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, nonlinear};
use crate::shape::Type;
use crate::{KernelCall, Tensor};

/// A function of inputs of one type, which gives that type.
#[derive(Clone)]
pub(super) struct Function {
    pub name: &'static str,
    pub check: fn(&Type) -> Result<(), String>,
    pub computed: Computed,
    /// One rule for each input.
    pub tangents: &'static [Tangent],
}

/// One input's share of the tangent, from that input's tangent, all inputs and the result.
pub(super) type Tangent = fn(&Tensor, &[Tensor], &Tensor) -> Option<Tensor>;

#[derive(Clone, Copy)]
pub(super) enum Computed {
    /// By the MLIR operation of that name.
    By(&'static str),
    /// By other operations, in at least 32 bits. They are never differentiated.
    As(fn(&[Tensor]) -> Tensor),
}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Function {
    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Option<Vec<Ssa>> {
        let run: fn(&(), &mut KernelCall) = match self.name {
            _ if result.len() < 1 << 8 => return None,
            "sin" => |(), call| sine(call.output(), call.input(0), false, call.threads()),
            "cos" => |(), call| sine(call.output(), call.input(0), true, call.threads()),
            "erf_inv" => |(), call| erf_inv(call.output(), call.input(0), call.threads()),
            _ => return None,
        };
        code.float_kernel(self.name, (), inputs, std::slice::from_ref(result), run)
    }
}

impl Primitive for Function {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        (self.check)(inputs[0]).map(|()| inputs[0].clone())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        match self.computed {
            Computed::By(operation) => {
                code.count(result, 1);
                if let Some(mut made) = self.kernel(code, inputs, result) {
                    return made.remove(0);
                }
                code.plain(operation, inputs, result)
            }
            Computed::As(definition) => {
                code.accumulating(inputs, result, |code, inputs, _| code.define(inputs, definition))
            }
        }
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor> {
        let shares = self.tangents.iter().zip(tangents);
        shares
            .map(|(rule, tangent)| rule(tangent.as_ref()?, inputs, result))
            .fold(None, add_tangents)
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name)
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(self.clone())
    }
}

/// The check of a function that takes any dtype.
pub(super) fn any_dtype(_: &Type) -> Result<(), String> {
    Ok(())
}
