//! Operations that are defined by others, and stay one node until they are lowered.

use std::any::TypeId;
use std::hash::Hash;
use std::sync::Arc;

use crate::autodiff::{Backward, Reverse};
use crate::cache::Key;
use crate::graph::{
    Batch, Graph, Input, Lowering, Mapped, Nested, Op, Ssa, Tensors, Types, nonlinear,
};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{Tensor, autodiff};

/// An operation with one definition, and faster ways to run or differentiate it. Results after the
/// first serve as residuals. No rule has a default.
pub(super) trait Composite: Hash + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The types of the results, or what is wrong.
    fn infer(&self, inputs: &[&Type]) -> Result<Types, String>;

    /// What it computes. Forward mode and the plain lowering follow from this.
    fn define(&self, inputs: &[Tensor]) -> Tensors;

    /// The rule for reverse mode, if there is a better one than follows from the definition.
    fn backward(&self) -> Option<Arc<dyn Backward>>;

    /// The results under `vmap`, if it can stay whole. Otherwise its definition is mapped.
    fn batch(&self, batch: &Batch) -> Option<Tensors>;

    /// Emits a call of a kernel, where one beats the plain lowering.
    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>>;
}

/// A composite as a node of the graph.
pub(super) struct Whole<C>(pub C);

impl<C: Composite> Op for Whole<C> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn write_key(&self, key: &mut Key) {
        key.push(&(TypeId::of::<C>(), &self.0));
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        self.0.infer(inputs)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        self.0.kernel(code, inputs, results).unwrap_or_else(|| {
            let types = inputs.iter().map(|input| &input.ty);
            code.inline(&Graph::of(types, |inputs| self.0.define(inputs)), inputs)
        })
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        _: &[Tensor],
        tangents: &[Option<Tensor>],
    ) -> Vec<Option<Tensor>> {
        autodiff::with_tangents(inputs, tangents, |inputs| self.0.define(inputs).into_vec()).1
    }

    fn transpose(&self, _: &[Input], _: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        if let Some(results) = self.0.batch(batch) {
            return results.into_iter().map(Mapped::each).collect();
        }
        let define = |inputs: &[Tensor]| Ok(self.0.define(inputs).into_vec());
        crate::transform::map_examples(batch.inputs, batch.size, define).expect("it was checked")
    }

    fn reverse(&self, _: &[bool], _: AxisSet) -> Result<Option<Reverse>, String> {
        Ok(self.0.backward().map(Reverse::by))
    }

    fn nested(&self) -> Option<&dyn Nested> {
        None
    }
}
