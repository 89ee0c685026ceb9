//! Rewrites a graph to take and return parts of tensors that it was traced on whole.
//!
//! To gather each input and cut each output is right for any function. The rest only saves work:
//! operations on single elements are done on the parts, a sum over devices that ends in a part is
//! scattered, and the sum of all elements is taken part by part. An optimizer's state is then never
//! gathered. Whatever is not needed of the whole tensors is dropped as dead code.

use std::rc::Rc;

use super::collective::{AllReduce, Widen, device_index};
use super::composite::Whole;
use super::dense::{Dense, as_matrix};
use super::exchange::Kind;
use super::matmul::Form;
use super::reduce::{Reduce, Reduction};
use super::{Fixed, arithmetic, cast, compare, function, identity, relu};
use crate::Tensor;
use crate::graph::{self, Graph, Node, Op, Scope, SiteGuard, Trace, Value, apply, bind};
use crate::mesh::AxisSet;

/// An axis of a tensor, and the mesh axes along which it is cut.
pub(crate) type Cut = (usize, AxisSet);

/// In a cut, it stands for the one axis of the flattened tensor.
pub(super) const FLAT: usize = usize::MAX;

/// The tensor that a cut along `axis` applies to, and its axis.
fn to_cut(x: &Tensor, axis: usize) -> (Tensor, usize) {
    if axis == FLAT { (x.reshaped(&[x.size()]), 0) } else { (x.clone(), axis) }
}

pub(super) fn is_elementwise(op: &dyn Op) -> bool {
    macro_rules! any {
        ($($type:ty),*) => { $(op.downcast::<$type>().is_some())||* };
    }
    any!(arithmetic::Arithmetic, function::Function, cast::Cast, compare::Compare, compare::Select)
        || any!(identity::Identity, relu::Relu, relu::Gate, Widen)
}

impl Tensor {
    /// This device's part. A scalar stands for all parts.
    pub(crate) fn own_part(&self, (axis, over): Cut) -> Self {
        let Some(scope) = graph::scope().filter(|_| self.ndim() > 0) else { return self.clone() };
        let (whole, axis) = to_cut(self, axis);
        let len = whole.shape()[axis] / scope.mesh.count(over);
        let start = device_index(over).cast(crate::DType::I64) * Fixed(len as u64);
        whole.dynamic_slice(&start, len, axis as isize)
    }
}

impl Graph {
    /// The first inputs and all outputs have a cut, or none. None of them varies along it.
    /// The outputs that are marked `gathered` are computed in parts, and returned whole.
    pub fn on_parts(
        &self,
        scope: Rc<Scope>,
        inputs: &[Option<Cut>],
        outputs: &[Option<Cut>],
        gathered: &[bool],
    ) -> Self {
        let trace = Trace::open_staged(Some(scope.clone()));
        let len = self.types.len();
        let mut replay = Replay {
            graph: self,
            scope,
            wholes: vec![None; len],
            parts: vec![None; len],
            producers: self.producers(),
        };
        for (at, &value) in self.inputs.iter().enumerate() {
            let ty = &self.types[value];
            let Some(cut @ (axis, over)) = inputs.get(at).copied().flatten() else {
                replay.wholes[value] = Some(graph::input(ty.clone()));
                continue;
            };
            let part = ty.resized(axis, ty.shape[axis] / replay.scope.mesh.count(over));
            replay.parts[value] = Some((cut, graph::input(part.with_varying(ty.varying | over))));
        }
        let wanted = self.wanted_in_parts(outputs);
        self.nodes
            .iter()
            .for_each(|node| replay.node(node, node.outputs.first().and_then(|&at| wanted[at])));
        let output = |(at, &value): (usize, _)| match outputs[at] {
            Some(cut) if gathered.get(at) != Some(&true) => replay.part(value, cut),
            _ => replay.whole(value),
        };
        let results: Vec<_> = self.outputs.iter().enumerate().map(output).collect();
        trace.close(&results).expect("its results are its own").graph
    }

    /// The cut of each value that leads to a cut output, element by element.
    pub(super) fn wanted_in_parts(&self, outputs: &[Option<Cut>]) -> Vec<Option<Cut>> {
        let mut wanted = vec![None; self.types.len()];
        self.outputs.iter().zip(outputs).for_each(|(&at, &cut)| wanted[at] = wanted[at].or(cut));
        for node in self.nodes.iter().rev().filter(|node| is_elementwise(&*node.op)) {
            let cut = wanted[node.outputs[0]];
            for &input in node.inputs.iter().filter(|&&input| self.types[input].rank() > 0) {
                wanted[input] = wanted[input].or(cut);
            }
        }
        wanted
    }
}

