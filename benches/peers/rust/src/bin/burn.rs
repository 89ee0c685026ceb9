//! The workloads in burn, on its flex back end.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use rust_peers::{Args, Parser};

#[derive(Module, Debug)]
struct Stack {
    convs: Vec<Conv2d>,
    layers: Vec<Linear>,
}

impl Stack {
    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let pool = MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init();
        let x = self.convs.iter().fold(images, |x, conv| pool.forward(relu(conv.forward(x))));
        let first = self.layers[0].forward(x.flatten::<2>(1, 3));
        self.layers[1..].iter().fold(first, |x, layer| layer.forward(relu(x)))
    }
}

fn main() {
    let (args, device) = (Args::parse(), Device::flex().autodiff());
    let [convs, layers] = args.layers();
    let conv = |(m, n)| Conv2dConfig::new([m, n], [3, 3]).with_padding(PaddingConfig2d::Same);
    let mut model = Some(Stack {
        convs: convs.into_iter().map(|sizes| conv(sizes).init(&device)).collect(),
        layers: layers.into_iter().map(|(m, n)| LinearConfig::new(m, n).init(&device)).collect(),
    });
    let images = Tensor::<4>::random([args.batch, 1, 28, 28], Distribution::Default, &device);
    let labels = Tensor::<1, Int>::random([args.batch], Distribution::Uniform(0.0, 10.0), &device);
    let momentum = MomentumConfig::new().with_dampening(0.0);
    let mut optimizer = SgdConfig::new().with_momentum(Some(momentum)).init();
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);
    args.report("burn 0.22.0 flex", || {
        let current = model.take().expect("each step puts it back");
        let loss = cross_entropy.forward(current.forward(images.clone()), labels.clone());
        let gradients = GradientsParams::from_grads(loss.backward(), &current);
        model = Some(optimizer.step(1e-4, current, gradients));
        assert!(loss.into_scalar::<f32>().is_finite());
    });
}
