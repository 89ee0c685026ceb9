//! The decaying sum of past updates.

use std::collections::BTreeMap;

use gradlo_core::{Tensor, Tree};

use crate::rule::Named;

/// `velocity ← decay · velocity + update`, which then is the update.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub(crate) struct Momentum {
    decay: Tensor,
    velocity: BTreeMap<String, Tensor>,
}

impl Momentum {
    pub fn new(decay: Tensor, params: &Named) -> Self {
        Self {
            decay,
            velocity: params
                .iter()
                .map(|(path, param)| (path.clone(), param.zeros_like()))
                .collect(),
        }
    }

    #[track_caller]
    pub fn apply(&mut self, path: &str, update: &Tensor) -> Tensor {
        let velocity = self.velocity.get_mut(path).expect("the optimizer has checked the paths");
        *velocity = self.decay.cast(update.dtype()) * &*velocity + update;
        velocity.clone()
    }
}
