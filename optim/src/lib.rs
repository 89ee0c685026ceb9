//! Optimizers. A [`Rule`] says how gradients become steps, as a chain of small [`transforms`], and
//! an [`Optimizer`] applies it to a model.

#![warn(missing_debug_implementations, clippy::return_self_not_must_use)]

mod average;
mod chain;
mod gate;
mod loss_scale;
mod optimizer;
mod rule;
mod rules;
mod schedule;
mod transform;
pub mod transforms;

pub use average::Average;
pub use loss_scale::LossScale;
pub use optimizer::{Optimizer, global_norm};
pub use rule::Rule;
pub use rules::{adafactor, adagrad, adam, adamw, lamb, lion, muon, rmsprop, sgd};
pub use schedule::Schedule;
pub use transform::{Hyper, PerParam, Transform, Update};
