//! Averages of a model's weights over its steps.

use std::marker::PhantomData;

use gradlo_core::functional::widened;
use gradlo_core::{Tensor, Tree, one_program};

use crate::optimizer::{check, describe, set_trained, trained};
use crate::{PerParam, Update};

/// The average of the trained parameters of a model, in at least f32. It is a tree: keep it beside
/// the model.
///
/// ```
/// # use gradlo::{optim::Average, prelude::*};
/// let mut x = Param::new(Tensor::from(0.0));
/// let mut average = Average::uniform(&x);
/// for value in [1.0, 2.0] {
///     x.set(value.into());
///     average.update(&x);
/// }
/// assert_eq!(average.of(&x).item::<f32>()?, 1.5);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Tree)]
#[tree(crate = gradlo_core)]
pub struct Average<M> {
    decay: Option<f64>,
    steps: Tensor,
    values: PerParam,
    params: Vec<String>,
    model: PhantomData<M>,
}

impl<M: Tree> Clone for Average<M> {
    fn clone(&self) -> Self {
        self.duplicate()
    }
}

impl<M> std::fmt::Debug for Average<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Average")
            .field("decay", &self.decay)
            .field("params", &self.params)
            .finish_non_exhaustive()
    }
}

impl<M: Tree> Average<M> {
    /// Every update counts alike, as in stochastic weight averaging.
    #[track_caller]
    pub fn uniform(model: &M) -> Self {
        let params = trained(model);
        let updates: Vec<_> =
            params.iter().map(|(path, x)| Update::new(path.clone(), x, x)).collect();
        let values = PerParam::new(&updates, |update| update.param.clone());
        Self { decay: None, steps: 0.into(), values, params: describe(&params), model: PhantomData }
    }

    /// Each update counts `decay` times as much as the next. The initial weights do not count, as
    /// in Optax's `ema`.
    #[track_caller]
    pub fn exponential(model: &M, decay: f64) -> Self {
        assert!(
            (0.0..1.0).contains(&decay),
            "Average: the decay {decay} must be at least 0, and below 1"
        );
        Self { decay: Some(decay), ..Self::uniform(model) }
    }

    /// Adds the model's present weights.
    #[track_caller]
    pub fn update(&mut self, model: &M) {
        let params = trained(model);
        check(&self.params, &params, "Average::update", "model");
        one_program!({
            self.steps += 1;
            for (value, (_, param)) in self.values.iter_mut().zip(params) {
                let steps = self.steps.cast(value.dtype());
                let share = match self.decay {
                    Some(decay) => (decay - 1.0) / (steps * decay.ln()).expm1(),
                    None => steps.reciprocal(),
                };
                *value += share * (widened(param) - &*value);
            }
        });
    }

    /// A copy of the model with the averaged weights. Its other tensors, such as the statistics of
    /// batch norms, are the model's own.
    #[track_caller]
    pub fn of(&self, model: &M) -> M {
        check(&self.params, &trained(model), "Average::of", "model");
        let mut copy = model.duplicate();
        set_trained(&mut copy, self.values.iter().cloned());
        copy
    }
}
