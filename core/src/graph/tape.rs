//! A stretch of an open trace, for differentiation to work on.

use std::sync::Arc;

use super::trace::{at_depth, innermost, site};
use super::{Graph, Node, Op, Tensors, Value, live_values};
use crate::Tensor;
use crate::mesh::AxisSet;

/// All that the innermost trace records from some moment on.
pub(crate) struct Tape {
    depth: usize,
    first_node: usize,
    first_value: Value,
}

/// A recorded node with tensors for its values.
pub(crate) struct Step {
    /// Its place among the trace's nodes.
    index: usize,
    pub node: Node,
    pub inputs: Vec<Tensor>,
    pub outputs: Tensors,
}

impl Tape {
    pub fn start() -> Self {
        innermost(|recorder, outer| Self {
            depth: outer.len(),
            first_node: recorder.graph.nodes.len(),
            first_value: recorder.graph.types.len(),
        })
    }

    /// The values that tensors have in the tape's trace, which must be the innermost.
    #[track_caller]
    pub fn values(&self, tensors: &[&Tensor]) -> Result<Vec<Value>, String> {
        let site = site();
        innermost(|recorder, outer| recorder.values(tensors.iter().copied(), outer, site))
    }

    /// The nodes through which floats flow from `sources` to `sinks`, in order.
    pub fn steps(&self, sources: &[Value], sinks: &[Value]) -> Vec<Step> {
        at_depth(self.depth, |recorder| {
            let (first, Graph { nodes, types, .. }) = (self.first_value, &recorder.graph);
            let live = live_values(&nodes[self.first_node..], sinks, first, types.len() - first);
            let mut reached = vec![false; live.len()];
            sources.iter().for_each(|source| reached[source - first] = true);
            let on_the_way = (self.first_node..nodes.len()).filter(|&index| {
                let Node { inputs, outputs, .. } = &nodes[index];
                let fed = inputs.iter().any(|&input| input >= first && reached[input - first]);
                let floats = outputs.iter().filter(|&&value| fed && types[value].dtype.is_float());
                let mut needed = false;
                for at in floats.map(|value| value - first) {
                    reached[at] = true;
                    needed |= live[at];
                }
                needed
            });
            let on_the_way: Vec<_> = on_the_way.collect();
            let step = |index: usize| {
                let node = recorder.graph.nodes[index].clone();
                let mut tensor = |&value: &Value| recorder.tensor(value, node.site);
                let inputs = node.inputs.iter().map(&mut tensor).collect();
                Step { index, inputs, outputs: node.outputs.iter().map(tensor).collect(), node }
            };
            on_the_way.into_iter().map(step).collect()
        })
    }

    /// Replaces a step's operation by one that gives the same results and then more, and returns
    /// those. So a loop that is differentiated keeps its residuals without running twice.
    pub fn extend(&self, step: &Step, op: Arc<dyn Op>) -> Vec<Tensor> {
        let types = op.infer(&step.inputs.iter().map(Tensor::ty).collect::<Vec<_>>());
        let added = types.expect("it takes the same inputs").into_iter().skip(step.outputs.len());
        at_depth(self.depth, |recorder| {
            let added: Vec<_> = added.map(|ty| recorder.add_value(ty, AxisSet::NONE)).collect();
            let node = &mut recorder.graph.nodes[step.index];
            node.op = op;
            node.outputs.extend(added.iter().copied());
            added.into_iter().map(|value| recorder.tensor(value, step.node.site)).collect()
        })
    }
}
