//! A loop over the first axis of some tensors, which is compiled once and differentiable.

mod backwards;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::loops::{Carries, Step, check_carried, settle};
use super::{CHECKED, Returned, transform};
use crate::autodiff::{Reverse, Tangents, only, or_zeros, spread, with_tangents};
use crate::dtype::Scalar;
use crate::error::ensure;
use crate::graph::{
    Batch, Graph, Lowering, Mapped, Nested, Ssa, Traced, Types, array, bind_nested,
};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::tree::{self, Walk, describe};
use crate::{Borrowed, Tensor, Tree, ops};

/// Applies `step` to `state` and to each entry along the first axis of `over`, in order, and stacks
/// what it returns along a new first axis. The step must keep the state's shapes and dtypes.
///
/// The step is compiled once, however long the axis. To repeat it `n` times, go over
/// `Tensor::arange(n)`. An [`Rng`](crate::Rng) in the state draws anew at each step.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut total = Tensor::from(0);
/// let running = scan(&mut total, &Tensor::new([1, 2, 3]), |total, x| {
///     *total += x;
///     total.clone()
/// });
/// assert_eq!((running.to_vec::<i32>()?, total.item::<i32>()?), (vec![1, 3, 6], 6));
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn scan<B: Borrowed, X: Borrowed, Y: Tree>(
    state: B,
    over: X,
    step: impl Fn(B::Lent<'_>, &X::Tree) -> Y,
) -> Y {
    transform("scan", || scan_trees(state, &over.copy(), false, step))
}

/// As [`scan`], from the last entry to the first. Each result stands at its entry's place.
#[track_caller]
pub fn scan_reverse<B: Borrowed, X: Borrowed, Y: Tree>(
    state: B,
    over: X,
    step: impl Fn(B::Lent<'_>, &X::Tree) -> Y,
) -> Y {
    transform("scan_reverse", || scan_trees(state, &over.copy(), true, step))
}

fn scan_trees<B: Borrowed, X: Tree, Y: Tree>(
    mut state: B,
    over: &X,
    is_reversed: bool,
    step: impl Fn(B::Lent<'_>, &X) -> Y,
) -> Result<Y, String> {
    let (like, returned) = (state.copy(), Returned::new());
    let order = Order { length: length(over)?, is_reversed };
    let tensors = order.scan(&tree::cloned(&like), &tree::cloned(over), &|state, entry| {
        let entry = tree::refilled(over, entry.iter().cloned());
        let (result, after) = tree::lend::<B, Y>(&like, state, |state| step(state, &entry))?;
        check_carried(&like, &after)?;
        Ok(returned.flatten((result, after)))
    })?;
    Ok(returned.finish(&mut state, tensors))
}

fn length(over: &dyn Tree) -> Result<usize, String> {
    let leaves = Walk::named(over).leaves;
    let name = |at: usize| describe(&leaves[at].path, leaves[at].tensor);
    ensure!(!leaves.is_empty(), "there is nothing to go over: pass Tensor::arange(n) for n steps");
    for (at, leaf) in leaves.iter().enumerate() {
        ensure!(
            leaf.tensor.ndim() > usize::from(leaf.is_key),
            "{} has no first axis to go over. Pass it as state, or let the step capture it",
            name(at)
        );
        let is_alike = leaf.tensor.shape()[0] == leaves[0].tensor.shape()[0];
        ensure!(is_alike, "the first axes of {} and {} differ in size", name(0), name(at));
    }
    Ok(leaves[0].tensor.shape()[0])
}

#[derive(Clone, Copy, Hash)]
struct Order {
    length: usize,
    is_reversed: bool,
}

impl Order {
    /// Records the loop. `step` gives the new state and then the entry's results, as this does.
    fn scan(self, initial: &[Tensor], over: &[Tensor], step: Step) -> Result<Vec<Tensor>, String> {
        let entries: Vec<_> = over.iter().map(|x| x.ty().with_shape(&x.shape()[1..])).collect();
        let mut carries = Carries::new(initial);
        let Traced { graph, captures } = widened_outside(carries.trace(&entries, step)?);
        let initial = carries.initial();
        let op = Scan { step: graph, carries: initial.len(), entries: over.len(), order: self };
        op.infer(&[]).iter().try_for_each(Type::check_limits)?;
        Ok(carries.finish(bind_nested(op, initial.iter().chain(over).chain(&captures))))
    }
}

/// Widens ahead of the loop what is the same at each step, such as weights. Their gradients are
/// then summed over the devices once, and not at each step.
fn widened_outside(Traced { graph, mut captures }: Traced) -> Traced {
    let own = graph.inputs.len() - captures.len();
    let changes = graph.depends_on_first(own);
    let widenings = graph.nodes.iter().filter(|node| ops::is_widening(&*node.op));
    let has_gradient = |&value: &usize| {
        let ty = &graph.types[value];
        !changes[value] && ty.dtype.is_float()
    };
    let hoisted: Vec<_> = widenings.map(|node| node.outputs[0]).filter(has_gradient).collect();
    if hoisted.is_empty() {
        return Traced { graph, captures };
    }
    captures.extend(graph.part(&graph.inputs[own..], &hoisted).call(&captures));
    Traced { graph: graph.part(&[&graph.inputs[..], &hoisted].concat(), &graph.outputs), captures }
}

/// It takes the carries, the tensors to go over, and what the step captures. The step takes the
/// same, with one entry of the second kind.
struct Scan {
    step: Graph,
    carries: usize,
    entries: usize,
    order: Order,
}

impl Hash for Scan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.carries, self.entries, self.order).hash(state);
    }
}

