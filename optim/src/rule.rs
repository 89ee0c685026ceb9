//! An update rule as a chain of small transformations.

use gradlo_core::{DType, Tensor};

use crate::momentum::Momentum;

/// How gradients become steps: they pass through a chain of transformations, and are then scaled by
/// the learning rate. Builders such as [`sgd`](crate::sgd) convert into it.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(crate) learning_rate: f64,
    pub(crate) chain: Vec<Link>,
}

/// A transformation that has no state yet.
#[derive(Clone, Debug)]
pub(crate) enum Link {
    Momentum { decay: f64 },
}

/// A transformation with its state.
#[derive(Clone, Debug, gradlo_core::Tree)]
#[tree(crate = gradlo_core)]
pub(crate) enum Transform {
    Momentum { momentum: Momentum },
}

/// A tensor for each parameter, with the parameter's path.
pub(crate) type Named<'a> = [(String, &'a Tensor)];

impl Link {
    pub fn start(&self, params: &Named, dtype: DType) -> Transform {
        match *self {
            Self::Momentum { decay } => {
                Transform::Momentum { momentum: Momentum::new(setting(decay, dtype), params) }
            }
        }
    }
}

impl Transform {
    /// Transforms the update of the parameter at `path`.
    #[track_caller]
    pub fn apply(&mut self, path: &str, update: &Tensor) -> Tensor {
        match self {
            Self::Momentum { momentum } => momentum.apply(path, update),
        }
    }
}

/// Settings are tensors, so that changing one compiles nothing.
pub(crate) fn setting(value: f64, dtype: DType) -> Tensor {
    if dtype == DType::F64 { Tensor::new(value) } else { Tensor::new(value as f32) }
}
