//! Does the arithmetic that ends in new state, such as an optimizer's, in one kernel and in place.
//!
//! XLA gives each result a loop of its own, which reads its operands again, and hands each loop to
//! its threads. It also copies a weight whose update need not wait for all who read it.

use gradlo_kernels::{Formula, Source, Step};
use rustc_hash::FxHashMap;

use super::arithmetic::Arithmetic;
use super::broadcast::Broadcast;
use super::collective::Widen;
use super::function::Function;
use super::identity::Identity;
use crate::graph::{Graph, Node, Target, Value, is_finding_nans, late};
use crate::{DType, KernelCall};

/// The values of a longer formula would not stay in cache.
const MAX_STEPS: usize = 256;

/// The step of an operation from those of its inputs, or `None` if it changes nothing.
type Rule = fn(usize, usize) -> Option<Step>;

fn rule(node: &Node) -> Option<Rule> {
    let (op, name) = (&*node.op, node.op.name());
    if op.downcast::<Identity>().is_some() || op.downcast::<Widen>().is_some() {
        return Some(|_, _| None);
    }
    Some(match name {
        _ if op.downcast::<Arithmetic>().is_none() && op.downcast::<Function>().is_none() => {
            return None;
        }
        "add" => |a, b| Some(Step::Add(a, b)),
        "subtract" => |a, b| Some(Step::Subtract(a, b)),
        "multiply" | "square" => |a, b| Some(Step::Multiply(a, b)),
        "divide" => |a, b| Some(Step::Divide(a, b)),
        "negate" => |a, _| Some(Step::Negate(a)),
        "sign" => |a, _| Some(Step::Sign(a)),
        "sqrt" => |a, _| Some(Step::Sqrt(a)),
        "rsqrt" => |a, _| Some(Step::Rsqrt(a)),
        _ => return None,
    })
}

/// Results that share values, and so have one shape.
#[derive(Clone, Default, Hash)]
struct Group {
    steps: Vec<Step>,
    /// The kernel's input for each source.
    sources: Vec<usize>,
    /// The step of each result.
    results: Vec<usize>,
}

impl Graph {
    /// `aliases` gives, for each input, the output that takes its place in memory.
    pub(crate) fn update_in_one_pass(&mut self, target: &Target, aliases: &[Option<usize>]) {
        if !target.has_kernels || is_finding_nans() || aliases.iter().all(Option::is_none) {
            return;
        }
        let (mut inputs, mut outputs, mut groups, mut site) =
            (Vec::new(), Vec::new(), Vec::new(), None);
        let (mut places, mut is_taken) = (FxHashMap::default(), vec![false; self.nodes.len()]);
        let (numbers, mut is_output) = (self.numbers(), vec![false; self.types.len()]);
        self.outputs.iter().for_each(|&value| is_output[value] = true);
        let state: FxHashMap<Value, Value> = aliases
            .iter()
            .zip(&self.inputs)
            .filter_map(|(output, &input)| Some((self.outputs[(*output)?], input)))
            .collect();
        for members in self.tails(&numbers) {
            let nodes = || members.iter().map(|&at| &self.nodes[at]);
            if members.len() > MAX_STEPS / 3
                || !nodes().any(|node| state.contains_key(&node.outputs[0]))
            {
                continue;
            }
            let (mut group, mut steps) = (Group::default(), FxHashMap::default());
            for node in nodes() {
                let [a, b] = [node.inputs[0], node.inputs[node.inputs.len() - 1]].map(|value| {
                    let value = numbers[value].unwrap_or(value);
                    *steps.entry(value).or_insert_with(|| {
                        group.steps.push(Step::Load(group.sources.len()));
                        group.sources.push(*places.entry(value).or_insert_with(|| {
                            inputs.push(value);
                            inputs.len() - 1
                        }));
                        group.steps.len() - 1
                    })
                });
                let step = rule(node).and_then(|rule| rule(a, b)).map_or(a, |step| {
                    group.steps.push(step);
                    group.steps.len() - 1
                });
                steps.insert(node.outputs[0], step);
                if is_output[node.outputs[0]] {
                    group.results.push(step);
                    outputs.push(node.outputs[0]);
                }
                site = Some(node.site);
            }
            members.iter().for_each(|&at| is_taken[at] = true);
            groups.push(group);
        }
        let Some(site) = site else { return };
        let in_place: Vec<_> =
            outputs.iter().map(|output| places.get(state.get(output)?).copied()).collect();
        let flops: usize = self
            .nodes
            .iter()
            .zip(&is_taken)
            .filter(|pair| *pair.1)
            .map(|pair| self.types[pair.0.outputs[0]].len())
            .sum();
        let op = late("update", move |code, inputs, results| {
            code.flops += flops as f64;
            code.kernel_in_place(
                "updating state",
                groups.clone(),
                (inputs, &in_place),
                results,
                |groups, call| run(groups, call),
            )
        });
        let mut is_taken = is_taken.into_iter();
        self.nodes.retain(|_| is_taken.next() == Some(false));
        self.nodes.push(Node { op, inputs: inputs.into(), outputs: outputs.into(), site });
    }

