//! The one rewrite that XLA cannot do, since it does not see into kernels: merging a bias, a sum, a
//! ReLU or its gate into the kernel whose result only it uses, and a transpose into a product.

use std::sync::Arc;

use gradlo_kernels::Epilogue;

use super::arithmetic::Arithmetic;
use super::broadcast::Broadcast;
use super::composite::Whole;
use super::dense::Dense;
use super::matmul::Dot;
use super::relu::{Gate, Relu};
use super::reshape::Transpose;
use super::{conv, window};
use crate::KernelCall;
use crate::graph::{Graph, Lowering, Node, Op, Ssa, Target, Value, is_finding_nans, late};
use crate::shape::Type;

/// The steps after a kernel, in their order. Their tensors are its inputs from the third on.
#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Finish {
    pub bias: bool,
    pub addend: bool,
    pub relu: bool,
    pub gate: bool,
}

impl Finish {
    /// The name of a kernel with these steps.
    pub fn after(self, name: &str) -> String {
        let steps = [
            (self.bias, " + bias"),
            (self.addend, " + sum"),
            (self.relu, " + relu"),
            (self.gate, " + gate"),
        ];
        steps.into_iter().filter(|step| step.0).fold(name.into(), |name, step| name + step.1)
    }

    pub fn epilogue<'a>(self, call: &KernelCall<'a>) -> Epilogue<'a> {
        let mut inputs = (2..).map(|at| call.input(at));
        let [bias, addend, gate] =
            [self.bias, self.addend, self.gate].map(|has| has.then(|| inputs.next())?);
        Epilogue { bias, addend, relu: self.relu, gate }
    }
}

/// An operation of two tensors whose kernel has an epilogue.
pub(super) trait Finishing {
    /// The steps that are part of the operation itself.
    fn own_finish(&self) -> Finish;

    /// Whether the kernel is used at these sizes. Then none of them is zero.
    fn has_kernel(&self, first: &Type, result: &Type) -> bool;

    /// Emits the kernel, if the target has one for the dtype.
    fn finished(
        &self,
        code: &mut Lowering,
        finish: Finish,
        inputs: &[&Ssa],
        results: &[Type],
    ) -> Option<Vec<Ssa>>;

    /// Emits the kernel without further steps, if it is used at these sizes.
    fn own_kernel(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Option<Vec<Ssa>> {
        self.has_kernel(&inputs[0].ty, result)
            .then(|| self.finished(code, self.own_finish(), inputs, std::slice::from_ref(result)))?
    }
}

fn finishing(op: &dyn Op) -> Option<&dyn Finishing> {
    let dense = op.downcast::<Whole<Dense>>().map(|op| &op.0 as _);
    dense
        .or(op.downcast::<conv::Convolution>().map(|op| op as _))
        .or(op.downcast::<window::Pick>().map(|op| op as _))
}

impl Graph {
    /// Runs after differentiation, so fused nodes need no derivatives.
    pub(crate) fn fuse(&mut self, target: &Target) {
        if !target.has_kernels || is_finding_nans() {
            return;
        }
        self.absorb_transposes();
        let mut uses = vec![0usize; self.types.len()];
        let used = self.nodes.iter().flat_map(|node| &node.inputs).chain(&self.outputs);
        used.for_each(|&value| uses[value] += 1);

        // A kernel moves to the place of the last node that it takes in.
        let producers = self.producers();
        let mut nodes: Vec<Option<(Node, Option<Finish>)>> = Vec::with_capacity(self.nodes.len());
        for node in std::mem::take(&mut self.nodes) {
            let producer = |value: Value| nodes.get::<usize>(producers[value]?)?.as_ref();
            let merge = |at: usize| {
                let value = *node.inputs.get(at).filter(|&&value| uses[value] == 1)?;
                let (kernel, finish) = producer(value)?;
                let other = node
                    .inputs
                    .get(1 - at)
                    .map(|&other| (other, producer(other).map(|made| &made.0)));
                let (finish, extra) = self.extended((*finish)?, &*node.op, at, other)?;
                let inputs = kernel.inputs.iter().copied().chain(extra).collect();
                Some((
                    producers[value]?,
                    Node { inputs, outputs: node.outputs.clone(), ..kernel.clone() },
                    finish,
                ))
            };
            let entry = match merge(1).or_else(|| merge(0)) {
                Some((absorbed, merged, finish)) => {
                    nodes[absorbed] = None;
                    (merged, Some(finish))
                }
                None => {
                    let types = || (&self.types[node.inputs[0]], &self.types[node.outputs[0]]);
                    let wins = |op: &&dyn Finishing| {
                        target.has_kernels_for(types().1.dtype)
                            && op.has_kernel(types().0, types().1)
                    };
                    let finish = finishing(&*node.op).filter(wins).map(Finishing::own_finish);
                    (node, finish)
                }
            };
            nodes.push(Some(entry));
        }
        self.nodes = nodes
            .into_iter()
            .flatten()
            .map(|(node, finish)| match finish {
                Some(finish) => Node { op: fused(node.op.clone(), finish), ..node },
                None => node,
            })
            .collect();
    }

