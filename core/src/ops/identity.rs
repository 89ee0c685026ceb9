//! Operations that change no value, and matter only to differentiation.

use crate::Tensor;
use crate::graph::{self, Batch, Input, Lowering, Primitive, Ssa, bind};
use crate::shape::Type;

impl Tensor {
    /// The same values, which derivatives treat as a constant.
    #[must_use]
    #[track_caller]
    pub fn stop_gradient(&self) -> Self {
        if graph::is_tracing() {
            bind(Identity { passes_tangents: false }, &[self])
        } else {
            self.clone()
        }
    }

    /// The same values as a new value of the graph, told apart from other uses of this tensor.
    #[track_caller]
    pub(crate) fn marked(&self) -> Self {
        bind(Identity { passes_tangents: true }, &[self])
    }
}

#[derive(Hash)]
pub(super) struct Identity {
    passes_tangents: bool,
}

impl Primitive for Identity {
    fn name(&self) -> &'static str {
        if self.passes_tangents { "differentiating" } else { "stop_gradient" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, _: &mut Lowering, inputs: &[&Ssa], _: &Type) -> Ssa {
        inputs[0].clone()
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        tangents[0].clone().filter(|_| self.passes_tangents)
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![self.passes_tangents.then(|| cotangent.clone())]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.bind(Self { ..*self })
    }
}