    /// For each value that repeats a scalar, that scalar.
    fn numbers(&self) -> Vec<Option<Value>> {
        let mut numbers = vec![None; self.types.len()];
        for node in self.nodes.iter().filter(|node| node.op.downcast::<Broadcast>().is_some()) {
            numbers[node.outputs[0]] =
                Some(node.inputs[0]).filter(|&value| self.types[value].rank() == 0);
        }
        numbers
    }

    /// The nodes of f32 arithmetic that only outputs and other such nodes use, in groups of those
    /// that share a value.
    fn tails(&self, numbers: &[Option<Value>]) -> Vec<Vec<usize>> {
        let mut is_used_elsewhere = vec![false; self.types.len()];
        let (mut leaders, mut members) = (Vec::from_iter(0..self.types.len()), Vec::new());
        let find = |leaders: &mut [Value], mut value: Value| {
            while leaders[value] != value {
                leaders[value] = leaders[leaders[value]];
                value = leaders[value];
            }
            value
        };
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let (made, ty) = (node.outputs[0], &self.types[node.outputs[0]]);
            if is_used_elsewhere[made]
                || ty.dtype != DType::F32
                || ty.len() < 2
                || rule(node).is_none()
            {
                node.inputs.iter().for_each(|&input| is_used_elsewhere[input] = true);
                continue;
            }
            members.push(at);
            for &input in node.inputs.iter().filter(|&&input| numbers[input].is_none()) {
                let leader = find(&mut leaders, input);
                leaders[leader] = find(&mut leaders, made);
            }
        }
        let mut groups = std::collections::BTreeMap::<Value, Vec<usize>>::new();
        for &at in members.iter().rev() {
            groups.entry(find(&mut leaders, self.nodes[at].outputs[0])).or_default().push(at);
        }
        groups.into_values().collect()
    }
}

fn run(groups: &[Group], call: &mut KernelCall) {
    let outputs =
        groups.iter().flat_map(|group| &group.results).map(|&step| (step, call.output::<f32>()));
    let outputs: Vec<_> = outputs.collect();
    // XLA may find that an input of one group is the state of another, which must then be copied.
    let mut first = 0;
    let sources = groups.iter().map(|group| {
        let own = first..first + group.results.len();
        first = own.end;
        Vec::from_iter(group.sources.iter().map(|&input| match call.place_of(input) {
            None => Ok(Source::Values(call.input(input))),
            Some(output) if own.contains(&output) => Ok(Source::Output(output - own.start)),
            Some(output) => Err(outputs[output].1.to_vec()),
        }))
    });
    let (sources, mut outputs) = (Vec::from_iter(sources), outputs.into_iter());
    let formulas = groups.iter().zip(&sources).map(|(group, sources)| Formula {
        steps: &group.steps,
        sources: sources
            .iter()
            .map(|source| {
                source.as_ref().map_or_else(|copy| Source::Values(copy), |&source| source)
            })
            .collect(),
        outputs: outputs.by_ref().take(group.results.len()).collect(),
    });
    gradlo_kernels::apply(formulas.collect(), call.threads());
}
