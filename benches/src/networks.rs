//! The models of the training workloads, and their step.

use gradlo::models::{ConvNorm, ResNet, ResNetConfig};
use gradlo::nn::{
    Activation, Attention, Conv, Embedding, FeedForward, Mask, Pool, RmsNorm, TransformerBlock,
};
use gradlo::optim::Rule;
use gradlo::prelude::*;

/// A model that gives logits for a batch.
pub trait Network: Tree + Sized {
    fn logits(&self, inputs: &Tensor, mode: &mut Mode) -> Tensor;

    fn rule() -> Rule {
        sgd(1e-4).momentum(0.9)
    }
}

#[derive(Tree)]
pub struct State<M> {
    model: M,
    optimizer: Optimizer<M>,
}

impl<M: Network> State<M> {
    pub fn new(model: M) -> Self {
        Self { optimizer: Optimizer::new(&model, M::rule()), model }
    }
}

/// No workload has dropout, so the state needs no generator.
pub fn train_step<M: Network>(state: &mut State<M>, batch: Batch) -> Tensor {
    let (loss, grads) = Mode::train(&mut state.model, &mut Rng::new(0), |model, mode| {
        value_and_grad(model, |model| {
            cross_entropy(&model.logits(&batch.images, mode), &batch.labels).mean()
        })
    });
    state.optimizer.update(&mut state.model, grads.pmean());
    loss.pmean()
}

/// Convolutions with pooling, if any, and then dense layers.
#[derive(Tree)]
pub struct Stack {
    convs: Vec<Conv>,
    layers: Vec<Linear>,
}

impl Stack {
    pub fn mlp(rng: &mut Rng, width: usize) -> Self {
        let sizes = [(784, width), (width, width / 2), (width / 2, 10)];
        Self { convs: Vec::new(), layers: sizes.map(|(m, n)| Linear::new(rng, m, n)).into() }
    }

    pub fn cnn(rng: &mut Rng, width: usize) -> Self {
        Self {
            convs: [(1, width), (width, 2 * width)]
                .map(|(m, n)| Conv::new(rng, m, n, [3, 3]).padding(1))
                .into(),
            layers: [(49 * 2 * width, 256), (256, 10)].map(|(m, n)| Linear::new(rng, m, n)).into(),
        }
    }
}

impl Network for Stack {
    fn logits(&self, images: &Tensor, _: &mut Mode) -> Tensor {
        let x = self
            .convs
            .iter()
            .fold(images.clone(), |x, conv| Pool::max([2, 2]).forward(&conv.forward(&x).relu()));
        let first = self.layers[0].forward(&x.reshape((x.shape()[0], -1)));
        self.layers[1..].iter().fold(first, |x, layer| layer.forward(&x.relu()))
    }
}

/// ResNet-18 for images of 32 by 32 pixels.
pub fn resnet18(rng: &mut Rng, width: usize) -> ResNet {
    let standard = ResNetConfig::standard(18, 10).expect("it is a standard depth");
    let config = ResNetConfig {
        embedding_size: width,
        hidden_sizes: [1, 2, 4, 8].map(|n| n * width).into(),
        ..standard
    };
    let mut model = ResNet::new(rng, &config);
    (model.stem, model.pool) = (ConvNorm::new(rng, 3, width, 3, 1), None);
    model
}

impl Network for ResNet {
    fn logits(&self, images: &Tensor, mode: &mut Mode) -> Tensor {
        self.forward(images, mode)
    }
}

#[derive(Tree)]
pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: [TransformerBlock<RmsNorm>; 4],
    norm: RmsNorm,
}

impl Gpt {
    pub const VOCABULARY: usize = 4096;
    pub const HEAD_SIZE: usize = 64;

    pub fn new(rng: &mut Rng, width: usize, seq: usize) -> Self {
        let blocks = std::array::from_fn(|_| {
            let attention = Attention::new(rng, width, width / Self::HEAD_SIZE).without_bias();
            let mlp = FeedForward::new(rng, width, 4 * width, Activation::GeluTanh).without_bias();
            TransformerBlock::new(attention, mlp, || RmsNorm::new(width))
        });
        let [tokens, positions] =
            [Self::VOCABULARY, seq].map(|ids| Embedding::new(rng, ids, width));
        Self { tokens, positions, blocks, norm: RmsNorm::new(width) }
    }
}

impl Network for Gpt {
    fn logits(&self, tokens: &Tensor, mode: &mut Mode) -> Tensor {
        let x = self.tokens.forward(tokens) + &self.positions.weight;
        let x =
            self.blocks.iter().fold(x, |x, block| block.forward(&x, &Mask::causal(), None, mode));
        self.tokens.logits(&self.norm.forward(&x))
    }

    fn rule() -> Rule {
        adamw(1e-4)
    }
}
