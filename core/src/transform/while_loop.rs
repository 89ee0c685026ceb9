//! Repeats a step for as long as a value on the device says.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::loops::{Carries, check_carried, settle};
use super::{CHECKED, check_condition, check_no_collective, transform};
use crate::autodiff::{Reverse, Tangents, only, or_zeros, spread, with_tangents};
use crate::graph::{Batch, Graph, Lowering, Mapped, Nested, Ssa, Types, bind_nested, trace_nested};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{Borrowed, Tensor, tree};

/// Applies `step` to `state` while `test` of it, a bool scalar, holds. The step must keep the
/// state's shapes and dtypes.
///
/// Forward-mode derivatives pass through it. Reverse mode needs the number of steps ahead, so use
/// [`scan`](crate::scan) under `grad`.
///
/// ```
/// # use gradlo::prelude::*;
/// let (mut x, mut halvings) = (Tensor::from(40.0), Tensor::from(0));
/// while_loop((&mut x, &mut halvings), |(x, _)| x.greater(1), |(x, halvings)| {
///     *x /= 2;
///     *halvings += 1;
/// });
/// assert_eq!(halvings.item::<i32>()?, 6);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn while_loop<B: Borrowed>(
    mut state: B,
    test: impl Fn(&B::Tree) -> Tensor,
    step: impl Fn(B::Lent<'_>),
) {
    transform("while_loop", || {
        let like = state.copy();
        let after = repeat(
            &tree::cloned(&like),
            &|state| {
                let (condition, _) = tree::lend::<&B::Tree, _>(&like, state, &test)?;
                check_condition(&condition).map(|()| condition)
            },
            &|state| {
                let ((), after) = tree::lend::<B, _>(&like, state, &step)?;
                check_carried(&like, &after).map(|()| after)
            },
        )?;
        state.store(tree::refilled(&like, after));
        Ok(())
    });
}

type Function<'a, T> = &'a dyn Fn(&[Tensor]) -> Result<T, String>;

fn repeat(
    initial: &[Tensor],
    test: Function<Tensor>,
    step: Function<Vec<Tensor>>,
) -> Result<Vec<Tensor>, String> {
    let mut carries = Carries::new(initial);
    let (step, test, varying) = loop {
        let step = carries.trace(&[], &|state, _| step(state))?;
        let test = trace_nested(|| Ok(vec![test(&carries.inputs())?]))?;
        let varying = test.graph.output_types().map(|ty| ty.varying).collect();
        if !carries.widen(varying) {
            break (step, test, varying);
        }
    };
    check_no_collective(&step.graph, varying)?;
    check_no_collective(&test.graph, varying)?;
    let initial = carries.initial();
    let inputs = initial.iter().chain(&step.captures).chain(&test.captures);
    Ok(carries.finish(bind_nested(While { step: step.graph, test: test.graph }, inputs)))
}

/// It takes the carries, what the step captures, and what the test captures.
struct While {
    step: Graph,
    test: Graph,
}

impl Hash for While {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl While {
    fn carries(&self) -> usize {
        self.step.outputs.len()
    }

    /// The step's inputs, from the state and from something for each of the loop's inputs.
    fn for_step<T: Clone>(&self, state: &[T], all: &[T]) -> Vec<T> {
        [&state[..self.carries()], &all[self.carries()..self.step.inputs.len()]].concat()
    }

    fn for_test<T: Clone>(&self, state: &[T], all: &[T]) -> Vec<T> {
        [&state[..self.carries()], &all[self.step.inputs.len()..]].concat()
    }

    fn holds(&self, state: &[Tensor], inputs: &[Tensor]) -> Result<Tensor, String> {
        Ok(self.test.call(&self.for_test(state, inputs)).remove(0))
    }
}

impl Nested for While {
    fn name(&self) -> &'static str {
        "while_loop"
    }

    fn graphs(&self) -> Vec<&Graph> {
        vec![&self.step, &self.test]
    }

    fn infer(&self, _: &[&Type]) -> Types {
        self.step.output_types().cloned().collect()
    }

    fn rebuild(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let step = |state: &[Tensor]| Ok(self.step.call(&self.for_step(state, inputs)));
        repeat(&inputs[..self.carries()], &|state| self.holds(state, inputs), &step).expect(CHECKED)
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], _: &[Type]) -> Vec<Ssa> {
        code.repeat(
            &inputs[..self.carries()],
            |code, state| code.body(&self.test, &self.for_test(state, inputs)).remove(0),
            |code, state| code.body(&self.step, &self.for_step(state, inputs)),
        )
    }

    fn jvp(&self, inputs: &[Tensor], _: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        let (count, given) = (self.carries(), &tangents[..self.step.inputs.len()]);
        let mut marked: Vec<_> = given.iter().map(Option::is_some).collect();
        let passed = settle(&mut marked, count, |marked| self.step.passes_tangents(marked));
        let with_slopes = |state: &[Tensor], slopes: &[Option<Tensor>]| {
            let slopes: Vec<_> = slopes.iter().zip(state).map(|(dx, x)| or_zeros(dx, x)).collect();
            [state, &only(&passed, &slopes)].concat()
        };
        let step = |state: &[Tensor]| {
            let slopes = self.for_step(&spread(&passed, state[count..].to_vec()), tangents);
            let (state, slopes) =
                with_tangents(&self.for_step(state, inputs), &slopes, |x| self.step.call(x));
            Ok(with_slopes(&state, &slopes))
        };
        let initial = with_slopes(&inputs[..count], tangents);
        let mut after = repeat(&initial, &|state| self.holds(state, inputs), &step).expect(CHECKED);
        spread(&passed, after.split_off(count))
    }

    fn reverse(self: Arc<Self>, _: &[bool], _: AxisSet) -> Result<Reverse, String> {
        Err("there is no reverse-mode derivative, since the number of steps is not known ahead. \
             Use scan, give it one with custom_vjp, or apply stop_gradient to its inputs"
            .into())
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let (count, size) = (self.carries(), batch.size);
        let given: Vec<_> = batch.inputs.iter().map(|input| input.is_mapped).collect();
        let mut marked = self.for_step(&given, &given);
        let mut mapped = settle(&mut marked, count, |marked| self.step.maps(marked, size));
        // If the examples end at different times, the loop goes on until the last has ended.
        let ends_apart = self.test.maps(&self.for_test(&mapped, &given), size)[0];
        mapped.iter_mut().for_each(|is_mapped| *is_mapped |= ends_apart);

        let tagged = |state: &[Tensor]| Mapped::all(state.to_vec(), &mapped);
        let in_form = |state: &[Mapped]| -> Vec<_> {
            state.iter().zip(&mapped).map(|(x, &form)| x.in_form(form, size)).collect()
        };
        let goes_on = |state: &[Tensor]| {
            let inputs = self.for_test(&tagged(state), batch.inputs);
            self.test.call_mapped(&inputs, size).remove(0).tensor
        };
        let step = |state: &[Tensor]| {
            let inputs = self.for_step(&tagged(state), batch.inputs);
            let after = in_form(&self.step.call_mapped(&inputs, size));
            if !ends_apart {
                return Ok(after);
            }
            let goes_on = goes_on(state);
            Ok(after.iter().zip(state).map(|(new, old)| goes_on.select_leading(new, old)).collect())
        };
        let after = repeat(&in_form(batch.inputs), &|state| Ok(goes_on(state).any()), &step);
        tagged(&after.expect(CHECKED))
    }
}
