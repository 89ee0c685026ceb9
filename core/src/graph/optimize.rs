//! The one rewrite that XLA cannot do, since it does not see into kernels: merging an operation
//! into the composite whose result only it uses.

use super::{Graph, Node};

impl Graph {
    /// Runs after differentiation, so fused composites need no derivatives.
    pub(super) fn fuse(&mut self) {
        let mut uses = vec![0usize; self.types.len()];
        let used = self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs);
        used.for_each(|&value| uses[value] += 1);

        let mut producers = vec![None; self.types.len()];
        let mut nodes: Vec<Option<Node>> = Vec::with_capacity(self.nodes.len());
        for mut node in self.nodes.drain(..) {
            if let Some(&first) = node.inputs.first()
                && uses[first] == 1
                && let Some(index) = producers[first]
                && let Some(Some(producer)) = nodes.get::<usize>(index)
                && let Some(op) = producer.op.fuse(&*node.op)
            {
                node.inputs = producer.inputs.iter().chain(&node.inputs[1..]).copied().collect();
                (node.op, node.site) = (op, producer.site);
                nodes[index] = None;
            }
            if node.outputs.len() == 1 {
                producers[node.outputs[0]] = Some(nodes.len());
            }
            nodes.push(Some(node));
        }
        self.nodes = nodes.into_iter().flatten().collect();
    }
}
