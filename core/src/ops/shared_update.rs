//! Has the virtual devices of one CPU share the work of updating their state.
//!
//! As written, each sums all gradients and then updates all of its own copy, on the same cores and
//! through the same memory. Here each gets the sum of only its part, updates that, and the parts
//! are gathered. State that only the update uses, such as an optimizer's, stays in parts.
//! Collectives that do not wait for each other become one meeting.

use std::rc::Rc;

use super::bridge::Crossing;
use super::collective::AllReduce;
use super::exchange::Exchange;
use super::parts::{Cut, FLAT, is_elementwise};
use crate::DType;
use crate::graph::{Graph, Node, Scope, Target, is_finding_nans, late};
use crate::mesh::AxisSet;

/// For a smaller tensor, two more meetings would cost more than the parts save.
const SHARED_FROM: usize = 1 << 14;

impl Graph {
    /// Rewrites the graph and bridges the target, where that pays. `aliases` has the output of each
    /// input that is state, and `stored` gets the cuts of the inputs and outputs that stay in
    /// parts.
    pub(crate) fn share_updates(
        &mut self,
        scope: Rc<Scope>,
        aliases: &[Option<usize>],
        stored: &mut [Vec<Option<Cut>>; 2],
        target: &mut Target,
    ) {
        let (over, devices) = (scope.batch_axes, scope.mesh.count(scope.batch_axes));
        if !(target.has_kernels && target.can_meet_locally()) || devices < 2 || is_finding_nans() {
            return;
        }
        // What follows from a large sum over the devices, element by element.
        let mut follows = vec![false; self.types.len()];
        for Node { op, inputs, outputs, .. } in &self.nodes {
            let ty = &self.types[outputs[0]];
            let is_large = ty.len() >= SHARED_FROM && ty.len().is_multiple_of(devices);
            follows[outputs[0]] = (ty.varying & over).is_empty()
                && match op.downcast() {
                    Some(&AllReduce(axes)) => is_large && (over - axes).is_empty(),
                    None => is_elementwise(&**op) && inputs.iter().any(|&input| follows[input]),
                };
        }
        let mut cuts = vec![None; self.outputs.len()];
        for &output in aliases.iter().flatten() {
            let (value, is_even) =
                (self.outputs[output], |size: &usize| size.is_multiple_of(devices));
            let axis = if self.types[value].shape.first().is_some_and(is_even) { 0 } else { FLAT };
            cuts[output] = follows[value].then_some((axis, over));
        }
        if cuts.iter().all(Option::is_none) {
            return;
        }
        let (wanted, mut is_used_whole) =
            (self.wanted_in_parts(&cuts), vec![false; self.types.len()]);
        for node in self.nodes.iter().rev() {
            let made = node.outputs[0];
            let is_on_parts = is_elementwise(&*node.op)
                && wanted[made].is_some()
                && (follows[made] || !is_used_whole[made]);
            node.inputs.iter().for_each(|&input| is_used_whole[input] |= !is_on_parts);
        }
        for (input, output) in
            aliases.iter().enumerate().filter_map(|(at, output)| Some((at, (*output)?)))
        {
            let value = self.inputs[input];
            let stays = !is_used_whole[value] && self.types[value].varying.is_empty();
            let cut = cuts[output].filter(|cut| stays && cut.0 == 0);
            (stored[0][input], stored[1][output]) = (cut, cut);
        }
        let gathered: Vec<_> = stored[1].iter().map(Option::is_none).collect();
        *self = self.on_parts(scope, &stored[0], &cuts, &gathered);
        self.meet_together();
        target.is_bridged = true;
    }

    fn crossing(&self, node: &Node) -> Option<(AxisSet, Crossing)> {
        let sum = node.op.downcast().map(|&AllReduce(axes)| (axes, Crossing::Sum));
        let crossing = sum.or_else(|| node.op.downcast::<Exchange>()?.crossing())?;
        let ty = &self.types[node.inputs[0]];
        let needs_no_cast = ty.dtype == DType::F32 || matches!(crossing.1, Crossing::Gather);
        (needs_no_cast && ty.len() > 0).then_some(crossing)
    }

    /// Orders the nodes by the number of meetings that they wait for, and merges those of each.
    fn meet_together(&mut self) {
        let (mut waits, mut rounds) =
            (vec![0; self.types.len()], Vec::<(Vec<Node>, Vec<_>)>::new());
        for node in std::mem::take(&mut self.nodes) {
            let round = node.inputs.iter().map(|&input| waits[input]).max().unwrap_or(0);
            let crossing = self.crossing(&node);
            node.outputs
                .iter()
                .for_each(|&output| waits[output] = round + usize::from(crossing.is_some()));
            rounds.resize_with(rounds.len().max(round + 1), Default::default);
            match crossing {
                Some(crossing) => rounds[round].1.push((crossing, node)),
                None => rounds[round].0.push(node),
            }
        }
        for (nodes, mut meetings) in rounds {
            self.nodes.extend(nodes);
            while let Some(&((axes, _), Node { site, .. })) = meetings.first() {
                let (crossings, nodes): (Vec<_>, Vec<_>) = meetings
                    .extract_if(.., |((own, _), _)| *own == axes)
                    .map(|((_, crossing), node)| (crossing, node))
                    .unzip();
                self.nodes.push(Node {
                    op: late("collectives", move |code, inputs, results| {
                        code.cross_all(&crossings, axes, inputs, results)
                    }),
                    inputs: nodes.iter().map(|node| node.inputs[0]).collect(),
                    outputs: nodes.iter().map(|node| node.outputs[0]).collect(),
                    site,
                });
            }
        }
    }
}
