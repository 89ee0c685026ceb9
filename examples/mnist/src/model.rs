//! The two networks.

use gradlo::nn::{Conv, Dropout, Pool};
use gradlo::prelude::*;

#[derive(Tree)]
pub struct Model {
    convs: Vec<Conv>,
    hidden: Vec<Linear>,
    dropout: Dropout,
    output: Linear,
}

impl Model {
    pub fn mlp(rng: &mut Rng) -> Self {
        let hidden = vec![Linear::new(rng, 784, 512), Linear::new(rng, 512, 256)];
        Self {
            convs: vec![],
            hidden,
            dropout: Dropout::new(0.0),
            output: Linear::new(rng, 256, 10),
        }
    }

    pub fn cnn(rng: &mut Rng) -> Self {
        Self {
            convs: [(1, 32), (32, 64)].map(|(m, n)| Conv::new(rng, m, n, [3, 3]).padding(1)).into(),
            hidden: vec![Linear::new(rng, 7 * 7 * 64, 256)],
            dropout: Dropout::new(0.3),
            output: Linear::new(rng, 256, 10),
        }
    }

    pub fn forward(&self, images: &Tensor, mode: &mut Mode) -> Tensor {
        let mut x = images.clone();
        for conv in &self.convs {
            x = Pool::max([2, 2]).forward(&conv.forward(&x).relu());
        }
        x = x.reshape((x.shape()[0], -1));
        for layer in &self.hidden {
            x = self.dropout.forward(&layer.forward(&x).relu(), mode);
        }
        self.output.forward(&x)
    }
}
