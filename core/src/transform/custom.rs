//! Functions whose derivative the user gives.
//!
//! The rule covers the way from the arguments to the results. What the function captures, and the
//! residuals that a higher derivative passes through, are differentiated as written.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{CHECKED, transform};
use crate::autodiff::{Backward, Pull, Reverse, Tangents, or_zeros, with_tangents};
use crate::error::ensure;
use crate::graph::{
    self, Batch, Graph, Lowering, Mapped, Nested, SiteGuard, Ssa, Types, bind_nested, trace_nested,
};
use crate::mesh::AxisSet;
use crate::ops::add_tangents;
use crate::shape::Type;
use crate::{Borrowed, Tensor, Tree, tree};

/// Calls `forward`, which gives a result and residuals, and makes `backward` its reverse-mode
/// derivative: from the residuals and the result's cotangent to a tree like `at`.
///
/// Forward mode uses the transpose of `backward`, as it is near a cotangent of zero. Tensors that
/// `forward` captures are differentiated as it is written. So are, for a second derivative, the
/// residuals that are not also results.
///
/// ```
/// # use gradlo::prelude::*;
/// // Rounds on the way forward, and lets the gradient pass straight through.
/// let round = |x: &Tensor| custom_vjp(x, |x| (x.round(), ()), |(), dy| dy.clone());
/// assert_eq!(grad(&Tensor::from(1.2), |x| round(x) * 3).item::<f32>()?, 3.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn custom_vjp<B: Borrowed, R: Tree, S: Tree>(
    at: B,
    forward: impl Fn(&B::Tree) -> (R, S),
    backward: impl Fn(&S, &R) -> B::Tree,
) -> R {
    transform("custom_vjp", || {
        let (like, returned) = (at.copy(), RefCell::new(None));
        let function = |arguments: &[Tensor]| {
            let (both, _) = tree::lend::<&B::Tree, _>(&like, arguments, &forward)?;
            let tensors = [tree::cloned(&both.0), tree::cloned(&both.1)];
            returned.replace(Some(both));
            Ok(tensors)
        };
        let rule = |residuals: &[Tensor], cotangents: &[Tensor]| {
            let returned = returned.borrow();
            let (result, kept) = returned.as_ref().expect("the function is traced first");
            let _site = SiteGuard::lifted();
            let pulled = backward(&filled(kept, residuals), &filled(result, cotangents));
            tree::check_alike(&like, &pulled)
                .map_err(|how| format!("backward must return a tree like the point, but {how}"))?;
            Ok(tree::cloned(&pulled))
        };
        let results = customize(Mode::Reverse, &tree::cloned(&like), &function, &rule)?;
        Ok(filled(&returned.take().expect("the function has been traced").0, &results))
    })
}

/// Calls `function`, and makes `derivative` its derivative: from `at` and a tangent like it to the
/// result's tangent, in which it must be linear. Reverse mode follows from that.
///
/// Tensors that `function` captures are differentiated as it is written.
///
/// ```
/// # use gradlo::prelude::*;
/// // As written, the derivative would be ∞ / ∞ for a large x.
/// let softplus = |x: &Tensor| custom_jvp(x, |x| x.exp().log1p(), |x, dx| dx * x.sigmoid());
/// assert_eq!(grad(&Tensor::from(100.0), softplus).item::<f32>()?, 1.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn custom_jvp<B: Borrowed, R: Tree>(
    at: B,
    function: impl Fn(&B::Tree) -> R,
    derivative: impl Fn(&B::Tree, &B::Tree) -> R,
) -> R {
    transform("custom_jvp", || {
        let (like, returned) = (at.copy(), RefCell::new(None));
        let function = |arguments: &[Tensor]| {
            let (result, _) = tree::lend::<&B::Tree, _>(&like, arguments, &function)?;
            let tensors = [tree::cloned(&result), Vec::new()];
            returned.replace(Some(result));
            Ok(tensors)
        };
        let rule = |arguments: &[Tensor], tangents: &[Tensor]| {
            let _site = SiteGuard::lifted();
            let pushed = derivative(&filled(&like, arguments), &filled(&like, tangents));
            let returned = returned.borrow();
            tree::check_alike(returned.as_ref().expect("the function is traced first"), &pushed)
                .map_err(|how| format!("the derivative must be like the result, but {how}"))?;
            Ok(tree::cloned(&pushed))
        };
        let results = customize(Mode::Forward, &tree::cloned(&like), &function, &rule)?;
        Ok(filled(&returned.take().expect("the function has been traced"), &results))
    })
}

