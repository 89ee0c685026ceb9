//! The graph of operations: its data, how it is recorded, run eagerly, optimized and lowered.

mod eager;
mod lower;
mod op;
mod optimize;
mod trace;

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use eager::Fusion;
pub(crate) use lower::{Lowering, Module, Ssa, Target, array};
pub(crate) use op::{Input, Op, Primitive, Tensors, Types, apply, bind, nonlinear};
pub(crate) use trace::{
    SiteGuard, Step, Tape, Trace, TraceId, Traced, constant_along, input, is_open, is_tracing,
    mark_summed, mesh, widen_once,
};

use crate::Tensor;
use crate::cache::Key;
use crate::shape::Type;

/// The line of the user's source that asked for an operation.
pub(crate) type Site = &'static Location<'static>;

/// An index into a graph's values.
pub(crate) type Value = usize;

#[derive(Clone)]
pub(crate) struct Node {
    pub op: Arc<dyn Op>,
    pub inputs: SmallVec<[Value; 3]>,
    pub outputs: Range<Value>,
    pub site: Site,
}

/// A function from tensors to tensors. Each node comes after those whose results it uses.
#[derive(Default)]
pub(crate) struct Graph {
    pub types: Vec<Type>,
    pub nodes: Vec<Node>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

impl Graph {
    /// The graph of `function` on inputs of the given types. The function captures no tensor.
    #[track_caller]
    pub fn of<'a>(
        types: impl IntoIterator<Item = &'a Type>,
        function: impl FnOnce(&[Tensor]) -> Tensors,
    ) -> Self {
        let trace = Trace::open_staged(None);
        let inputs: Vec<_> = types.into_iter().cloned().map(input).collect();
        let traced = trace.close(&function(&inputs));
        assert!(traced.captures.is_empty(), "the function captured a tensor");
        traced.graph
    }

    /// Equal for graphs that compute the same in the same way, wherever they were written.
    pub fn key(&self) -> Key {
        let mut key = Key::default();
        key.push(&(&self.inputs, &self.outputs));
        self.inputs.iter().for_each(|&input| key.push(&self.types[input]));
        for node in &self.nodes {
            node.op.write_key(&mut key);
            key.push(&(&node.inputs, node.outputs.start));
        }
        key
    }
}

/// Marks the values that `outputs` depend on, among the `len` values from `first` on.
fn live_values(nodes: &[Node], outputs: &[Value], first: Value, len: usize) -> Vec<bool> {
    let mut live = vec![false; len];
    let mark = |live: &mut [bool], values: &[Value]| {
        values.iter().filter_map(|value| value.checked_sub(first)).for_each(|at| live[at] = true);
    };
    mark(&mut live, outputs);
    for node in nodes.iter().rev() {
        if node.outputs.clone().any(|value| live[value - first]) {
            mark(&mut live, &node.inputs);
        }
    }
    live
}
