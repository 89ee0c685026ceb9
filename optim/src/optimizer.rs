//! Applies a rule to the parameters of a model.

use std::borrow::Borrow;
use std::marker::PhantomData;

use gradlo_core::{DType, Tensor, Tree};

use crate::Rule;
use crate::rule::{Named, Transform, setting};

/// A rule with its state, for a model of type `M`. It is a tree: keep it beside the model.
///
/// ```
/// # use gradlo::prelude::*;
/// let mut x = Param::new(Tensor::from(1.0));
/// let mut optimizer = Optimizer::new(&x, sgd(0.25).momentum(0.9));
/// let gradient = grad(&x, |x| x * x);
/// optimizer.update(&mut x, gradient);
/// assert_eq!(x.item::<f32>()?, 0.5);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Optimizer<M> {
    learning_rate: Tensor,
    chain: Vec<Transform>,
    /// The path, dtype and shape of each parameter.
    params: Vec<String>,
    model: PhantomData<M>,
}

impl<M: Tree> Optimizer<M> {
    /// An optimizer for the `Param`s of `model`, which must have some.
    #[track_caller]
    pub fn new(model: &M, rule: impl Into<Rule>) -> Self {
        let (params, rule) = (model.named_params(), rule.into());
        assert!(
            !params.is_empty(),
            "Optimizer::new: the model has nothing to train: wrap its weights in Param"
        );
        let is_double = params.iter().any(|(_, param)| param.dtype() == DType::F64);
        let dtype = if is_double { DType::F64 } else { DType::F32 };
        Self {
            learning_rate: setting(rule.learning_rate, dtype),
            chain: rule.chain.iter().map(|link| link.start(&params, dtype)).collect(),
            params: describe(&params),
            model: PhantomData,
        }
    }

    /// Takes one step on each `Param` of `model`, and leaves its other tensors alone.
    #[track_caller]
    pub fn update(&mut self, model: &mut M, gradients: impl Borrow<M>) {
        let (params, gradients) = (model.named_params(), gradients.borrow().named_params());
        self.check("model", &params);
        self.check("gradients", &gradients);
        let mut stepped = Vec::new();
        for ((path, param), (_, gradient)) in params.into_iter().zip(gradients) {
            let mut update = gradient.clone();
            for transform in &mut self.chain {
                update = transform.apply(&path, &update);
            }
            stepped.push(param - self.learning_rate.cast(param.dtype()) * update);
        }
        let mut stepped = stepped.into_iter();
        model.update_params(|_| stepped.next().expect("there is one for each parameter"));
    }

    /// The learning rate, as a scalar.
    pub fn learning_rate(&self) -> &Tensor {
        &self.learning_rate
    }

    /// Changes the learning rate. Compiled steps use it without being compiled again.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = setting(learning_rate, self.learning_rate.dtype());
    }

    #[track_caller]
    fn check(&self, what: &str, params: &Named) {
        let found = describe(params);
        if let Some(at) =
            (0..found.len().max(self.params.len())).find(|&at| found.get(at) != self.params.get(at))
        {
            let [expected, found] = [&self.params, &found]
                .map(|all| all.get(at).map_or("nothing more", String::as_str));
            panic!(
                "Optimizer::update: expected {expected} in the {what}, but found {found}: make a \
                 new optimizer"
            );
        }
    }
}

fn describe(params: &Named) -> Vec<String> {
    params
        .iter()
        .map(|(path, param)| format!("`{path}` ({}{:?})", param.dtype(), param.shape()))
        .collect()
}
