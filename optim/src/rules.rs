//! The well-known rules, as chains. Their formulas and defaults are those of Optax.

use gradlo_core::Select;

use crate::Rule;
use crate::transforms::{
    Adagrad, Adam, ClipRms, Factored, Lion, Orthogonalize, ParamRms, Rms, TrustRatio,
};

/// Stochastic gradient descent, to which [`Rule::momentum`] may be added. Weight decay is added to
/// the gradient, as in PyTorch.
#[track_caller]
pub fn sgd(learning_rate: f64) -> Rule {
    Rule::new(learning_rate).decay_here()
}

/// [`Adam`]. Weight decay is added to the gradient, as in PyTorch; [`adamw`] is usually better.
#[track_caller]
pub fn adam(learning_rate: f64) -> Rule {
    sgd(learning_rate).then(Adam::default())
}

/// [`Adam`], and then weight decay of 1e-4. PyTorch's default is 1e-2.
#[track_caller]
pub fn adamw(learning_rate: f64) -> Rule {
    adam(learning_rate).decay_here().weight_decay(1e-4)
}

/// [`Rms`]. Weight decay is added to the gradient.
#[track_caller]
pub fn rmsprop(learning_rate: f64) -> Rule {
    sgd(learning_rate).then(Rms::default())
}

/// [`Adagrad`]. Weight decay is added to the gradient.
#[track_caller]
pub fn adagrad(learning_rate: f64) -> Rule {
    sgd(learning_rate).then(Adagrad::default())
}

/// [`Factored`], [`ClipRms`] at 1 and [`ParamRms`]. Weight decay comes last, and unlike in Optax is
/// scaled by the learning rate.
#[track_caller]
pub fn adafactor(learning_rate: f64) -> Rule {
    Rule::new(learning_rate).then(Factored::default()).then(ClipRms::new(1.0)).then(ParamRms)
}

/// [`Lion`], and then weight decay of 1e-3.
#[track_caller]
pub fn lion(learning_rate: f64) -> Rule {
    Rule::new(learning_rate).then(Lion::default()).weight_decay(1e-3)
}

/// [`Adam`] with an epsilon of 1e-6, any weight decay, and [`TrustRatio`].
#[track_caller]
pub fn lamb(learning_rate: f64) -> Rule {
    adam(learning_rate).epsilon(1e-6).decay_here().then(TrustRatio)
}

/// [`Orthogonalize`] for the chosen `matrices`, and Nesterov's [`Adam`] for all else, which should
/// include embeddings and the output layer. Weight decay comes last.
#[track_caller]
pub fn muon(learning_rate: f64, matrices: impl Into<Select>) -> Rule {
    let matrices = matrices.into();
    let rule = Rule::new(learning_rate).then_for(matrices.clone(), Orthogonalize::default());
    rule.then_for(!matrices, Adam::default().nesterov())
}
