//! Whether a model is being trained, and what its layers need and change if it is.

use std::collections::BTreeMap;

use gradlo_core::functional::identity;
use gradlo_core::tree::{Walk, WalkMut};
use gradlo_core::{Rng, Tensor, Tree};

use crate::BatchNorm;

/// Tells layers whether they are being trained. A model hands it to those that ask for it.
///
/// It is a tree, so it can be lent to `remat`, `scan` and `cond`. It has no clone, which would
/// repeat its draws and lose its statistics.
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
#[derive(Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Mode {
    training: Option<Training>,
}

#[derive(Debug, Tree)]
#[tree(crate = gradlo_core)]
struct Training {
    rng: Rng,
    /// The running mean and variance of each batch norm, by the identity of its weight.
    statistics: BTreeMap<u64, [Tensor; 2]>,
}

/// Where a batch norm finds its statistics in the mode. Only the model that [`Mode::train`] lends
/// has it, and the copies that are made from that: a clone from before has the same weight, and is
/// another network.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot(pub Option<u64>);

impl Tree for Slot {
    fn visit<'tree>(&'tree self, walk: &mut Walk<'tree>) {
        walk.tag(self.0);
    }

    fn visit_mut(&mut self, _: &mut WalkMut) {}

    fn duplicate(&self) -> Self {
        *self
    }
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
        let (mut lent, mut statistics) = (model.duplicate(), BTreeMap::new());
        lent.update_parts(|_, norm: &mut BatchNorm| {
            norm.slot = Slot(Some(identity(&norm.weight)));
            statistics.insert(
                identity(&norm.weight),
                [norm.running_mean.clone(), norm.running_var.clone()],
            );
        });
        let mut mode = Self { training: Some(Training { rng: rng.split(), statistics }) };
        let result = function(&lent, &mut mode);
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
        let statistics = &mut self.training.as_mut()?.statistics;
        let Some(running) = norm.slot.0.and_then(|slot| statistics.get_mut(&slot)) else {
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
