//! Operations without inputs: a number, and positions along an axis.

use crate::dtype::Scalar;
use crate::graph::{Batch, Input, Lowering, Primitive, Ssa, bind, nonlinear};
use crate::shape::Type;
use crate::{DType, Tensor};

/// A scalar that is written into the program.
#[track_caller]
pub(crate) fn constant(value: Scalar) -> Tensor {
    bind(Constant(value), &[])
}

/// Each element's own index along `axis`.
#[track_caller]
pub(crate) fn iota(dtype: DType, shape: &[usize], axis: usize) -> Tensor {
    bind(Iota { ty: Type::new(dtype, shape), axis }, &[])
}

#[derive(Hash)]
pub(crate) struct Constant(pub Scalar);

impl Primitive for Constant {
    fn name(&self) -> &'static str {
        "constant"
    }

    fn infer(&self, _: &[&Type]) -> Result<Type, String> {
        Ok(Type::new(self.0.dtype, &[]))
    }

    fn lower(&self, code: &mut Lowering, _: &[&Ssa], _: &Type) -> Ssa {
        code.constant(self.0, &[])
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        None
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, _: &Batch) -> Tensor {
        unreachable!("it has no inputs")
    }
}

#[derive(Hash)]
struct Iota {
    ty: Type,
    axis: usize,
}

impl Primitive for Iota {
    fn name(&self) -> &'static str {
        "iota"
    }

    fn infer(&self, _: &[&Type]) -> Result<Type, String> {
        Ok(self.ty.clone())
    }

    fn lower(&self, code: &mut Lowering, _: &[&Ssa], result: &Type) -> Ssa {
        code.emit(
            "stablehlo.iota",
            &[],
            format_args!("iota_dimension = {} : i64", self.axis),
            result,
        )
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        None
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, _: &Batch) -> Tensor {
        unreachable!("it has no inputs")
    }
}
