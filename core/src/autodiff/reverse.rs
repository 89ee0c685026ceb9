//! Records a function's tangents as a linear graph, and transposes that.

use std::sync::Arc;

use super::forward::{Path, Tangents, by_rule, or_zeros};
use crate::Tensor;
use crate::cache::Key;
use crate::error::OrPanic;
use crate::graph::{
    self, Batch, Graph, Input, Lowering, Mapped, Nested, Op, SiteGuard, Ssa, Step, Tape, Trace,
    Types, apply, apply_unwidened,
};
use crate::mesh::AxisSet;
use crate::ops::add_tangents;
use crate::shape::Type;

/// How reverse mode treats an operation whose forward rule it does not transpose.
pub(crate) struct Reverse {
    pub rule: Arc<dyn Backward>,
    /// What replaces the operation, if the rule needs residuals: it gives those after the results.
    pub with_residuals: Option<Arc<dyn Op>>,
}

impl Reverse {
    pub fn by(rule: Arc<dyn Backward>) -> Self {
        Self { rule, with_residuals: None }
    }
}

/// A reverse-mode rule. It is written in differentiable operations, which gives higher orders.
pub(crate) trait Backward: Send + Sync {
    /// The cotangent of each wanted input.
    fn cotangents(&self, pull: &Pull) -> Tangents;
}

/// What a reverse-mode rule works from.
pub(crate) struct Pull<'a> {
    pub inputs: &'a [Tensor],
    /// The results, and then any residuals.
    pub results: &'a [Tensor],
    /// Those of the results. At least one is not zero.
    pub cotangents: &'a [Option<Tensor>],
    pub wanted: &'a [bool],
    /// The mesh axes along which all cotangents vary, even those of replicated values.
    pub copies: AxisSet,
}

impl Pull<'_> {
    /// The cotangents of the wanted inputs of `function`, which is computed anew for this.
    pub fn through(&self, function: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Tangents {
        let tape = Tape::start();
        let marked: Vec<_> = self.inputs.iter().map(Tensor::marked).collect();
        let results = function(&marked);
        let given = results.iter().zip(self.cotangents).filter(|(_, given)| given.is_some());
        let (outputs, cotangents): (Vec<_>, Vec<_>) = given.map(|(y, dy)| (y, dy.clone())).unzip();
        let linear = Linear::new(&tape, &only(self.wanted, &marked), &outputs, self.copies);
        spread(self.wanted, linear.or_panic("grad").transpose(&cotangents))
    }
}

impl Graph {
    /// Checks ahead that reverse mode will pass from the `wanted` inputs to the outputs, so that a
    /// mistake is reported at the user's line. It records nothing.
    pub fn check_reversible(&self, wanted: &[bool]) -> Result<(), String> {
        if !self.holds(&|op| op.name() == "while_loop") {
            return Ok(());
        }
        let (_trial, tape) = (Trace::open_nested(), Tape::start());
        let inputs: Vec<_> = self.input_types().cloned().map(graph::input).collect();
        let outputs = self.call(&inputs);
        Linear::new(&tape, &only(wanted, &inputs), &Vec::from_iter(&outputs), AxisSet::NONE)
            .map(drop)
    }
}

/// The items that are marked.
pub(crate) fn only<T: Clone>(marked: &[bool], items: &[T]) -> Vec<T> {
    items.iter().zip(marked).filter(|(_, marked)| **marked).map(|(item, _)| item.clone()).collect()
}

/// Undoes [`only`]: the next of `items` at each marked place, and `None` at the others.
pub(crate) fn spread<T>(marked: &[bool], items: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
    let mut items = items.into_iter();
    marked.iter().map(|&marked| if marked { items.next() } else { None }).collect()
}

/// A graph from the tangents of some sources to those of some outputs.
pub(crate) struct Linear {
    graph: Graph,
    /// The values that the derivative rules used, which are the graph's last inputs.
    pub residuals: Vec<Tensor>,
}

impl Linear {
    /// Along `copies`, each device has its own copy of a replicated source, and so its own
    /// cotangent.
    pub fn new(
        tape: &Tape,
        sources: &[Tensor],
        outputs: &[&Tensor],
        copies: AxisSet,
    ) -> Result<Self, String> {
        let path = Path::new(tape, sources, outputs)?;
        let trace = Trace::open_nested();
        let varying =
            |ty: &Type| if ty.dtype.is_float() { ty.varying | copies } else { ty.varying };
        let tangent = |x: &Tensor| Some(graph::input(x.ty().with_varying(varying(x.ty()))));
        let tangents = path.push(sources.iter().map(tangent).collect(), |step, tangents| {
            defer_or_apply(tape, step, tangents)
        })?;
        let finish = |(tangent, y): (_, &&Tensor)| or_zeros(tangent, y).widen(varying(y.ty()));
        let tangents: Vec<_> = tangents.iter().zip(outputs).map(finish).collect();
        let traced = trace.close(&tangents)?;
        Ok(Self { graph: traced.graph, residuals: traced.captures })
    }

    /// For each source, whether any of the marked outputs depends on it.
    pub fn reached_from(&self, outputs: &[bool]) -> Vec<bool> {
        let Graph { nodes, types, inputs, .. } = &self.graph;
        let live = graph::live_values(nodes, &only(outputs, &self.graph.outputs), 0, types.len());
        inputs[..inputs.len() - self.residuals.len()].iter().map(|&value| live[value]).collect()
    }

