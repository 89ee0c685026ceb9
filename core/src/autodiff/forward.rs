//! Pushes tangents along a tape.

use rustc_hash::FxHashMap;

use crate::Tensor;
use crate::graph::{self, Graph, SiteGuard, Step, Tape, Trace, Value};

/// A tangent or cotangent for each of some tensors, where `None` is zero.
pub(crate) type Tangents = Vec<Option<Tensor>>;

/// The results of `function`, and their tangents.
pub(crate) fn with_tangents(
    inputs: &[Tensor],
    tangents: &[Option<Tensor>],
    function: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
) -> (Vec<Tensor>, Tangents) {
    let tape = Tape::start();
    // An input without a tangent stays itself, so that a loop can see it come back unchanged.
    let mark = |(input, tangent): (&Tensor, &Option<Tensor>)| match tangent {
        Some(_) => input.marked(),
        None => input.clone(),
    };
    let marked: Vec<_> = inputs.iter().zip(tangents).map(mark).collect();
    let results = function(&marked);
    let given = marked.into_iter().zip(tangents).filter(|(_, tangent)| tangent.is_some());
    let (sources, tangents): (Vec<_>, _) = given.map(|(at, to)| (at, to.clone())).unzip();
    let path = Path::new(&tape, &sources, &results.iter().collect::<Vec<_>>());
    let tangents = path.expect("the results are the function's own").forward(tangents);
    (results, tangents)
}

/// The tangent of a function with one input and one result.
pub(crate) fn tangent_of(
    input: &Tensor,
    tangent: &Tensor,
    function: impl FnOnce(&Tensor) -> Tensor,
) -> Option<Tensor> {
    let inputs = std::slice::from_ref(input);
    with_tangents(inputs, &[Some(tangent.clone())], |x| vec![function(&x[0])]).1.remove(0)
}

/// The tangent, or zeros like the tensor that it belongs to.
pub(crate) fn or_zeros(tangent: &Option<Tensor>, of: &Tensor) -> Tensor {
    tangent.clone().unwrap_or_else(|| of.zeros_like())
}

impl Graph {
    /// Which outputs have a tangent if the marked inputs have one. It records nothing.
    pub fn passes_tangents(&self, marked: &[bool]) -> Vec<bool> {
        let _trial = Trace::open_nested();
        let inputs: Vec<_> = self.input_types().cloned().map(graph::input).collect();
        let tangents: Tangents =
            inputs.iter().zip(marked).map(|(input, has)| has.then(|| input.clone())).collect();
        let (_, tangents) = with_tangents(&inputs, &tangents, |inputs| self.call(inputs));
        tangents.iter().map(Option::is_some).collect()
    }
}

pub(super) fn by_rule(step: &Step, tangents: &[Option<Tensor>]) -> Tangents {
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
    /// The sources were made after the tape started. Fails if an output has escaped its trace.
    pub fn new(tape: &Tape, sources: &[Tensor], outputs: &[&Tensor]) -> Result<Self, String> {
        let values = tape.values(&sources.iter().collect::<Vec<_>>())?;
        let float = |(value, source): (Value, &Tensor)| source.dtype().is_float().then_some(value);
        let sources: Vec<_> = values.into_iter().zip(sources).map(float).collect();
        let sinks = tape.values(outputs)?;
        let steps = tape.steps(&sources.iter().flatten().copied().collect::<Vec<_>>(), &sinks);
        Ok(Self { sources, sinks, steps })
    }

    /// The tangent of each output, from those of the sources.
    pub fn forward(&self, tangents: Tangents) -> Tangents {
        let pushed = self.push(tangents, |step, tangents| Ok(by_rule(step, tangents)));
        pushed.expect("every operation has a forward rule")
    }

    /// Applies `rule` to each step that some tangent reaches.
    pub fn push(
        &self,
        tangents: Tangents,
        rule: impl Fn(&Step, &[Option<Tensor>]) -> Result<Tangents, String>,
    ) -> Result<Tangents, String> {
        let given =
            self.sources.iter().zip(tangents).filter_map(|(value, tangent)| value.zip(tangent));
        let mut known: FxHashMap<Value, Tensor> = given.collect();
        for step in &self.steps {
            let tangents: Vec<_> =
                step.node.inputs.iter().map(|input| known.get(input).cloned()).collect();
            if tangents.iter().any(Option::is_some) {
                let _site = SiteGuard::new(step.node.site);
                let results = step.node.outputs.iter().zip(rule(step, &tangents)?);
                known.extend(results.filter_map(|(&value, tangent)| Some((value, tangent?))));
            }
        }
        Ok(self.sinks.iter().map(|sink| known.get(sink).cloned()).collect())
    }
}
