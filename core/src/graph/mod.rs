//! The graph of operations: its data, how it is recorded, run eagerly and lowered.

mod control;
mod eager;
mod late;
mod lower;
mod mlir;
mod nans;
mod nested;
mod op;
mod replay;
mod scope;
mod tape;
mod trace;

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use eager::{Fusion, fused};
pub(crate) use late::late;
pub(crate) use lower::{Lowering, Module, Ssa, Target};
pub(crate) use mlir::{array, list, quoted, table};
pub use nans::find_nans;
pub(crate) use nans::{Suspects, find_nans_everywhere, is_finding_nans};
pub(crate) use nested::{Nested, as_op, bind_nested, trace_nested};
pub(crate) use op::{
    Input, Op, Primitive, Tensors, Types, apply, apply_unwidened, bind, linear, nonlinear,
};
pub(crate) use replay::{Batch, Mapped};
pub(crate) use scope::Scope;
pub(crate) use tape::{Step, Tape};
pub(crate) use trace::{
    SiteGuard, Trace, TraceId, Traced, constant_along, input, is_open, is_staging, is_tracing,
    mark_summed, producer, scope, site, widen_once,
};

use crate::Tensor;
use crate::cache::Key;
use crate::shape::Type;

/// The line of the user's source that asked for an operation.
pub(crate) type Site = &'static Location<'static>;

/// Names a call alike on all hosts, wherever each has its sources.
pub(crate) fn label(name: &str, site: Site) -> String {
    format!("{name} at {}:{}", site.file().rsplit('/').next().unwrap_or_default(), site.line())
}

/// An index into a graph's values.
pub(crate) type Value = usize;

#[derive(Clone)]
pub(crate) struct Node {
    pub op: Arc<dyn Op>,
    pub inputs: SmallVec<[Value; 3]>,
    pub outputs: SmallVec<[Value; 2]>,
    pub site: Site,
}

/// A function from tensors to tensors. Each node comes after those whose results it uses.
#[derive(Clone, Default)]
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
        let traced = trace.close(&function(&inputs)).expect("its results are its own");
        assert!(traced.captures.is_empty(), "the function captured a tensor");
        traced.graph
    }

    pub fn input_types(&self) -> impl Iterator<Item = &Type> {
        self.inputs.iter().map(|&value| &self.types[value])
    }

    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs.iter().map(|&value| &self.types[value])
    }

    /// Equal for graphs that compute the same in the same way, wherever they were written.
    pub fn key(&self) -> Key {
        let mut key = Key::default();
        key.push(&(&self.inputs, &self.outputs));
        self.inputs.iter().for_each(|&input| key.push(&self.types[input]));
        for node in &self.nodes {
            node.op.write_key(&mut key);
            key.push(&(&node.inputs, &node.outputs));
        }
        key
    }

    /// For each value that is no input, the index of the node that makes it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.types.len()];
        for (at, node) in self.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|&value| producers[value] = Some(at));
        }
        producers
    }

    /// Whether any operation is of that kind, here or in a graph that one holds.
    pub fn holds(&self, is_it: &dyn Fn(&dyn Op) -> bool) -> bool {
        self.nodes.iter().any(|node| {
            let mut inner = node.op.nested().into_iter().flat_map(|nested| nested.graphs());
            is_it(&*node.op) || inner.any(|graph| graph.holds(is_it))
        })
    }

    /// For each value, whether it depends on any of the first `count` inputs.
    pub fn depends_on_first(&self, count: usize) -> Vec<bool> {
        let mut depends = vec![false; self.types.len()];
        self.inputs[..count].iter().for_each(|&value| depends[value] = true);
        for node in &self.nodes {
            let is_fed = node.inputs.iter().any(|&value| depends[value]);
            node.outputs.iter().for_each(|&value| depends[value] = is_fed);
        }
        depends
    }

    /// The part of the graph that computes `outputs` from `inputs`, which must suffice.
    pub fn part(&self, inputs: &[Value], outputs: &[Value]) -> Self {
        let mut is_given = vec![false; self.types.len()];
        inputs.iter().for_each(|&value| is_given[value] = true);
        let nodes = self.nodes.iter().filter(|node| !node.outputs.iter().all(|&at| is_given[at]));
        let mut nodes: Vec<_> = nodes.cloned().collect();
        let live = live_values(&nodes, outputs, 0, self.types.len());
        nodes.retain(|node| node.outputs.iter().any(|&value| live[value]));
        Self { types: self.types.clone(), nodes, inputs: inputs.into(), outputs: outputs.into() }
    }
}

/// Marks the values that `outputs` depend on, among the `len` values from `first` on.
pub(crate) fn live_values(
    nodes: &[Node],
    outputs: &[Value],
    first: Value,
    len: usize,
) -> Vec<bool> {
    let mut live = vec![false; len];
    let mark = |live: &mut [bool], values: &[Value]| {
        values.iter().filter_map(|value| value.checked_sub(first)).for_each(|at| live[at] = true);
    };
    mark(&mut live, outputs);
    for node in nodes.iter().rev() {
        if node.outputs.iter().any(|value| live[value - first]) {
            mark(&mut live, &node.inputs);
        }
    }
    live
}