    /// The cotangent of each source, from one for each output.
    pub fn transpose(&self, given: &[Option<Tensor>]) -> Vec<Tensor> {
        self.transpose_at(&self.residuals, given)
    }

    /// As [`Self::transpose`], with other values for the residuals.
    pub fn transpose_at(&self, residuals: &[Tensor], given: &[Option<Tensor>]) -> Vec<Tensor> {
        let graph = &self.graph;
        let (sources, captured) = graph.inputs.split_at(graph.inputs.len() - residuals.len());

        // What no tangent reaches is not transposed but computed, such as the cosine in a sine's
        // rule.
        let mut known: Vec<Option<Tensor>> = vec![None; graph.types.len()];
        captured.iter().zip(residuals).for_each(|(&at, tensor)| known[at] = Some(tensor.clone()));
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
            node.outputs.iter().zip(results).for_each(|(&at, tensor)| known[at] = Some(tensor));
        }

        let mut cotangents: Tangents = vec![None; graph.types.len()];
        let add = |sum: &mut Option<Tensor>, term| *sum = add_tangents(sum.take(), term);
        for (&value, cotangent) in graph.outputs.iter().zip(given) {
            if let (None, Some(cotangent)) = (&known[value], cotangent) {
                add(&mut cotangents[value], Some(cotangent.widen(graph.types[value].varying)));
            }
        }
        for node in linear.into_iter().rev() {
            let outputs: Vec<_> = node.outputs.iter().map(|&at| cotangents[at].take()).collect();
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
        let finish = |&value: &usize| {
            let ty = &graph.types[value];
            cotangents[value].take().unwrap_or_else(|| Tensor::zeros_of(ty)).widen(ty.varying)
        };
        sources.iter().map(finish).collect()
    }
}

fn defer_or_apply(
    tape: &Tape,
    step: &Step,
    tangents: &[Option<Tensor>],
) -> Result<Tangents, String> {
    let wanted: Vec<_> = tangents.iter().map(Option::is_some).collect();
    let beyond =
        |(dx, x): (&Option<Tensor>, &Tensor)| Some(dx.as_ref()?.ty().varying - x.ty().varying);
    let copies = tangents.iter().zip(&step.inputs).filter_map(beyond).collect();
    let reverse = step.node.op.reverse(&wanted, copies);
    let at_site = |why| format!("in the {} at {}, {why}", step.node.op.name(), step.node.site);
    let Some(Reverse { rule, with_residuals }) = reverse.map_err(at_site)? else {
        return Ok(by_rule(step, tangents));
    };
    let residuals = with_residuals.map(|op| tape.extend(step, op)).unwrap_or_default();
    let widen =
        |(dx, x): (&Option<Tensor>, &Tensor)| Some(dx.as_ref()?.widen(x.ty().varying | copies));
    let tangents: Vec<_> = tangents.iter().zip(&step.inputs).filter_map(widen).collect();
    let inputs = step.inputs.iter().chain(&step.outputs).chain(&residuals).chain(&tangents);
    let deferred = Deferred { rule, wanted, copies, results: step.outputs.len() };
    let results = apply_unwidened(Arc::new(deferred), &inputs.collect::<Vec<_>>());
    Ok(results.into_iter().map(|tangent| tangent.dtype().is_float().then_some(tangent)).collect())
}

/// Stands for the tangents of an operation that has a backward rule, which is its transpose. It
/// takes the operation's inputs, results and residuals, and the tangents of the wanted inputs.
struct Deferred {
    rule: Arc<dyn Backward>,
    wanted: Vec<bool>,
    copies: AxisSet,
    results: usize,
}

const ONLY_TRANSPOSED: &str = "a linear graph is only ever transposed";

impl Op for Deferred {
    fn name(&self) -> &'static str {
        "grad"
    }

    fn write_key(&self, _: &mut Key) {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let results = &inputs[self.wanted.len()..][..self.results];
        Ok(results.iter().map(|ty| ty.with_varying(ty.varying | self.copies)).collect())
    }

    fn lower(&self, _: &mut Lowering, _: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn jvp(&self, _: &[Tensor], _: &[Tensor], _: &[Option<Tensor>]) -> Tangents {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn transpose(&self, inputs: &[Input], cotangents: &[Option<Tensor>]) -> Tangents {
        let Self { rule, wanted, copies, .. } = self;
        let count = inputs.len() - wanted.iter().filter(|wanted| **wanted).count();
        let values = inputs[..count].iter().map(|input| match input {
            Input::Known(value) => Tensor::clone(value),
            Input::Linear(_) => unreachable!("values do not depend on tangents"),
        });
        let values: Vec<_> = values.collect();
        let (inputs, results) = values.split_at(wanted.len());
        let pull = Pull { inputs, results, cotangents, wanted, copies: *copies };
        std::iter::repeat_n(None, count).chain(only(wanted, &rule.cotangents(&pull))).collect()
    }

    fn batch(&self, _: &Batch) -> Vec<Mapped> {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn reverse(&self, _: &[bool], _: AxisSet) -> Result<Option<Reverse>, String> {
        unreachable!("{ONLY_TRANSPOSED}")
    }

    fn nested(&self) -> Option<&dyn Nested> {
        None
    }
}