impl Scan {
    /// Sorts something that there is one of for each input into the three kinds.
    fn kinds<'a, T>(&self, all: &'a [T]) -> [&'a [T]; 3] {
        let (carries, rest) = all.split_at(self.carries);
        let (entries, captures) = rest.split_at(self.entries);
        [carries, entries, captures]
    }
}

impl Nested for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn graphs(&self) -> Vec<&Graph> {
        vec![&self.step]
    }

    fn infer(&self, _: &[&Type]) -> Types {
        let whole = |(at, ty): (usize, &Type)| match at < self.carries {
            true => ty.clone(),
            false => ty.with_shape(&[&[self.order.length], &ty.shape[..]].concat()),
        };
        self.step.output_types().enumerate().map(whole).collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let [initial, over, captures] = self.kinds(inputs);
        let step = |state: &[Tensor], entry: &[Tensor]| {
            Ok(self.step.call(&[state, entry, captures].concat()))
        };
        self.order.scan(initial, over, &step).expect(CHECKED)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        let (Order { length, is_reversed }, [initial, over, captures]) =
            (self.order, self.kinds(inputs));
        let mut state: Vec<_> = initial.iter().copied().cloned().collect();
        state.extend(results[self.carries..].iter().map(|ty| code.zeros(ty)));
        if length == 0 {
            return state;
        }
        let number = |code: &mut Lowering, n: usize| code.constant(Scalar::of(n as i64), &[]);
        state.push(number(code, 0));
        let (count, flops_before) = (state.len() - 1, code.flops);
        let test = |code: &mut Lowering, state: &[&Ssa]| {
            let length = number(code, length);
            code.compare("LT", state[count], &length)
        };
        let step = |code: &mut Lowering, state: &[&Ssa]| {
            let (done, [zero, one, last]) =
                (state[count], [0, 1, length - 1].map(|n| number(code, n)));
            let index = match is_reversed {
                true => code.plain("stablehlo.subtract", &[&last, done], &done.ty),
                false => done.clone(),
            };
            let corner = |all: &Ssa| [vec![&index], vec![&zero; all.ty.rank() - 1]].concat();
            let read = |all: &&Ssa| {
                let row = all.ty.resized(0, 1);
                let sizes = format_args!("slice_sizes = {}", array(&row.shape));
                let inputs = [vec![*all], corner(all)].concat();
                let entry = code.emit("stablehlo.dynamic_slice", &inputs, sizes, &row);
                code.plain("stablehlo.reshape", &[&entry], &row.with_shape(&row.shape[1..]))
            };
            let entry: Vec<_> = over.iter().map(read).collect();
            let entry: Vec<_> = entry.iter().collect();
            let mut after =
                code.body(&self.step, &[&state[..self.carries], &entry, captures].concat());
            for (value, all) in after.iter_mut().zip(state).skip(self.carries) {
                let row = code.plain("stablehlo.reshape", &[value], &all.ty.resized(0, 1));
                let inputs = [vec![*all, &row], corner(all)].concat();
                *value = code.plain("stablehlo.dynamic_update_slice", &inputs, &all.ty);
            }
            after.push(code.plain("stablehlo.add", &[done, &one], &done.ty));
            after
        };
        let mut after = code.repeat(&state.iter().collect::<Vec<_>>(), test, step);
        code.flops = flops_before + (code.flops - flops_before) * length as f64;
        after.truncate(count);
        after
    }

    fn jvp(&self, inputs: &[Tensor], _: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        let mut marked: Vec<_> = tangents.iter().map(Option::is_some).collect();
        let passed = settle(&mut marked, self.carries, |marked| self.step.passes_tangents(marked));
        let (values, slopes, marked) =
            (self.kinds(inputs), self.kinds(tangents), self.kinds(&marked));
        let slopes_of = |values: &[Tensor], slopes: &[Option<Tensor>], marked: &[bool]| {
            let pairs = only(marked, &slopes.iter().zip(values).collect::<Vec<_>>());
            pairs.into_iter().map(|(dx, x)| or_zeros(dx, x)).collect::<Vec<_>>()
        };
        let [initial, over] =
            [0, 1].map(|at| [values[at], &slopes_of(values[at], slopes[at], marked[at])].concat());
        let step = |state: &[Tensor], entry: &[Tensor]| {
            let ((state, d_state), (entry, d_entry)) =
                (state.split_at(self.carries), entry.split_at(self.entries));
            let given = [spread(marked[0], d_state.to_vec()), spread(marked[1], d_entry.to_vec())];
            let (after, slopes) = with_tangents(
                &[state, entry, values[2]].concat(),
                &[&given[0], &given[1], slopes[2]].concat(),
                |inputs| self.step.call(inputs),
            );
            Ok([&after[..self.carries], &slopes_of(&after, &slopes, &passed)].concat())
        };
        let mut results = self.order.scan(&initial, &over, &step).expect(CHECKED);
        spread(&passed, results.split_off(self.carries))
    }

    fn reverse(self: Arc<Self>, wanted: &[bool], copies: AxisSet) -> Result<Reverse, String> {
        backwards::split(self, wanted, copies)
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let (size, [initial, over, captures]) = (batch.size, self.kinds(batch.inputs));
        let mut marked: Vec<_> = batch.inputs.iter().map(|input| input.is_mapped).collect();
        let mapped = settle(&mut marked, self.carries, |marked| self.step.maps(marked, size));
        let in_form = |values: &[Mapped]| -> Vec<_> {
            values.iter().zip(&mapped).map(|(x, &form)| x.in_form(form, size)).collect()
        };
        let steps_first = |x: &Mapped| x.tensor.moved(usize::from(x.is_mapped), 0);
        let step = |state: &[Tensor], entry: &[Tensor]| {
            let mut inputs = Mapped::all([state, entry].concat(), &marked);
            inputs.extend_from_slice(captures);
            Ok(in_form(&self.step.call_mapped(&inputs, size)))
        };
        let over: Vec<_> = over.iter().map(steps_first).collect();
        let results = self.order.scan(&in_form(initial), &over, &step).expect(CHECKED);
        let examples_first = |(at, (result, &is_mapped)): (usize, (Tensor, &bool))| Mapped {
            tensor: result.moved(usize::from(is_mapped && at >= self.carries), 0),
            is_mapped,
        };
        results.into_iter().zip(&mapped).enumerate().map(examples_first).collect()
    }
}
