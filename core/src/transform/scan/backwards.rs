//! Reverse mode through a scan: the loop keeps its residuals, and a second one goes back.

use std::cell::RefCell;
use std::sync::Arc;

use super::{CHECKED, Order, Scan, settle};
use crate::Tensor;
use crate::autodiff::{Backward, Linear, Pull, Reverse, Tangents, only, or_zeros, spread};
use crate::graph::{self, Graph, Tape, Traced, as_op, trace_nested};
use crate::mesh::AxisSet;
use crate::ops;

/// Splits the step into what runs on the way forward, and a linear graph for the way back.
pub(super) fn split(scan: Arc<Scan>, wanted: &[bool], copies: AxisSet) -> Result<Reverse, String> {
    let mut marked = wanted.to_vec();
    let passed = settle(&mut marked, scan.carries, |marked| scan.step.passes_tangents(marked));
    let mut linear = None;
    let Traced { graph, .. } = trace_nested(|| {
        let tape = Tape::start();
        let inputs: Vec<_> = scan.step.input_types().cloned().map(graph::input).collect();
        let results = scan.step.call(&inputs);
        let outputs = only(&passed, &results.iter().collect::<Vec<_>>());
        let made = Linear::new(&tape, &only(&marked, &inputs), &outputs, copies)?;
        Ok([&results[..], &linear.insert(made).residuals].concat())
    })?;

    // Only a residual that changes from step to step, and is not an entry, has to be kept.
    let (results, residuals) = graph.outputs.split_at(scan.step.outputs.len());
    let [_, entries, captures] = scan.kinds(&graph.inputs);
    let changes = graph.depends_on_first(scan.carries + scan.entries);
    let (mut kept, mut fixed) = (results.to_vec(), Vec::new());
    let source = |&value: &usize| match entries.iter().position(|&entry| entry == value) {
        Some(at) => Some(Stacked::Input(scan.carries + at)),
        None if changes[value] => {
            kept.push(value);
            Some(Stacked::Result(kept.len() - 1))
        }
        None => {
            fixed.push(value);
            None
        }
    };
    let sources = residuals.iter().map(source).collect();
    let with_residuals = as_op(Scan { step: graph.part(&graph.inputs, &kept), ..*scan });
    let rule = Backwards {
        linear: linear.expect("the step has been traced"),
        fixed: graph.part(captures, &fixed),
        scan,
        sources,
        marked,
        passed,
    };
    Ok(Reverse { rule: Arc::new(rule), with_residuals: Some(with_residuals) })
}

/// Where the values of a residual at all steps are.
#[derive(Clone, Copy)]
enum Stacked {
    Input(usize),
    Result(usize),
}

/// The loop that takes cotangents back through the steps of a scan.
struct Backwards {
    scan: Arc<Scan>,
    /// The step's derivative, from its `marked` inputs to the outputs that they have `passed` to.
    linear: Linear,
    marked: Vec<bool>,
    passed: Vec<bool>,
    /// For each residual. One without a source is the same at all steps.
    sources: Vec<Option<Stacked>>,
    /// Computes those from what the step captures.
    fixed: Graph,
}

impl Backwards {
    /// For each input, whether a cotangent reaches it. Zeros for the others could turn into NaN.
    fn reached(&self, cotangents: &[Option<Tensor>]) -> Vec<bool> {
        let mut given: Vec<_> = cotangents.iter().map(Option::is_some).collect();
        settle(&mut given, self.scan.carries, |given| {
            let sources = self.linear.reached_from(&only(&self.passed, given));
            spread(&self.marked, sources).into_iter().map(|is| is == Some(true)).collect()
        })
    }
}

impl Backward for Backwards {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let Self { scan, linear, marked, passed, sources, .. } = self;
        let reached = self.reached(pull.cotangents).into_iter().zip(marked);
        let reached: Vec<_> =
            reached.map(|(is_reached, is_marked)| is_reached && *is_marked).collect();
        let ([_, _, captures], [carried, _, summed]) =
            (scan.kinds(pull.inputs), scan.kinds(&reached));
        let fixed = self.fixed.call(captures);
        let (d_state, d_results) = pull.cotangents.split_at(scan.carries);

        let last = d_state.iter().zip(pull.results).collect::<Vec<_>>();
        let last = only(carried, &last).into_iter().map(|(dy, y)| or_zeros(dy, y));
        let captures = only(summed, captures);
        let sums = captures.iter().map(|capture| capture.zeros_like().widened_float());
        let carries = last.len();
        let initial: Vec<_> = last.chain(sums).map(|zero| zero.widen(pull.copies)).collect();
        let stacked = sources.iter().flatten().map(|source| match *source {
            Stacked::Input(at) => pull.inputs[at].clone(),
            Stacked::Result(at) => pull.results[at].clone(),
        });
        let over: Vec<_> = stacked.chain(d_results.iter().flatten().cloned()).collect();

        let is_postponed = RefCell::new(Vec::new());
        let step = |state: &[Tensor], entry: &[Tensor]| {
            let kept = bytes(entry);
            let (mut entry, mut fixed) = (entry.iter().cloned(), fixed.iter().cloned());
            let next =
                |source: &Option<_>| if source.is_some() { entry.next() } else { fixed.next() };
            let residuals: Vec<_> = sources.iter().filter_map(next).collect();
            let mut given = spread(carried, state[..carries].to_vec());
            given.extend(d_results.iter().map(|all| all.as_ref().and_then(|_| entry.next())));
            let pulled = linear.transpose_at(&residuals, &only(passed, &given));
            let mut pulled = only(&only(marked, &reached), &pulled);
            let terms = pulled.split_off(pulled.len() - captures.len());
            let factors = postponed(&terms, (kept + bytes(&pulled[carries..])) / 2);
            is_postponed.replace(factors.iter().map(Option::is_some).collect());
            let sums =
                state[carries..].iter().zip(terms).zip(&factors).map(|((sum, term), factors)| {
                    if factors.is_some() { sum.clone() } else { sum + term.widened_float() }
                });
            pulled.splice(carries..carries, sums);
            pulled.extend(factors.into_iter().flatten().flatten());
            Ok(pulled)
        };
        let order = Order { is_reversed: !scan.order.is_reversed, ..scan.order };
        let mut pulled = order.scan(&initial, &over, &step).expect(CHECKED);
        // The sums belong to the captures, which are the last inputs.
        let mut sums: Vec<_> = pulled.drain(carries..carries + captures.len()).collect();
        for (sum, _) in sums.iter_mut().zip(is_postponed.take()).rev().filter(|pair| pair.1) {
            let factors = pulled.split_off(pulled.len() - 2);
            *sum = ops::from_factors([&factors[0], &factors[1]]).widen(sum.ty().varying);
        }
        pulled.extend(sums.iter().zip(&captures).map(|(sum, capture)| sum.cast(capture.dtype())));
        spread(&reached, pulled)
    }
}

fn bytes(tensors: &[Tensor]) -> usize {
    tensors.iter().map(|tensor| tensor.ty().bytes()).sum()
}

/// The factors of those terms that are better multiplied once, after the loop: a step with few rows
/// would spend its time on reading and writing the sum. They take at most `room` bytes of each step.
fn postponed(terms: &[Tensor], mut room: usize) -> Vec<Option<[Tensor; 2]>> {
    let factors = |term: &Tensor| {
        let factors = ops::factors(term).filter(|factors| bytes(factors) < term.ty().bytes())?;
        room = room.checked_sub(bytes(&factors))?;
        Some(factors)
    };
    terms.iter().map(factors).collect()
}
