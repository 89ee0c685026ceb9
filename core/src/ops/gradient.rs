//! The gradient of a composite as one node, so that it can have a kernel too.

use std::sync::Arc;

use super::composite::{Composite, Whole};
use crate::Tensor;
use crate::autodiff::{Backward, Pull, Tangents};
use crate::graph::{Batch, Lowering, Ssa, Tensors, Types, apply};
use crate::mesh::AxisSet;
use crate::shape::Type;

/// A composite whose first result has a cotangent, and whose others are residuals.
pub(super) trait Reversible: Composite + Clone {
    /// The definition of the gradient, from the inputs and the cotangent alone. Higher derivatives
    /// follow from it.
    fn gradient(&self, pull: &Pull) -> Tangents;

    /// Emits a kernel. It takes the inputs, the results and the cotangent.
    fn gradient_kernel(
        &self,
        code: &mut Lowering,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>>;

    /// The results of `gradient` under `vmap`, if it can stay whole.
    fn batch_gradient(&self, batch: &Batch, gradient: Whole<Gradient<Self>>) -> Option<Tensors>;
}

/// The gradient that follows from the definition. XLA merges its forward part with the one before.
pub(super) fn by_definition(composite: &impl Composite, pull: &Pull) -> Tangents {
    pull.through(|inputs| composite.define(inputs).into_vec())
}

#[derive(Clone, Hash)]
pub(super) struct Gradient<C> {
    of: C,
    /// It gives the cotangents of so many of the first inputs.
    count: usize,
    /// The inputs of the composite.
    inputs: usize,
}

impl<C: Reversible> Gradient<C> {
    pub fn rule(of: C, count: usize) -> Arc<dyn Backward> {
        Arc::new(Self { of, count, inputs: 0 })
    }
}

impl<C: Reversible> Backward for Gradient<C> {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let (Some(cotangent), false) =
            (&pull.cotangents[0], pull.wanted[self.count..].contains(&true))
        else {
            return self.of.gradient(pull);
        };
        let node = Whole(Self { inputs: pull.inputs.len(), ..self.clone() });
        let inputs: Vec<_> = pull.inputs.iter().chain(pull.results).chain([cotangent]).collect();
        let mut pulled: Tangents = apply(Arc::new(node), &inputs).into_iter().map(Some).collect();
        pulled.resize(pull.inputs.len(), None);
        pulled
    }
}

impl<C: Reversible> Composite for Gradient<C> {
    fn name(&self) -> &'static str {
        self.of.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(inputs[..self.count].iter().map(|&ty| ty.clone()).collect())
    }

    fn define(&self, all: &[Tensor]) -> Tensors {
        let (inputs, cotangents) = (&all[..self.inputs], [all.last().cloned()]);
        let wanted: Vec<_> = (0..inputs.len()).map(|at| at < self.count).collect();
        let pull = Pull {
            inputs,
            results: &[],
            cotangents: &cotangents,
            wanted: &wanted,
            copies: AxisSet::NONE,
        };
        self.of.gradient(&pull).into_iter().flatten().collect()
    }

    fn backward(&self) -> Option<Arc<dyn Backward>> {
        None
    }

    fn batch(&self, batch: &Batch) -> Option<Tensors> {
        self.of.batch_gradient(batch, Whole(self.clone()))
    }

    fn kernel(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Option<Vec<Ssa>> {
        self.of.gradient_kernel(code, inputs, results)
    }
}
