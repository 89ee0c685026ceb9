//! The fully connected layer.

use gradlo_core::functional::sum_over_rows;
use gradlo_core::{Param, Rng, Tensor, Tree, one_program};

use crate::{Init, Lora, dense};

/// `y = x · weight + bias`, from `[…, inputs]` to `[…, outputs]`.
///
/// ```
/// # use gradlo::prelude::*;
/// let layer = Linear::new(&mut Rng::new(0), 784, 10);
/// assert_eq!(layer.forward(&Tensor::zeros([32, 784])).shape(), [32, 10]);
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Linear {
    /// `[inputs, outputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    /// What [`add_lora`](crate::add_lora) adds.
    pub lora: Option<Lora>,
}

impl Linear {
    /// An f32 layer with LeCun-normal weights (mean 0, variance 1 / `inputs`) and a bias of zeros.
    #[track_caller]
    pub fn new(rng: &mut Rng, inputs: usize, outputs: usize) -> Self {
        let weight = Init::LecunNormal.draw(rng, [inputs, outputs]);
        Self::from_weights(weight, Some(Tensor::zeros([outputs])))
    }

    /// A layer that starts from these floats.
    #[track_caller]
    pub fn from_weights(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight: Param::new(weight), bias: bias.map(Param::new), lora: None }
    }

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Applies the layer. Where `shard_map` splits the weight's inputs, `x` is this device's part
    /// of them, and the result is summed over the devices.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        if let Some(sum) = sum_over_rows(&self.weight) {
            let own =
                self.lora.iter().fold(dense(x, &self.weight, None), |y, lora| y + lora.forward(x));
            return self.bias.iter().fold(sum(&own), |y, bias| y + bias.tensor());
        }
        match &self.lora {
            None => dense(x, &self.weight, self.bias.as_deref()),
            Some(lora) => {
                one_program!(dense(x, &self.weight, self.bias.as_deref()) + lora.forward(x))
            }
        }
    }
}
