//! Optimizers. A [`Rule`] says how gradients become steps, and an [`Optimizer`] applies it to a
//! model.

mod momentum;
mod optimizer;
mod rule;
mod sgd;

pub use optimizer::Optimizer;
pub use rule::Rule;
pub use sgd::{Sgd, sgd};
