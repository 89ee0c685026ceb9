//! The norm that takes its statistics from the batch.

use gradlo_core::functional::{BatchDevices, moments, rescaled, type_of, widened};
use gradlo_core::{Param, Tensor, Tree, one_program};

use crate::Mode;
use crate::mode::Slot;
use crate::norm::{check, identity, pooled};

/// `(x − mean) / √(variance + epsilon) · weight + bias` for each channel of `[batch, …, channels]`.
///
/// In training the statistics are those of the whole batch, on all devices, and the running ones
/// move towards them. In evaluation the running ones are used. See [`Mode::train`].
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct BatchNorm {
    /// `[channels]`.
    pub weight: Param,
    /// `[channels]`.
    pub bias: Param,
    /// `[channels]`.
    pub running_mean: Tensor,
    /// `[channels]`. It averages the unbiased variances, as in PyTorch.
    pub running_var: Tensor,
    momentum: f64,
    epsilon: f64,
    pub(crate) slot: Slot,
}

impl BatchNorm {
    /// A layer with PyTorch's momentum of 0.1 and epsilon of 1e-5.
    #[track_caller]
    pub fn new(channels: usize) -> Self {
        let (weight, bias) = identity(channels);
        let (running_mean, running_var) = (Tensor::zeros([channels]), Tensor::ones([channels]));
        Self {
            weight,
            bias,
            running_mean,
            running_var,
            momentum: 0.1,
            epsilon: 1e-5,
            slot: Slot(None),
        }
    }

    /// The share of each new batch in the running statistics. Flax's momentum is 1 minus this.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&momentum),
            "BatchNorm: the momentum {momentum} is not in 0 to 1"
        );
        Self { momentum, ..self }
    }

    /// What is added under the root.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        check("BatchNorm", x, &self.weight, 2);
        one_program!({
            let wide = widened(x);
            let [mean, variance] = match mode.statistics_of(self) {
                Some(running) => self.measure(&wide, running),
                None => [&self.running_mean, &self.running_var].map(|x| x.cast(wide.dtype())),
            };
            let gain = (variance + self.epsilon).rsqrt() * self.weight.cast(wide.dtype());
            let bias = self.bias.cast(wide.dtype());
            rescaled(&as_rows(&wide), [&mean, &gain, &bias]).reshape(x.shape()).cast(x.dtype())
        })
    }

    /// The mean and the variance of the batch, which also move the running ones.
    #[track_caller]
    fn measure(&self, x: &Tensor, running: &mut [Tensor; 2]) -> [Tensor; 2] {
        let devices = BatchDevices::of(x).sharing(&self.weight);
        let count = (x.shape()[..x.ndim() - 1].iter().product::<usize>() * devices.count()) as f64;
        assert!(
            count > 1.0,
            "BatchNorm: training needs more than one value for each channel, and got {}. Use a \
             larger batch, or Mode::eval()",
            type_of(x)
        );
        let own = moments(&as_rows(x)).map(|of_channels| of_channels.squeeze(0));
        let [mean, variance] = pooled(own, |x| devices.mean(x));
        for (old, new) in
            running.iter_mut().zip([mean.clone(), &variance * (count / (count - 1.0))])
        {
            let moved = &*old * (1.0 - self.momentum)
                + new.stop_gradient().cast(old.dtype()) * self.momentum;
            // A batch that overflows may be skipped, and must then leave no trace.
            *old = variance.is_finite().select(moved, &*old);
        }
        [mean, variance]
    }
}

/// As `[1, rows, channels]`.
fn as_rows(x: &Tensor) -> Tensor {
    let (&channels, leading) = x.shape().split_last().expect("it has channels");
    x.reshape([1, leading.iter().product(), channels])
}
