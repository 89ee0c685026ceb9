//! Pushes tangents along a tape.

use rustc_hash::FxHashMap;

use crate::Tensor;
use crate::graph::{SiteGuard, Step, Tape, Tensors, Value};

/// The tangent of each result of `function`, where `None` is zero.
pub(crate) fn tangents_of(
    inputs: &[Tensor],
    tangents: &[Option<Tensor>],
    function: impl FnOnce(&[Tensor]) -> Tensors,
) -> Vec<Option<Tensor>> {
    let tape = Tape::start();
    let sources: Vec<_> = inputs.iter().map(Tensor::marked).collect();
    let results = function(&sources);
    push(&tape, &sources, tangents.to_vec(), &results.iter().collect::<Vec<_>>())
}

/// The tangent of each output, from those of the marked `sources`.
pub(super) fn push(
    tape: &Tape,
    sources: &[Tensor],
    tangents: Vec<Option<Tensor>>,
    outputs: &[&Tensor],
) -> Vec<Option<Tensor>> {
    Path::new(tape, sources, outputs).push(tangents, by_rule)
}

pub(super) fn by_rule(step: &Step, tangents: &[Option<Tensor>]) -> Vec<Option<Tensor>> {
    step.node.op.jvp(&step.inputs, &step.outputs, tangents)
}

/// The operations through which some outputs depend on some sources.
pub(super) struct Path {
    /// `None` for a source that is not a float.
    sources: Vec<Option<Value>>,
    sinks: Vec<Value>,
    steps: Vec<Step>,
}

impl Path {
    pub fn new(tape: &Tape, sources: &[Tensor], outputs: &[&Tensor]) -> Self {
        let values = tape.values(&sources.iter().collect::<Vec<_>>());
        let float = |(value, source): (Value, &Tensor)| source.dtype().is_float().then_some(value);
        let sources: Vec<_> = values.into_iter().zip(sources).map(float).collect();
        let sinks = tape.values(outputs);
        let steps = tape.steps(&sources.iter().flatten().copied().collect::<Vec<_>>(), &sinks);
        Self { sources, sinks, steps }
    }

    /// Applies `rule` to each step that some tangent reaches.
    pub fn push(
        self,
        tangents: Vec<Option<Tensor>>,
        rule: impl Fn(&Step, &[Option<Tensor>]) -> Vec<Option<Tensor>>,
    ) -> Vec<Option<Tensor>> {
        let given = self
            .sources
            .into_iter()
            .zip(tangents)
            .filter_map(|(value, tangent)| value.zip(tangent));
        let mut known: FxHashMap<Value, Tensor> = given.collect();
        for step in self.steps {
            let tangents: Vec<_> =
                step.node.inputs.iter().map(|input| known.get(input).cloned()).collect();
            if tangents.iter().any(Option::is_some) {
                let _site = SiteGuard::new(step.node.site);
                let results = step.node.outputs.clone().zip(rule(&step, &tangents));
                known.extend(results.filter_map(|(value, tangent)| Some((value, tangent?))));
            }
        }
        self.sinks.iter().map(|sink| known.get(sink).cloned()).collect()
    }
}
