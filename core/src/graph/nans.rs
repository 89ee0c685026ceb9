//! The mode that finds the first NaN. A program then keeps the number of the first operation that
//! made a NaN from inputs without one, and returns it as a last output.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Lowering, Site, Ssa};
use crate::ops::Fixed;
use crate::{Error, Result, Tensor};

/// What the last output holds when no operation has made a NaN, and when no result has one.
pub(super) const NONE_MADE: i32 = -1;
const NONE_LEFT: i32 = -2;

thread_local!(static ON_THIS_THREAD: Cell<bool> = const { Cell::new(false) });
static EVERYWHERE: AtomicBool = AtomicBool::new(false);

/// Runs `body` with a check on all that it starts on this thread: a result that holds NaN is an
/// error, which names the first operation that made one and the line that asked for it.
///
/// `GRADLO_FIND_NANS=1` does this for a whole program. The checks are slow, and each call waits
/// for its result. State that a failing call takes as `&mut` keeps its values.
///
/// ```
/// # use gradlo::prelude::*;
/// let step = jit(|x: Tensor| (x - 2).sqrt().sum());
/// let error = gradlo::find_nans(|| step.call(1.0)).unwrap_err();
/// assert!(error.to_string().contains("the first NaN was made by sqrt at"));
/// ```
pub fn find_nans<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            ON_THIS_THREAD.set(self.0);
        }
    }
    let _restore = Restore(ON_THIS_THREAD.replace(true));
    body()
}

pub(crate) fn find_nans_everywhere() {
    EVERYWHERE.store(true, Ordering::Relaxed);
}

pub(crate) fn is_finding_nans() -> bool {
    ON_THIS_THREAD.get() || EVERYWHERE.load(Ordering::Relaxed)
}

/// The operations that a program watches, in the order of their numbers.
#[derive(Clone, Default)]
pub(crate) struct Suspects(Vec<(&'static str, Site)>);

impl Suspects {
    /// Reads the last output, which has an entry for each device.
    pub fn check(&self, verdicts: &Tensor) -> Result<()> {
        let verdicts = verdicts.to_vec::<i32>()?;
        let first = verdicts.iter().filter_map(|&number| usize::try_from(number).ok()).min();
        let cause = match first.map(|number| self.0[number]) {
            // The other devices blame the collective that brought it to them.
            _ if verdicts.contains(&NONE_MADE) => {
                "no operation made it, so it came in with an argument or a constant".into()
            }
            Some((name, site)) => {
                format!("the first NaN was made by {name} at {site}, or by its derivative")
            }
            None => return Ok(()),
        };
        Err(Error::run(format!("a result holds NaN: {cause}")))
    }
}

fn any_nan(tensors: &[Tensor]) -> Tensor {
    let floats = tensors.iter().filter(|tensor| tensor.dtype().is_float());
    floats.fold(Tensor::from(false), |so_far, tensor| so_far | tensor.is_nan().any())
}

impl Lowering<'_> {
    /// Notes the operation if it is the first to make a NaN.
    pub(super) fn watch(&mut self, suspect: (&'static str, Site), inputs: &[&Ssa], made: &[Ssa]) {
        let may_make = !inputs.is_empty() && made.iter().any(|value| value.ty.dtype.is_float());
        let Some(first) = self.first_nan.clone().filter(|_| may_make) else { return };
        let number = self.suspects.0.len() as i32;
        self.suspects.0.push(suspect);
        let all: Vec<_> = [&first].into_iter().chain(made).chain(inputs.iter().copied()).collect();
        self.first_nan = Some(self.define(&all, |all| {
            let (made, inputs) = all[1..].split_at(made.len());
            let is_first = all[0].equal(Fixed(NONE_MADE)) & any_nan(made) & !any_nan(inputs);
            is_first.select(Fixed(number), &all[0])
        }));
    }

    /// The last output. A NaN that reaches no result is harmless.
    pub(super) fn verdict(&mut self, outputs: &[Ssa]) -> Option<Ssa> {
        let first = self.first_nan.clone()?;
        let all: Vec<_> = [&first].into_iter().chain(outputs).collect();
        Some(self.define(&all, |all| {
            any_nan(&all[1..]).select(&all[0], Fixed(NONE_LEFT)).reshaped(&[1])
        }))
    }
}
