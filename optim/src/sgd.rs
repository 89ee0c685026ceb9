//! Stochastic gradient descent.

use crate::Rule;
use crate::rule::Link;

/// Stochastic gradient descent: `param ← param − learning_rate · gradient`.
pub fn sgd(learning_rate: f64) -> Sgd {
    Sgd { learning_rate, momentum: None }
}

/// The settings of [`sgd`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sgd {
    learning_rate: f64,
    momentum: Option<f64>,
}

impl Sgd {
    /// Steps along `velocity ← decay · velocity + gradient`, as Optax and PyTorch do.
    pub fn momentum(self, decay: f64) -> Self {
        Self { momentum: Some(decay), ..self }
    }
}

impl From<Sgd> for Rule {
    fn from(Sgd { learning_rate, momentum }: Sgd) -> Self {
        Self {
            learning_rate,
            chain: momentum.map(|decay| Link::Momentum { decay }).into_iter().collect(),
        }
    }
}
