//! Whether a model is being trained, and what its layers need and change if it is.

use std::collections::BTreeMap;

use gradlo_core::functional::identity;
use gradlo_core::{Rng, Tensor, Tree};

use crate::BatchNorm;

/// Tells layers whether they are being trained. A model hands it to those that ask for it.
///
/// It is a tree, so it can be lent to `remat`, `scan` and `cond`.
///
/// ```
/// # use gradlo::{nn::{BatchNorm, Dropout}, prelude::*};
/// #[derive(Tree)]
/// struct Net { norm: BatchNorm, dropout: Dropout }
///
/// impl Net {
///     fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
///         self.dropout.forward(&self.norm.forward(x, mode), mode)
///     }
/// }
///
/// let (mut net, mut rng) = (Net { norm: BatchNorm::new(1), dropout: Dropout::new(0.5) }, Rng::new(0));
/// let x = Tensor::new([[5.0f32], [15.0]]);
/// let grads = Mode::train(&mut net, &mut rng, |net, mode| grad(net, |net| net.forward(&x, mode).sum()));
/// assert_eq!(net.norm.running_mean.item::<f32>()?, 1.0);
/// let y = net.forward(&x, &mut Mode::eval());
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Mode {
    training: Option<Training>,
}

#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
struct Training {
    rng: Rng,
    /// The running mean and variance of each batch norm, by the identity of its weight. That stays
    /// the same in the copies of the model that transformations make.
    statistics: BTreeMap<u64, [Tensor; 2]>,
}

impl Mode {
    /// For evaluation and inference: no dropout, and the running statistics.
    pub fn eval() -> Self {
        Self { training: None }
    }

    /// Calls `function` with the model and the mode for training it. Afterwards `rng` has moved on,
    /// and the model has the new statistics of its batch norms.
    ///
    /// To train several networks together, pass a tree that holds them all.
    #[track_caller]
    pub fn train<M: Tree, R>(
        model: &mut M,
        rng: &mut Rng,
        function: impl FnOnce(&M, &mut Self) -> R,
    ) -> R {
        // It refuses clones of one layer, which would share their statistics.
        model.named_params();
        let running = |(_, norm): (_, &BatchNorm)| {
            (identity(&norm.weight), [norm.running_mean.clone(), norm.running_var.clone()])
        };
        let statistics = model.named_parts().into_iter().map(running).collect();
        let mut mode = Self { training: Some(Training { rng: rng.split(), statistics }) };
        let result = function(model, &mut mode);
        let Some(Training { mut statistics, .. }) = mode.training else {
            panic!(
                "Mode::train: the function has replaced its mode. Pass `&mut Mode::eval()` instead"
            );
        };
        model.update_parts(|_, norm: &mut BatchNorm| {
            if let Some(running) = statistics.remove(&identity(&norm.weight)) {
                [norm.running_mean, norm.running_var] = running;
            }
        });
        result
    }

    /// The generator for a layer of your own, which there is only in training.
    pub fn rng(&mut self) -> Option<&mut Rng> {
        Some(&mut self.training.as_mut()?.rng)
    }

    /// Whether this is the mode of [`Mode::train`].
    pub fn is_training(&self) -> bool {
        self.training.is_some()
    }

    #[track_caller]
    pub(crate) fn statistics_of(&mut self, norm: &BatchNorm) -> Option<&mut [Tensor; 2]> {
        let running = self.training.as_mut()?.statistics.get_mut(&identity(&norm.weight));
        let Some(running) = running else {
            panic!(
                "BatchNorm: this layer is no part of the model that Mode::train was given, so its \
                 statistics would be lost. Give it a tree with both networks, or run this one \
                 with Mode::eval()"
            );
        };
        assert!(
            running[0].shape() == norm.running_mean.shape(),
            "BatchNorm: this layer is one of a stack, whose statistics cannot be kept apart. Keep \
             the layers in a Vec, and loop over it"
        );
        Some(running)
    }
}