fn filled<T: Tree>(like: &T, tensors: &[Tensor]) -> T {
    tree::refilled(like, tensors.iter().cloned())
}

/// The direction of a rule.
#[derive(Clone, Copy, Hash, PartialEq)]
enum Mode {
    /// From the arguments and their tangents to those of the results.
    Forward,
    /// From the residuals and the results' cotangents to those of the arguments.
    Reverse,
}

/// From the arguments to the results and the residuals.
type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<[Vec<Tensor>; 2], String>;
type Rule<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>, String>;

fn inputs(types: &[Type]) -> Vec<Tensor> {
    types.iter().cloned().map(graph::input).collect()
}

/// Records the function with its rule, and returns its results and then its residuals.
fn customize(
    mode: Mode,
    arguments: &[Tensor],
    function: Function,
    rule: Rule,
) -> Result<Vec<Tensor>, String> {
    let types = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|x| x.ty().clone()));
    let mut results = 0;
    let written = trace_nested(|| {
        let both = function(&inputs(&types(arguments)))?;
        results = both[0].len();
        Ok(both.concat())
    })?;
    // The floats vary alike, so that a rule never has to sum over devices what the function shares.
    let mut varying: AxisSet = arguments.iter().map(|argument| argument.ty().varying).collect();
    loop {
        let widen = |x: &Tensor| if x.dtype().is_float() { x.widen(varying) } else { x.clone() };
        let arguments: Vec<_> = arguments.iter().map(widen).collect();
        let types = types(&arguments);
        let function = trace_nested(|| {
            Ok(written.graph.call(&[&inputs(&types)[..], &written.captures].concat()))
        })?;
        let outputs: Vec<_> = function.graph.output_types().cloned().collect();
        let before = reductions();
        let rule = trace_nested(|| match mode {
            Mode::Forward => rule(&inputs(&types), &inputs(&types)),
            Mode::Reverse => rule(&inputs(&outputs[results..]), &inputs(&outputs[..results])),
        })?;
        let all = function.graph.output_types().chain(rule.graph.output_types());
        let reached = all.map(|ty| ty.varying).collect::<AxisSet>() | varying;
        if std::mem::replace(&mut varying, reached) != reached {
            continue;
        }
        if mode == Mode::Forward {
            check_linear(&rule.graph, arguments.len())?;
        }
        let inputs = arguments.iter().chain(&function.captures).chain(&rule.captures);
        let (function, rule, arguments) = (function.graph, rule.graph, arguments.len());
        let reduces = reductions() != before;
        let op = Custom { mode, function, rule, arguments, results, varying, reduces };
        return Ok(bind_nested(op, inputs));
    }
}

fn reductions() -> usize {
    graph::scope().map_or(0, |scope| scope.reductions.get())
}

/// Checks a forward rule, whose derivative by the tangents must not depend on them. It cannot tell
/// apart the results of a loop or a branch, and trusts a rule that has one.
fn check_linear(rule: &Graph, arguments: usize) -> Result<(), String> {
    if rule.holds(&|op| op.nested().is_some()) {
        return Ok(());
    }
    let (types, of_point) =
        (Vec::from_iter(rule.input_types().cloned()), rule.depends_on_first(arguments));
    let slopes = trace_nested(|| {
        let tangents = inputs(&types[arguments..2 * arguments]);
        let all = [inputs(&types[..arguments]), tangents, inputs(&types[2 * arguments..])].concat();
        let mut given = vec![None; all.len()];
        (arguments..2 * arguments).for_each(|at| given[at] = Some(graph::input(types[at].clone())));
        let (results, slopes) = with_tangents(&all, &given, |all| rule.call(all));
        for ((result, slope), &value) in results.iter().zip(&slopes).zip(&rule.outputs) {
            ensure!(
                slope.is_some() || !of_point[value] || !result.dtype().is_float(),
                "the derivative does not use the tangent. Multiply by it, or return zeros_like"
            );
        }
        Ok(slopes.into_iter().flatten().collect())
    })?;
    let of_tangents = slopes.graph.depends_on_first(arguments);
    let is_linear = slopes.graph.outputs.iter().all(|&value| !of_tangents[value]);
    ensure!(
        is_linear,
        "the derivative is not linear in the tangent. Use custom_vjp for such a rule"
    );
    Ok(())
}

