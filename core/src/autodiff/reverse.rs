//! Records a function's tangents as a linear graph, and transposes that.

use std::sync::Arc;

use super::forward::{Path, by_rule};
use crate::Tensor;
use crate::cache::Key;
use crate::dtype::Scalar;
use crate::graph::{
    self, Input, Lowering, Op, SiteGuard, Ssa, Step, Tape, Trace, Traced, Types, apply,
};
use crate::mesh::AxisSet;
use crate::ops::{Backward, add_tangents};
use crate::shape::Type;

/// A graph from the tangents of some sources to those of some outputs. It captures the values that
/// the derivative rules used.
pub(super) struct Linear(Traced);

impl Linear {
    /// Along `copies`, each device has its own copy of a replicated source, and so its own
    /// cotangent.
    pub fn new(tape: &Tape, sources: &[Tensor], outputs: &[&Tensor], copies: AxisSet) -> Self {
        let path = Path::new(tape, sources, outputs);
        let trace = Trace::open_nested();
        let tangent = |source: &Tensor| {
            let ty = source.ty();
            Some(graph::input(if ty.dtype.is_float() {
                ty.with_varying(ty.varying | copies)
            } else {
                ty.clone()
            }))
        };
        let tangents = path.push(sources.iter().map(tangent).collect(), defer_or_apply);
        let finish = |(tangent, output): (Option<Tensor>, &&Tensor)| {
            tangent.unwrap_or_else(|| output.zeros_like()).widen(output.ty().varying)
        };
        let tangents: Vec<_> = tangents.into_iter().zip(outputs).map(finish).collect();
        Self(trace.close(&tangents))
    }

    /// The cotangent of each source, from one for each output.
    pub fn transpose(&self, given: &[&Tensor]) -> Vec<Tensor> {
        let Traced { graph, captures } = &self.0;
        let (sources, captured) = graph.inputs.split_at(graph.inputs.len() - captures.len());

        // What no tangent reaches is not transposed but computed, such as the cosine in a sine's
        // rule.
        let mut known: Vec<Option<Tensor>> = vec![None; graph.types.len()];
        captured
            .iter()
            .zip(captures)
            .for_each(|(&value, tensor)| known[value] = Some(tensor.clone()));
        let mut linear = Vec::new();
        for node in &graph.nodes {
            let inputs: Option<Vec<_>> =
                node.inputs.iter().map(|&value| known[value].as_ref()).collect();
            let Some(inputs) = inputs else {
                linear.push(node);
                continue;
            };
            let _site = SiteGuard::new(node.site);
            let results = apply(node.op.clone(), &inputs);
            node.outputs
                .clone()
                .zip(results)
                .for_each(|(value, tensor)| known[value] = Some(tensor));
        }

        let mut cotangents: Vec<Option<Tensor>> = vec![None; graph.types.len()];
        let add = |sum: &mut Option<Tensor>, term| *sum = add_tangents(sum.take(), term);
        for (&value, cotangent) in graph.outputs.iter().zip(given) {
            if known[value].is_none() {
                add(&mut cotangents[value], Some(cotangent.widen(graph.types[value].varying)));
            }
        }
        for node in linear.into_iter().rev() {
            let outputs: Vec<_> =
                node.outputs.clone().map(|value| cotangents[value].take()).collect();
            if outputs.iter().all(Option::is_none) {
                continue;
            }
            let input = |&value: &usize| {
                known[value].as_ref().map_or(Input::Linear(&graph.types[value]), Input::Known)
            };
            let _site = SiteGuard::new(node.site);
            let terms =
                node.op.transpose(&node.inputs.iter().map(input).collect::<Vec<_>>(), &outputs);
            node.inputs
                .iter()
                .zip(terms)
                .for_each(|(&value, term)| add(&mut cotangents[value], term));
        }
        let zeros = |ty: &Type| Tensor::filled(&ty.shape, Scalar::zero(ty.dtype)).widen(ty.varying);
        sources
            .iter()
            .map(|&value| cotangents[value].take().unwrap_or_else(|| zeros(&graph.types[value])))
            .collect()
    }
}

fn defer_or_apply(step: &Step, tangents: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
    if step.node.op.backward().is_none() {
        return by_rule(step, tangents);
    }
    let wanted = tangents.iter().map(Option::is_some).collect();
    let deferred = Deferred { op: step.node.op.clone(), wanted, results: step.outputs.len() };
    let inputs: Vec<_> =
        step.inputs.iter().chain(&step.outputs).chain(tangents.iter().flatten()).collect();
    apply(Arc::new(deferred), &inputs)
        .into_iter()
        .map(|tangent| tangent.dtype().is_float().then_some(tangent))
        .collect()
}

/// Stands for the tangents of an operation that has a backward rule, which is its transpose. It
/// takes the operation's inputs, its results, and the tangents of the wanted inputs.
struct Deferred {
    op: Arc<dyn Op>,
    wanted: Vec<bool>,
    results: usize,
}

const ONLY_TRANSPOSED: &str = "a linear graph is only ever transposed";

impl Op for Deferred {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn write_key(&self, _: &mut Key) {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        Ok(inputs[self.wanted.len()..][..self.results].iter().copied().cloned().collect())
    }

    fn lower(&self, _: &mut Lowering, _: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn jvp(&self, _: &[Tensor], _: &[Tensor], _: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn transpose(&self, inputs: &[Input], cotangents: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
        let values = inputs[..self.wanted.len() + self.results].iter().map(|input| match input {
            Input::Known(value) => *value,
            Input::Linear(_) => unreachable!("values do not depend on tangents"),
        });
        let values: Vec<_> = values.collect();
        let (operands, results) = values.split_at(self.wanted.len());
        let rule = self.op.backward().expect("it was deferred for its rule");
        let pulled = rule.cotangents(operands, results, cotangents, &self.wanted);
        let pulled = pulled.into_iter().zip(&self.wanted).filter(|(_, wanted)| **wanted);
        values.iter().map(|_| None).chain(pulled.map(|(cotangent, _)| cotangent)).collect()
    }

    fn backward(&self) -> Option<&dyn Backward> {
        None
    }

    fn fuse(&self, _: &dyn Op) -> Option<Arc<dyn Op>> {
        None
    }
}