/// Each value has been recorded whole, as a part, or both.
struct Replay<'a> {
    graph: &'a Graph,
    scope: Rc<Scope>,
    wholes: Vec<Option<Tensor>>,
    parts: Vec<Option<(Cut, Tensor)>>,
    producers: Vec<Option<usize>>,
}

impl Replay<'_> {
    fn whole(&mut self, value: Value) -> Tensor {
        let gather = || {
            let ((axis, over), part) = self.parts[value].as_ref().expect("it is defined");
            part.gathered(*over, if *axis == FLAT { 0 } else { *axis })
                .reshaped(&self.graph.types[value].shape)
        };
        self.wholes[value].get_or_insert_with(gather).clone()
    }

    fn part(&mut self, value: Value, cut: Cut) -> Tensor {
        if let Some((_, part)) = self.parts[value].as_ref().filter(|part| part.0 == cut) {
            return part.clone();
        }
        self.whole(value).own_part(cut)
    }

    /// This device's rows of the sum over devices of `aᵀ · b`, if `value` is that. With few
    /// examples the factors of a weight's gradient are smaller than it is, so a CPU gathers
    /// those.
    fn part_from_factors(&mut self, value: Value, (axis, over): Cut) -> Option<Tensor> {
        let (node, mesh) = (&self.graph.nodes[self.producers[value]?], &self.scope.mesh);
        let product = node.op.downcast::<Whole<Dense>>().filter(|op| op.0.form == Form::Left)?;
        let [a, b] = [0, 1].map(|at| self.graph.types[node.inputs[at]].len());
        let is_smaller = (a + b) * mesh.count(over) < self.graph.types[value].len();
        (axis == 0 && is_smaller && mesh.is_on_cpu() && !mesh.spans_processes()).then(|| {
            let [a, b] = [0, 1].map(|at| {
                let own = self.whole(node.inputs[at]);
                own.reshaped(&as_matrix(own.shape())).gathered(over, 0)
            });
            bind(Whole(product.0), &[&a.own_part((1, over)), &b])
        })
    }

    fn node(&mut self, node: &Node, wanted: Option<Cut>) {
        let (_site, op) = (SiteGuard::new(node.site), &*node.op);
        let at_hand = node.inputs.iter().find_map(|&input| self.parts[input].clone());
        let Some(&result) = node.outputs.first() else { return };
        // The parts of a value that differs between the devices make no whole.
        let is_shared = |&(_, over): &Cut| (self.graph.types[result].varying & over).is_empty();
        let cut = wanted.or(at_hand.as_ref().map(|part| part.0)).filter(is_shared);
        if let Some(cut) = cut.filter(|_| is_elementwise(op)) {
            let inputs: Vec<_> = node.inputs.iter().map(|&input| self.part(input, cut)).collect();
            let part = apply(node.op.clone(), &Vec::from_iter(&inputs)).remove(0);
            self.parts[result] = Some((cut, part));
            // A whole that is needed comes from the part, unless its inputs are whole anyway.
            if at_hand.is_some() {
                return;
            }
        }
        match (op.downcast(), op.downcast(), cut, at_hand) {
            (Some(&AllReduce(axes)), _, Some(cut @ (axis, over)), None)
                if (over - axes).is_empty() =>
            {
                let part = self.part_from_factors(node.inputs[0], cut).unwrap_or_else(|| {
                    let (whole, axis) = to_cut(&self.whole(node.inputs[0]), axis);
                    whole.exchange(over, Kind::SumScatter(axis))
                });
                self.parts[result] = Some((cut, part.all_reduce(axes - over)));
            }
            (_, Some(Reduce { reduction: Reduction::Sum, .. }), _, Some(((_, over), part)))
                if self.graph.types[result].rank() == 0 =>
            {
                let own =
                    part.widened_float().reduce(Reduction::Sum, &Vec::from_iter(0..part.ndim()));
                self.wholes[result] = Some(own.all_reduce(over).cast(part.dtype()));
            }
            _ => {
                let inputs: Vec<_> = node.inputs.iter().map(|&input| self.whole(input)).collect();
                let results = apply(node.op.clone(), &Vec::from_iter(&inputs));
                node.outputs
                    .iter()
                    .zip(results)
                    .for_each(|(&at, whole)| self.wholes[at] = Some(whole));
            }
        }
    }
}
