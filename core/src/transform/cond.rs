//! Runs one of two functions, as a value on the device says.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{
    CHECKED, Returned, check_condition, check_no_collective, fill_gaps, returned_capture, transform,
};
use crate::autodiff::{Backward, Pull, Reverse, Tangents, or_zeros, spread, with_tangents};
use crate::error::ensure;
use crate::graph::{
    Batch, Graph, Lowering, Mapped, Nested, Ssa, Traced, Types, bind_nested, trace_nested,
};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::tree::{self, Walk, describe};
use crate::{Borrowed, Tensor, Tree};

/// Runs `on_true` if the bool scalar `condition` holds, and else `on_false`. Both are traced, and
/// must give the same structure, shapes and dtypes.
///
/// The branches may capture what they read. Pass what they change as `&mut` in `state`, or `()`.
/// Under `vmap`, a condition that differs between the entries runs both branches.
///
/// ```
/// # use gradlo::prelude::*;
/// let magnitude = jit(|x: Tensor| cond(&x.less(0), (), |()| -&x, |()| x.clone()));
/// assert_eq!(magnitude.call(-2.0)?.item::<f32>()?, 2.0);
///
/// let mut skipped = Tensor::from(0);
/// cond(&Tensor::from(f32::NAN).is_finite(), &mut skipped, |_| {}, |skipped| *skipped += 1);
/// assert_eq!(skipped.item::<i32>()?, 1);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn cond<B: Borrowed, R: Tree>(
    condition: &Tensor,
    mut state: B,
    on_true: impl Fn(B::Lent<'_>) -> R,
    on_false: impl Fn(B::Lent<'_>) -> R,
) -> R {
    transform("cond", || {
        check_condition(condition)?;
        let (like, returned) = (state.copy(), Returned::new());
        let (before, mut after_true) = (tree::cloned(&like), Vec::new());
        let tensors = choose(condition, |branch| {
            if branch == 0 {
                let (result, after) = tree::lend::<B, R>(&like, &before, &on_true)?;
                after_true = after.iter().map(|tensor| tensor.ty().clone()).collect();
                return Ok(returned.flatten((result, after)));
            }
            let (result, after) = tree::lend::<B, R>(&like, &before, &on_false)?;
            if let Some(first) = &*returned.0.borrow() {
                tree::check_alike(first, &result).map_err(|how| {
                    format!("from the first branch's result to the second's, {how}")
                })?;
            }
            check_same_state(&like, &after_true, &after)?;
            Ok(returned.flatten((result, after)))
        })?;
        Ok(returned.finish(&mut state, tensors))
    })
}

fn check_same_state(like: &dyn Tree, first: &[Type], second: &[Tensor]) -> Result<(), String> {
    for ((leaf, first), second) in Walk::named(like).leaves.iter().zip(first).zip(second) {
        ensure!(
            first.fits(second.ty()),
            "the branches leave {first} and {} in the state {}",
            second.ty(),
            describe(&leaf.path, leaf.tensor)
        );
    }
    Ok(())
}

/// Records a choice between `branch(0)`, if the condition holds, and `branch(1)`.
fn choose(
    condition: &Tensor,
    mut branch: impl FnMut(usize) -> Result<Vec<Tensor>, String>,
) -> Result<Vec<Tensor>, String> {
    let both = [trace_nested(|| branch(0))?, trace_nested(|| branch(1))?];
    let varying = condition.ty().varying;
    both.iter().try_for_each(|traced| check_no_collective(&traced.graph, varying))?;

    // What both branches hand back untouched does not depend on the condition.
    let untouched = |at| {
        let (a, b) = (returned_capture(&both[0], at)?, returned_capture(&both[1], at)?);
        (a.identity() == b.identity()).then(|| a.clone())
    };
    let known: Vec<_> = (0..both[0].graph.outputs.len()).map(untouched).collect();
    let types = both[0].graph.output_types().zip(both[1].graph.output_types());
    let joined: Vec<_> = types.map(|(a, b)| a.varying | b.varying | varying).collect();
    // Inputs are widened outside, so that the sums in a gradient are outside too.
    let finish = |Traced { graph, captures }: Traced| {
        let captures: Vec<_> = captures.iter().map(|tensor| tensor.widen(varying)).collect();
        trace_nested(|| {
            let outputs = graph.call(&captures).into_iter().zip(&joined).zip(&known);
            let computed = outputs.filter(|(_, known)| known.is_none());
            Ok(computed.map(|((output, &axes), _)| output.widen(axes)).collect())
        })
    };
    let [first, second] = both.map(finish);
    let (first, second) = (first?, second?);
    let inputs = [condition].into_iter().chain(&first.captures).chain(&second.captures);
    Ok(fill_gaps(known, bind_nested(Cond([first.graph, second.graph]), inputs)))
}

/// It takes the condition, the inputs of the first branch, and those of the second.
struct Cond([Graph; 2]);

impl Hash for Cond {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Cond {
    /// A branch's share of something that there is one of for each input.
    fn share<'a, T>(&self, branch: usize, all: &'a [T]) -> &'a [T] {
        let (first, second) = all[1..].split_at(self.0[0].inputs.len());
        [first, second][branch]
    }
}

