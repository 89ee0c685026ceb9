//! What an operation must define, and the one door through which operations are applied.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{Batch, Lowering, Mapped, Nested, Ssa, eager, trace};
use crate::Tensor;
use crate::autodiff::Reverse;
use crate::cache::Key;
use crate::error::OrPanic;
use crate::mesh::AxisSet;
use crate::shape::Type;

pub(crate) type Tensors = SmallVec<[Tensor; 1]>;
pub(crate) type Types = SmallVec<[Type; 1]>;

/// An input of an operation that is being transposed.
pub(crate) enum Input<'a> {
    /// The operation is linear in this input, which wants a cotangent.
    Linear(&'a Type),
    Known(&'a Tensor),
}

impl Input<'_> {
    pub fn ty(&self) -> &Type {
        match self {
            Self::Linear(ty) => ty,
            Self::Known(tensor) => tensor.ty(),
        }
    }

    /// Makes the cotangent if this input wants one.
    pub fn cotangent(&self, make: impl FnOnce() -> Tensor) -> Option<Tensor> {
        matches!(self, Self::Linear(_)).then(make)
    }
}

/// An operation with one result. Its fields are its parameters. No rule has a default.
pub(crate) trait Primitive: Hash + Send + Sync + 'static {
    /// What messages call it.
    fn name(&self) -> &'static str;

    /// The type of the result, or what is wrong. All inputs vary along the same mesh axes.
    fn infer(&self, inputs: &[&Type]) -> Result<Type, String>;

    /// Emits the StableHLO.
    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa;

    /// The tangent of the result, where `None` is zero. Some input has a tangent, and the result
    /// is a float. Tangents may enter only operations that are linear in them.
    fn jvp(
        &self,
        inputs: &[Tensor],
        result: &Tensor,
        tangents: &[Option<Tensor>],
    ) -> Option<Tensor>;

    /// The cotangent of each linear input, or [`nonlinear`].
    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>>;

    /// The results of all examples under `vmap`, along a new first axis.
    fn batch(&self, batch: &Batch) -> Tensor;
}

/// The tangent of an operation that is linear in its one input.
pub(crate) fn linear(op: &(impl Primitive + Clone), tangents: &[Option<Tensor>]) -> Option<Tensor> {
    Some(bind(op.clone(), &[tangents[0].as_ref()?]))
}

/// The transpose of an operation that no `jvp` rule applies to a tangent.
pub(crate) fn nonlinear(name: &str) -> ! {
    unreachable!("a derivative rule applied {name}, which is not linear, to a tangent")
}

/// What the graph holds: [`Primitive`]'s rules for any number of results, as a trait object.
pub(crate) trait Op: Any + Send + Sync {
    fn name(&self) -> &'static str;
    /// Writes all that tells this operation from others.
    fn write_key(&self, key: &mut Key);
    fn infer(&self, inputs: &[&Type]) -> Result<Types, String>;
    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa>;
    fn jvp(
        &self,
        inputs: &[Tensor],
        results: &[Tensor],
        tangents: &[Option<Tensor>],
    ) -> Vec<Option<Tensor>>;
    fn transpose(&self, inputs: &[Input], cotangents: &[Option<Tensor>]) -> Vec<Option<Tensor>>;
    fn batch(&self, batch: &Batch) -> Vec<Mapped>;
    /// What reverse mode uses in place of transposing `jvp`, for the `wanted` inputs. Their
    /// cotangents vary along `copies` too.
    fn reverse(&self, wanted: &[bool], copies: AxisSet) -> Result<Option<Reverse>, String>;
    /// The operation, if it holds graphs.
    fn nested(&self) -> Option<&dyn Nested>;
}

impl dyn Op {
    pub fn downcast<T: Any>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

impl<P: Primitive> Op for P {
    fn name(&self) -> &'static str {
        Primitive::name(self)
    }

    fn write_key(&self, key: &mut Key) {
        key.push(&(TypeId::of::<P>(), self));
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(smallvec![Primitive::infer(self, inputs)?])
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        vec![Primitive::lower(self, code, inputs, &results[0])]
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        results: &[Tensor],
        tangents: &[Option<Tensor>],
    ) -> Vec<Option<Tensor>> {
        vec![Primitive::jvp(self, inputs, &results[0], tangents)]
    }

    fn transpose(&self, inputs: &[Input], cotangents: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        let cotangent = cotangents[0].as_ref().expect("a node without cotangents is skipped");
        Primitive::transpose(self, inputs, cotangent)
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        vec![Mapped::each(Primitive::batch(self, batch))]
    }

    fn reverse(&self, _: &[bool], _: AxisSet) -> Result<Option<Reverse>, String> {
        Ok(None)
    }

    fn nested(&self) -> Option<&dyn Nested> {
        None
    }
}

/// Applies an operation with one result.
#[track_caller]
pub(crate) fn bind(op: impl Op, inputs: &[&Tensor]) -> Tensor {
    apply(Arc::new(op), inputs).swap_remove(0)
}

/// Checks the inputs, and records the operation in the open trace or else starts it.
#[track_caller]
pub(crate) fn apply(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Tensors {
    let varying: AxisSet = inputs.iter().map(|input| input.ty().varying).collect();
    let vary_alike = inputs.iter().all(|input| input.ty().varying == varying);
    if !vary_alike && op.nested().is_none() && trace::is_tracing() {
        let mut widened = Vec::with_capacity(inputs.len());
        for input in inputs {
            widened.push(input.widen(varying));
        }
        return apply_unwidened(op, &widened.iter().collect::<Vec<_>>());
    }
    apply_unwidened(op, inputs)
}

/// As [`apply`], with inputs that may vary along different mesh axes.
#[track_caller]
pub(crate) fn apply_unwidened(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Tensors {
    let name = op.name();
    let types: SmallVec<[&Type; 4]> = inputs.iter().map(|input| input.ty()).collect();
    let results = op.infer(&types).or_panic(name);
    results.iter().try_for_each(Type::check_limits).or_panic(name);
    match trace::is_tracing() {
        true => trace::record(op, inputs, results, trace::site()).or_panic(name),
        false => eager::run_op(op, inputs, results),
    }
}
