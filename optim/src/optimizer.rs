//! Applies a rule to the parameters of a model.

use std::borrow::Borrow;
use std::marker::PhantomData;

use gradlo_core::functional::Shard;
use gradlo_core::{DType, Param, Tensor, Tree, one_program};

use crate::chain::Chain;
use crate::gate::Gate;
use crate::transform::{find_hyper, set_hyper};
use crate::transforms::norm;
use crate::{Hyper, Rule, Schedule, Update};

/// A rule with its state, for a model of type `M`. It is a tree: keep it beside the model.
///
/// Its state is f32 for half-precision parameters. Its settings are tensors too, so a checkpoint
/// restores them; its schedule is not, and comes from the program.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut x = Param::new(Tensor::from(1.0));
/// let mut optimizer = Optimizer::new(&x, sgd(0.25).momentum(0.9));
/// let gradient = grad(&x, |x| x * x);
/// optimizer.update(&mut x, gradient);
/// assert_eq!(x.item::<f32>()?, 0.5);
/// assert_eq!(optimizer.get("momentum").item::<f32>()?, 0.9);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Tree)]
#[tree(crate = gradlo_core)]
pub struct Optimizer<M> {
    learning_rate: Hyper,
    schedule: Schedule,
    steps: Tensor,
    gate: Gate,
    chain: Chain,
    /// The path, dtype and shape of each parameter.
    params: Vec<String>,
    model: PhantomData<M>,
}

impl<M: Tree> Clone for Optimizer<M> {
    fn clone(&self) -> Self {
        self.duplicate()
    }
}

impl<M> std::fmt::Debug for Optimizer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("chain", &self.chain)
            .field("params", &self.params)
            .finish_non_exhaustive()
    }
}

impl<M: Tree> Optimizer<M> {
    /// An optimizer for the `Param`s of `model` that are not frozen. There must be some.
    #[track_caller]
    pub fn new(model: &M, rule: Rule) -> Self {
        let params = trained(model);
        assert!(
            !params.is_empty(),
            "Optimizer::new: the model has nothing to train: wrap its weights in Param, or \
             unfreeze some"
        );
        let is_double = params.iter().any(|(_, param)| param.dtype() == DType::F64);
        let start = |(path, param): &(String, &Param)| {
            Update::new(path.clone(), param, &param.zeros_like())
        };
        let updates: Vec<_> = params.iter().map(start).collect();
        let mut optimizer = Self {
            learning_rate: rule.learning_rate.clone(),
            schedule: rule.schedule.clone(),
            steps: 0.into(),
            gate: Gate::new(rule.skips, rule.accumulate, &updates),
            chain: rule.start(&updates),
            params: describe(&params),
            model: PhantomData,
        };
        let dtype = if is_double { DType::F64 } else { DType::F32 };
        optimizer.update_parts(|_, hyper: &mut Hyper| hyper.narrow(dtype));
        optimizer
    }

    /// Takes one step on each trained `Param` of `model`, and leaves its other tensors alone.
    #[track_caller]
    pub fn update(&mut self, model: &mut M, gradients: impl Borrow<M>) {
        let (params, gradients) = (trained(model), trained(gradients.borrow()));
        check(&self.params, &params, "Optimizer::update", "model");
        check(&self.params, &gradients, "Optimizer::update", "gradients");
        let stepped = one_program!(self.step(&params, &gradients));
        set_trained(model, stepped);
    }

    /// The new values of the trained parameters.
    fn step(&mut self, params: &[(String, &Param)], gradients: &[(String, &Param)]) -> Vec<Tensor> {
        let update = |((path, param), (_, gradient)): (&(String, &Param), &(_, &Param))| {
            Update::new(path.clone(), param, gradient)
        };
        let mut updates: Vec<_> = params.iter().zip(gradients).map(update).collect();
        let is_due = self.gate.admit(&mut updates);
        let if_due = |new: &Tensor, old: &Tensor| {
            is_due.iter().fold(new.clone(), |new, is| is.select(new, old))
        };
        let (before, rate) = (self.chain.clone(), self.learning_rate());
        self.chain.apply(&mut updates);
        if is_due.is_some() {
            self.chain = self.chain.zip_tensors(&before, if_due);
        }
        self.steps = if_due(&(&self.steps + 1), &self.steps);
        let stepped = |(Update { param, value, .. }, (_, old)): (_, &(_, &Param))| {
            if_due(&(param - rate.cast(value.dtype()) * value).cast(old.dtype()), old)
        };
        updates.into_iter().zip(params).map(stepped).collect()
    }

    /// The learning rate of the next step, with its schedule, as a scalar.
    pub fn learning_rate(&self) -> Tensor {
        let rate = self.learning_rate.tensor();
        one_program!(rate * self.schedule.factor(&self.steps, rate.dtype()))
    }

    /// Changes a setting by its name, such as `"learning_rate"`, `"weight_decay"`, `"momentum"`,
    /// `"beta1"` or `"max_norm"`. Compiled steps use it without being compiled again.
    #[track_caller]
    pub fn set(&mut self, name: &str, value: f64) {
        set_hyper(self, name, value);
    }

    /// A setting as [`set`](Self::set) names it. The learning rate is without its schedule.
    #[track_caller]
    pub fn get(&self, name: &str) -> Tensor {
        find_hyper(self, name).1.tensor().clone()
    }

    /// How many steps it has taken, as an i32 scalar.
    pub fn steps(&self) -> Tensor {
        self.steps.clone()
    }

    /// How many updates [`Rule::skip_non_finite`] has ignored, as an i32 scalar.
    pub fn skipped(&self) -> Tensor {
        self.gate.skipped.clone().unwrap_or_else(|| 0.into())
    }
}

/// The Euclidean norm of all `Param`s that are not frozen, such as those of a gradient.
#[track_caller]
pub fn global_norm(tree: &impl Tree) -> Tensor {
    let params = trained(tree).into_iter();
    one_program!(norm(
        &params.map(|(path, param)| Update::new(path, param, param)).collect::<Vec<_>>()
    ))
}

#[track_caller]
pub(crate) fn trained(model: &impl Tree) -> Vec<(String, &Param)> {
    // It refuses a parameter that stands at two paths.
    model.named_params();
    model.named_parts::<Param>().into_iter().filter(|(_, param)| !param.is_frozen()).collect()
}

/// Gives the [`trained`] parameters these values, in their order and in their own dtypes.
pub(crate) fn set_trained(model: &mut impl Tree, values: impl IntoIterator<Item = Tensor>) {
    let mut values = values.into_iter();
    model.update_parts(|_, param: &mut Param| {
        if !param.is_frozen() {
            param.set(values.next().expect("there is one for each parameter").cast(param.dtype()));
        }
    });
}

pub(crate) fn describe(params: &[(String, &Param)]) -> Vec<String> {
    let describe = |(path, param): &(_, &Param)| {
        format!("`{path}` ({}{:?})", param.dtype(), Shard::of(param).whole_shape())
    };
    params.iter().map(describe).collect()
}

/// Checks that the parameters of `what` are those that were described.
#[track_caller]
pub(crate) fn check(expected: &[String], params: &[(String, &Param)], operation: &str, what: &str) {
    let found = describe(params);
    if let Some(at) =
        (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at))
    {
        let [expected, found] =
            [expected, &found].map(|all| all.get(at).map_or("nothing more", String::as_str));
        panic!(
            "{operation}: expected {expected} in the {what}, but found {found}. After freezing or \
             changing parameters, make a new one"
        );
    }
}