impl Nested for Cond {
    fn name(&self) -> &'static str {
        "cond"
    }

    fn graphs(&self) -> Vec<&Graph> {
        self.0.iter().collect()
    }

    fn infer(&self, _: &[&Type]) -> Types {
        self.0[0].output_types().cloned().collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        choose(&inputs[0], |at| Ok(self.0[at].call(self.share(at, inputs)))).expect(CHECKED)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        code.choose(inputs[0], [0, 1].map(|at| (&self.0[at], self.share(at, inputs))))
    }

    fn jvp(&self, inputs: &[Tensor], _: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        let push = |at: usize| {
            let (inputs, tangents) = (self.share(at, inputs), self.share(at, tangents));
            let (results, tangents) = with_tangents(inputs, tangents, |x| self.0[at].call(x));
            tangents.iter().zip(&results).map(|(dy, y)| (or_zeros(dy, y), dy.is_some())).collect()
        };
        let (pushed, passed) =
            choose_marked(&inputs[0], push, |tangent, _, passes| passes.then_some(tangent));
        spread(&passed, pushed)
    }

    fn reverse(self: Arc<Self>, wanted: &[bool], _: AxisSet) -> Result<Reverse, String> {
        (0..2).try_for_each(|at| self.0[at].check_reversible(self.share(at, wanted)))?;
        Ok(Reverse::by(self))
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let (condition, size) = (&batch.inputs[0], batch.size);
        if !condition.is_mapped {
            let map = |at: usize| {
                let results = self.0[at].call_mapped(self.share(at, batch.inputs), size);
                results.into_iter().map(|result| (result.tensor, result.is_mapped)).collect()
            };
            let (results, mapped) =
                choose_marked(&condition.tensor, map, |tensor, is_mapped, form| {
                    Some(Mapped { tensor, is_mapped }.in_form(form, size))
                });
            return Mapped::all(results, &mapped);
        }
        let [first, second] = [0, 1].map(|at| {
            let taken = if at == 0 { condition.tensor.clone() } else { !&condition.tensor };
            // A branch that an example does not take may have a NaN derivative there.
            let guarded = |input: &Mapped| match input.tensor.dtype().is_float() {
                true => {
                    let all = input.for_each(size);
                    Mapped::each(taken.select_leading(&all, &all.stop_gradient()))
                }
                false => input.clone(),
            };
            let inputs: Vec<_> = self.share(at, batch.inputs).iter().map(guarded).collect();
            self.0[at].call_mapped(&inputs, size)
        });
        let select = |(a, b): (&Mapped, &Mapped)| {
            Mapped::each(condition.tensor.select_leading(&a.for_each(size), &b.for_each(size)))
        };
        first.iter().zip(&second).map(select).collect()
    }
}

/// As [`choose`], for branches that mark some results. `conform` is told whether its own branch and
/// whether either has marked one. Each branch is made once, however deep the choices are nested.
fn choose_marked(
    condition: &Tensor,
    branch: impl Fn(usize) -> Vec<(Tensor, bool)>,
    conform: impl Fn(Tensor, bool, bool) -> Option<Tensor>,
) -> (Vec<Tensor>, Vec<bool>) {
    let both = [0, 1].map(|at| {
        let mut marks: Vec<bool> = Vec::new();
        let traced = trace_nested(|| {
            let results;
            (results, marks) = branch(at).into_iter().unzip();
            Ok(results)
        });
        (traced.expect(CHECKED), marks)
    });
    let either: Vec<_> = both[0].1.iter().zip(&both[1].1).map(|(a, b)| a | b).collect();
    let results = choose(condition, |at| {
        let (Traced { graph, captures }, marks) = &both[at];
        let results = graph.call(captures).into_iter().zip(marks).zip(&either);
        Ok(results.filter_map(|((result, &own), &either)| conform(result, own, either)).collect())
    });
    (results.expect(CHECKED), either)
}

/// The branch that was taken runs once more, so the other keeps no residuals.
impl Backward for Cond {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let pulled = choose(&pull.inputs[0], |at| {
            let all = pull.through(|inputs| self.0[at].call(self.share(at, inputs)));
            Ok(all.into_iter().flatten().collect())
        });
        spread(pull.wanted, pulled.expect(CHECKED))
    }
}
