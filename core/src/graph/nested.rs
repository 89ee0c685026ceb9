//! Operations that hold graphs of their own: control flow, `remat` and custom derivatives.

use std::any::TypeId;
use std::hash::Hash;
use std::sync::Arc;

use super::{
    Batch, Graph, Input, Lowering, Mapped, Op, Ssa, Trace, Traced, Types, apply, nonlinear,
};
use crate::Tensor;
use crate::autodiff::Reverse;
use crate::cache::Key;
use crate::mesh::AxisSet;
use crate::shape::Type;

/// An operation that holds graphs. They were traced for its inputs' exact types, so the inputs are
/// not widened to vary alike. Its hash covers all parameters but the graphs. No rule has a default.
pub(crate) trait Nested: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn graphs(&self) -> Vec<&Graph>;

    /// The types of the results.
    fn infer(&self, inputs: &[&Type]) -> Types;

    /// Applies the operation to inputs that vary along more mesh axes than it was traced for.
    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor>;

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa>;

    /// Serves forward mode only, so it may treat tangents like any other value.
    fn jvp(
        &self,
        inputs: &[Tensor],
        results: &[Tensor],
        tangents: &[Option<Tensor>],
    ) -> Vec<Option<Tensor>>;

    /// See [`Op::reverse`].
    fn reverse(self: Arc<Self>, wanted: &[bool], copies: AxisSet) -> Result<Reverse, String>;

    fn batch(&self, batch: &Batch) -> Vec<Mapped>;
}

/// Records an operation that holds graphs.
pub(crate) fn bind_nested<'a>(
    op: impl Nested + Hash,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Vec<Tensor> {
    apply(as_op(op), &inputs.into_iter().collect::<Vec<_>>()).into_vec()
}

pub(crate) fn as_op(op: impl Nested + Hash) -> Arc<dyn Op> {
    Arc::new(Holder(Arc::new(op)))
}

/// Traces `function` apart from the open trace, whose tensors it may capture.
pub(crate) fn trace_nested(
    function: impl FnOnce() -> Result<Vec<Tensor>, String>,
) -> Result<Traced, String> {
    let trace = Trace::open_nested();
    trace.close(&function()?)
}

struct Holder<N>(Arc<N>);

impl<N: Nested + Hash> Op for Holder<N> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn write_key(&self, key: &mut Key) {
        key.push(&(TypeId::of::<N>(), &self.0));
        self.0.graphs().iter().for_each(|graph| key.push(graph.key().as_bytes()));
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(self.0.infer(inputs))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        self.0.lower(code, inputs, results)
    }

    fn jvp(
        &self,
        inputs: &[Tensor],
        results: &[Tensor],
        tangents: &[Option<Tensor>],
    ) -> Vec<Option<Tensor>> {
        self.0.jvp(inputs, results, tangents)
    }

    fn transpose(&self, _: &[Input], _: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        self.0.batch(batch)
    }

    fn reverse(&self, wanted: &[bool], copies: AxisSet) -> Result<Option<Reverse>, String> {
        self.0.clone().reverse(wanted, copies).map(Some)
    }

    fn nested(&self) -> Option<&dyn Nested> {
        Some(&*self.0)
    }
}