/// It takes the arguments, what the function captures, and what the rule captures.
struct Custom {
    mode: Mode,
    function: Graph,
    rule: Graph,
    arguments: usize,
    /// The number of results that are not residuals.
    results: usize,
    /// The mesh axes along which the float arguments vary.
    varying: AxisSet,
    /// Whether the rule asks for a reduction over devices, which may have had nothing to do.
    reduces: bool,
}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.mode, self.arguments, self.results).hash(state);
    }
}

impl Custom {
    /// Sorts something that there is one of for each input into the three kinds.
    fn kinds<'a, T>(&self, all: &'a [T]) -> [&'a [T]; 3] {
        let (of_function, of_rule) = all.split_at(self.function.inputs.len());
        let (arguments, captures) = of_function.split_at(self.arguments);
        [arguments, captures, of_rule]
    }

    fn call(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        self.function.call(&inputs[..self.function.inputs.len()])
    }

    /// Hands `reduces` on to an operation whose rule replays this one's.
    fn note_reductions(&self) {
        graph::scope()
            .iter()
            .for_each(|at| at.reductions.update(|n| n + usize::from(self.reduces)));
    }

    /// A residual that is also a result is read as that, so that the rule covers it too.
    fn residuals(&self, all: &[Tensor]) -> Vec<Tensor> {
        let outputs = &self.function.outputs;
        let first =
            |value| outputs.iter().position(|other| other == value).map(|at| all[at].clone());
        outputs[self.results..].iter().filter_map(first).collect()
    }

    /// Under a loss that differs between devices, so does the cotangent of a result that they
    /// share. The rule was traced for one that they share too, and gets it wherever that matters.
    fn joined(&self, cotangent: Tensor, result: &Tensor) -> Tensor {
        let apart = cotangent.ty().varying - result.ty().varying;
        let sum = cotangent.all_reduce(apart & self.varying);
        if self.reduces { sum.mean_across(apart - self.varying) } else { sum }
    }

    /// Takes tangents to the results, or cotangents to the arguments, as `mode` says.
    fn apply_rule(&self, mode: Mode, pull: &Pull, given: &[Option<Tensor>]) -> Tangents {
        let [arguments, _, captures] = self.kinds(pull.inputs);
        let (results, residuals) = (&pull.results[..self.results], self.residuals(pull.results));
        let (point, from, to) = match self.mode {
            Mode::Forward => (arguments, arguments, results),
            Mode::Reverse => (&residuals[..], results, arguments),
        };
        let rule = |directions: &[Tensor]| {
            let made = self.rule.call(&[point, directions, captures].concat());
            made.iter().zip(to).map(|(made, to)| made.widen(to.ty().varying)).collect::<Vec<_>>()
        };
        let is_float = |tensor: &Tensor| tensor.dtype().is_float();
        if given.iter().all(Option::is_none) {
            return vec![None; if mode == self.mode { to.len() } else { from.len() }];
        }
        if mode == self.mode {
            let given: Vec<_> =
                given.iter().zip(from).map(|(dx, x)| self.joined(or_zeros(dx, x), x)).collect();
            let made = rule(&given).into_iter().map(|made| made.widen(pull.copies));
            return made.map(|made| is_float(&made).then_some(made)).collect();
        }
        let (zeros, wanted): (Vec<_>, Vec<_>) =
            from.iter().map(|x| (x.zeros_like(), is_float(x))).unzip();
        Pull { inputs: &zeros, cotangents: given, wanted: &wanted, ..*pull }.through(rule)
    }
}

/// `all` with zeros before `at`, and `all` with zeros from there on.
fn parted(all: &[Option<Tensor>], at: usize) -> [Tangents; 2] {
    let (before, after) = all.split_at(at);
    [[&vec![None; at], after].concat(), [before, &vec![None; after.len()]].concat()]
}

fn added(a: Tangents, b: Tangents) -> Tangents {
    let b = b.into_iter().chain(std::iter::repeat(None));
    a.into_iter().zip(b).map(|(a, b)| add_tangents(a, b)).collect()
}

