//! The multilayer perceptron.

use gradlo_core::{Rng, Tensor, Tree, one_program};

use crate::{Activation, Linear};

/// [`Linear`] layers with an activation between each two, and none after the last.
///
/// ```
/// # use gradlo::{nn::{Activation, Mlp}, prelude::*};
/// let (mlp, x) = (Mlp::new(&mut Rng::new(0), [2, 32, 1], Activation::Tanh), Tensor::ones([5, 2]));
/// let by_hand = mlp.layers[1].forward(&mlp.layers[0].forward(&x).tanh());
/// assert!((mlp.forward(&x) - by_hand).abs().max().item::<f32>()? < 1e-6);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct Mlp {
    /// From the inputs to the outputs.
    pub layers: Vec<Linear>,
    activation: Activation,
}

impl Mlp {
    /// f32 layers that lead from the first of `sizes` through the others to the last.
    #[track_caller]
    pub fn new(rng: &mut Rng, sizes: impl AsRef<[usize]>, activation: Activation) -> Self {
        let sizes = sizes.as_ref();
        assert!(sizes.len() >= 2, "Mlp: the sizes {sizes:?} must have the inputs and the outputs");
        let layers = sizes.windows(2).map(|pair| Linear::new(rng, pair[0], pair[1])).collect();
        Self { layers, activation }
    }

    /// Applies the layers along the last axis.
    #[must_use]
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        one_program!({
            let mut x = x.clone();
            for (at, layer) in self.layers.iter().enumerate() {
                x = layer.forward(&if at == 0 { x } else { self.activation.forward(&x) });
            }
            x
        })
    }
}