    /// Has products read a matrix that is transposed for them as it lies. XLA drops the copy.
    fn absorb_transposes(&mut self) {
        let mut originals = vec![None; self.types.len()];
        for node in &mut self.nodes {
            if node.op.downcast().is_some_and(Transpose::is_of_matrices) {
                originals[node.outputs[0]] = Some(node.inputs[0]);
            }
            for at in [1, 0] {
                let Some(original) = node.inputs.get(at).and_then(|&input| originals[input]) else {
                    continue;
                };
                let op: Option<Arc<dyn Op>> = match (node.op.downcast(), node.op.downcast()) {
                    (Some(&Dot(form)), _) => {
                        form.absorbing(at).map(|form| Arc::new(Dot(form)) as _)
                    }
                    (_, Some(&Whole(dense @ Dense { form, .. })))
                        if self.types[original].rank() == 2 =>
                    {
                        form.absorbing(at).map(|form| Arc::new(Whole(Dense { form, ..dense })) as _)
                    }
                    _ => None,
                };
                op.into_iter().for_each(|op| (node.op, node.inputs[at]) = (op, original));
            }
        }
    }

    /// The steps with `next` after them, and the input that this adds. `next` takes the kernel's
    /// result at `at`, and perhaps another value, which comes with the node that makes it.
    fn extended(
        &self,
        finish: Finish,
        next: &dyn Op,
        at: usize,
        other: Option<(Value, Option<&Node>)>,
    ) -> Option<(Finish, Option<Value>)> {
        if next.downcast::<Relu>().is_some() {
            return (!finish.gate).then_some((Finish { relu: true, ..finish }, None));
        }
        let (other, made) = other?;
        let broadcast =
            made.and_then(|node| Some((node.op.downcast::<Broadcast>()?, node.inputs[0])));
        if next.downcast::<Gate>().is_some() {
            return (at == 0 && !finish.gate)
                .then_some((Finish { gate: true, ..finish }, Some(other)));
        }
        if next.downcast() != Some(&Arithmetic::Add) || finish.addend || finish.relu || finish.gate
        {
            return None;
        }
        let Some((Broadcast { axes, .. }, vector)) = broadcast else {
            return Some((Finish { addend: true, ..finish }, Some(other)));
        };
        let whole = &self.types[other];
        let is_bias =
            axes[..] == [whole.rank() - 1] && whole.shape.ends_with(&self.types[vector].shape);
        (is_bias && !finish.bias).then_some((Finish { bias: true, ..finish }, Some(vector)))
    }
}

fn fused(op: Arc<dyn Op>, finish: Finish) -> Arc<dyn Op> {
    late(op.name(), move |code, inputs, results| {
        finishing(&*op)
            .and_then(|op| op.finished(code, finish, inputs, results))
            .expect("it has a kernel")
    })
}