impl Nested for Custom {
    fn name(&self) -> &'static str {
        if self.mode == Mode::Forward { "custom_jvp" } else { "custom_vjp" }
    }

    fn graphs(&self) -> Vec<&Graph> {
        vec![&self.function, &self.rule]
    }

    fn infer(&self, _: &[&Type]) -> Types {
        self.function.output_types().cloned().collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let [arguments, captures, of_rule] = self.kinds(inputs);
        let function = |arguments: &[Tensor]| {
            let mut results = self.function.call(&[arguments, captures].concat());
            let residuals = results.split_off(self.results);
            Ok([results, residuals])
        };
        let rule = |a: &[Tensor], b: &[Tensor]| {
            self.note_reductions();
            Ok(self.rule.call(&[a, b, of_rule].concat()))
        };
        customize(self.mode, arguments, &function, &rule).expect(CHECKED)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        code.body(&self.function, &inputs[..self.function.inputs.len()])
    }

    fn jvp(&self, inputs: &[Tensor], results: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        let [of_captures, of_arguments] = parted(tangents, self.arguments);
        let as_written = |tangents| with_tangents(inputs, tangents, |x| self.call(x)).1;
        let [to_residuals, _] = parted(&as_written(&of_arguments), self.results);
        let pull = Pull { inputs, results, cotangents: &[], wanted: &[], copies: AxisSet::NONE };
        let by_rule = self.apply_rule(Mode::Forward, &pull, &tangents[..self.arguments]);
        added(added(as_written(&of_captures), to_residuals), by_rule)
    }

    fn reverse(self: Arc<Self>, _: &[bool], _: AxisSet) -> Result<Reverse, String> {
        Ok(Reverse::by(self))
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let (size, [arguments, captures, of_rule]) = (batch.size, self.kinds(batch.inputs));
        let like_arguments = |tensors: &[Tensor]| -> Vec<_> {
            let pairs = tensors.iter().cloned().zip(arguments);
            pairs.map(|(tensor, argument)| Mapped { tensor, ..*argument }).collect()
        };
        let each = |tensors: &[Tensor]| tensors.iter().cloned().map(Mapped::each).collect();
        let call = |graph: &Graph, inputs: &[&[Mapped]]| -> Vec<_> {
            graph.call_mapped(&inputs.concat(), size).iter().map(|y| y.for_each(size)).collect()
        };
        let function = |given: &[Tensor]| {
            let mut results = call(&self.function, &[&like_arguments(given), captures]);
            let residuals = results.split_off(self.results);
            Ok([results, residuals])
        };
        let rule = |a: &[Tensor], b: &[Tensor]| {
            self.note_reductions();
            if self.mode == Mode::Forward {
                return Ok(call(&self.rule, &[&like_arguments(a), &like_arguments(b), of_rule]));
            }
            let [a, b]: [Vec<_>; 2] = [each(a), each(b)];
            let pulled = call(&self.rule, &[&a, &b, of_rule]).into_iter().zip(arguments);
            let summed = |all: Tensor| all.sum_along(0).cast(all.dtype());
            Ok(pulled.map(|(all, x)| if x.is_mapped { all } else { summed(all) }).collect())
        };
        let tensors: Vec<_> = arguments.iter().map(|argument| argument.tensor.clone()).collect();
        each(&customize(self.mode, &tensors, &function, &rule).expect(CHECKED))
    }
}

impl Backward for Custom {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let as_written = |cotangents: &[Option<Tensor>], wanted: &[bool]| match cotangents
            .iter()
            .any(Option::is_some)
            && wanted.contains(&true)
        {
            true => Pull { cotangents, wanted, ..*pull }.through(|inputs| self.call(inputs)),
            false => vec![None; wanted.len()],
        };
        let [of_residuals, of_results] = parted(pull.cotangents, self.results);
        let mut captures = pull.wanted.to_vec();
        captures[..self.arguments].fill(false);
        let by_rule = self.apply_rule(Mode::Reverse, pull, &of_results[..self.results]);
        let plain =
            added(as_written(&of_residuals, pull.wanted), as_written(&of_results, &captures));
        added(plain, by_rule)
    }
}
