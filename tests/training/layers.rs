//! Each layer and loss against PyTorch, in values and gradients.

use gradlo::nn::*;
use gradlo::prelude::*;
use gradlo::{Padding, nn};

use crate::common::{assert_close, assert_trees_close, values, wave};
use crate::pytorch;

/// Runs a layer in training mode on the stored inputs, eagerly and under `jit` with its gradients.
fn check<M: Tree>(
    name: &str,
    new: impl Fn(&mut Rng) -> M,
    forward: impl Fn(&M, &[Tensor], &mut Mode) -> Tensor + Send + Sync,
) {
    let stored = pytorch(name);
    let mut model = stored.clone().within("given.0").load(|| new(&mut Rng::new(0))).unwrap();
    let inputs: Vec<_> = stored.clone().within("given.1").into_iter().map(|(_, x)| x).collect();
    let expected = stored.get("output").unwrap_or_else(|| panic!("there is no case {name}"));
    let eager = Mode::train(&mut model.duplicate(), &mut Rng::new(0), |model, mode| {
        forward(model, &inputs, mode)
    });
    assert_trees_close(&eager, expected, 1e-5, name);

    let step = jit(|model: &mut M, inputs: &Vec<Tensor>, weights: Tensor| {
        Mode::train(model, &mut Rng::new(0), |model, mode| {
            let ((_, output), grads) = value_and_grad((model, inputs), |(model, inputs)| {
                let output = forward(model, inputs, mode);
                ((&output * weights).sum(), output)
            });
            (output, grads)
        })
    });
    let (output, grads) =
        step.call(&mut model, &inputs, wave(expected.shape(), 0, DType::F32)).unwrap();
    assert_trees_close(&output, expected, 1e-5, name);
    let after = stored.clone().within("after").load(|| model.duplicate()).unwrap();
    assert_trees_close(&model, &after, 1e-6, name);

    let (found, expected) = (Weights::of(&grads).unwrap(), stored.within("grads"));
    assert!(expected.iter().count() >= model.named_params().len().max(1), "{name} lacks gradients");
    for (path, expected) in expected.iter() {
        let (mut found, mut expected) = (values(found.get(path).unwrap()), values(expected));
        // Some are zero but for rounding, so the scale is at least 1.
        [&mut found, &mut expected].into_iter().for_each(|all| all.push(1.0));
        assert_close(&found, &expected, 2e-5, &format!("{name}, the gradient of {path}"));
    }
}

fn function(name: &str, body: impl Fn(&[Tensor]) -> Tensor + Send + Sync) {
    check(name, |_| (), |(), x, _| body(x));
}

/// For a layer whose `forward` takes one tensor.
macro_rules! layers {
    ($rng:ident; $($name:literal: $new:expr;)*) => {
        $(check($name, |$rng| { let _ = &$rng; $new }, |layer, x, _| layer.forward(&x[0]));)*
    };
}

#[test]
fn dense_layers() {
    layers! { rng; "linear": Linear::new(rng, 3, 4); }
    let adapted = |rng: &mut Rng| {
        let mut layer = Linear::new(rng, 3, 4);
        add_lora(&mut layer, rng, "*", 2, 6.0);
        layer.unfreeze("*");
        layer
    };
    layers! { rng; "lora": adapted(rng); }
    check(
        "embedding",
        |rng| Embedding::new(rng, 6, 3),
        |table, x, _| table.logits(&table.forward(&x[0])),
    );
}

#[test]
fn convolutions() {
    layers! { rng;
        "conv1d": Conv::new(rng, 2, 3, [3]).dilation(2).padding(2);
        "conv2d": Conv::new(rng, 2, 3, [3, 2]).stride([2, 1]).padding(1);
        "conv3d": Conv::new(rng, 1, 2, [2, 2, 2]).without_bias();
        "conv grouped": Conv::grouped(rng, 4, 6, [3, 3], 2).padding(Padding::Same);
        "transposed1d": ConvTranspose::new(rng, 2, 3, [4]).stride(2).padding(1);
        "transposed2d": ConvTranspose::grouped(rng, 4, 6, [3, 3], 2).stride(2).padding(1).output_padding(1);
        "transposed3d": ConvTranspose::new(rng, 2, 1, [2, 2, 2]).dilation(2);
    }
}

#[test]
fn pooling() {
    layers! { rng;
        "max pool": Pool::max([3, 3]).stride(2).padding(1);
        "max pool1d": Pool::max([2]);
        "average pool": Pool::average([3, 2]).stride([2, 1]).padding([(1, 1), (1, 1)]);
        "average pool3d": Pool::average([2, 2, 2]);
    }
    function("adaptive average", |x| adaptive_average_pool(&x[0], [3, 2]));
    function("adaptive max", |x| adaptive_max_pool(&x[0], [3, 4]));
}

#[test]
fn norms() {
    layers! { rng;
        "layer norm": LayerNorm::new(6);
        "rms norm": RmsNorm::new(6).epsilon(0.1);
        "group norm": GroupNorm::new(2, 6);
    }
    check(
        "batch norm",
        |_| BatchNorm::new(6).momentum(0.3),
        |norm, x, mode| norm.forward(&x[0], mode),
    );
    check(
        "batch norm eval",
        |_| BatchNorm::new(6),
        |norm, x, _| norm.forward(&x[0], &mut Mode::eval()),
    );
}

#[test]
fn activations() {
    macro_rules! each {
        ($($name:ident($($setting:expr)?)),*) => {$(function(stringify!($name), |x| x[0].$name($($setting)?));)*};
    }
    each!(gelu(), gelu_tanh(), silu(), leaky_relu(0.2), elu(0.7), selu(), softplus());
    each!(log_sigmoid(), mish(), relu6(), hard_swish(), glu());
}

#[test]
fn losses() {
    macro_rules! each {
        ($($name:ident),*) => {$(function(stringify!($name), |x| nn::$name(&x[0], &x[1]));)*};
    }
    each!(squared_error, absolute_error, cosine_similarity, binary_cross_entropy_with_logits);
    each!(soft_cross_entropy, kl_divergence, cross_entropy);
    function("huber", |x| huber(&x[0], &x[1], 1.5));
    let plain = || CrossEntropy::default().ignore(-100);
    let weighted = || plain().weights(Tensor::new([0.5f32, 2.0, 1.0, 0.25]));
    function("ignored", |x| plain().mean(&x[0], &x[1]));
    function("smoothed", |x| plain().label_smoothing(0.2).mean(&x[0], &x[1]));
    function("weighted", |x| weighted().mean(&x[0], &x[1]));
    function("weighted and smoothed", |x| weighted().label_smoothing(0.2).mean(&x[0], &x[1]));
    function("each", |x| weighted().label_smoothing(0.2).each(&x[0], &x[1]));
}

#[test]
fn a_class_that_is_masked_out_costs_nothing() {
    let (logits, chances) = (Tensor::new([0.0f32, f32::NEG_INFINITY]), Tensor::new([1.0f32, 0.0]));
    for loss in [soft_cross_entropy, kl_divergence] {
        let (value, gradient) = value_and_grad(&logits, |logits| loss(logits, &chances));
        assert_eq!((values(&value), values(&gradient)), (vec![0.0], vec![0.0, 0.0]));
    }
}

#[test]
fn attention_of_tensors() {
    function("attention", |x| attention(&x[0], &x[1], &x[2], &Mask::causal()));
    function("attention pairs", |x| attention(&x[0], &x[1], &x[2], &Mask::all().pairs(&x[3])));
    function("attention bias", |x| attention(&x[0], &x[1], &x[2], &Mask::all().bias(&x[3])));
}

#[test]
fn attention_layers_and_blocks() {
    let layer = |rng: &mut Rng| Attention::new(rng, 8, 2);
    check("self attention", layer, |layer, x, mode| {
        layer.forward(&x[0], &Mask::causal().keys(&x[1]), None, mode)
    });
    check("cross attention", layer, |layer, x, mode| {
        layer.forward_cross(&x[0], &x[1], &Mask::all(), mode)
    });
    let block = |rng: &mut Rng, activation| {
        TransformerBlock::new(layer(rng), FeedForward::new(rng, 8, 6, activation), || {
            LayerNorm::new(8)
        })
    };
    let encode = |block: &TransformerBlock, x: &[Tensor], mode: &mut Mode| {
        block.forward(&x[0], &Mask::all().keys(&x[1]), None, mode)
    };
    check("block", |rng| block(rng, Activation::Gelu), encode);
    check("block norm last", |rng| block(rng, Activation::Gelu).norm_last(), encode);
    check(
        "decoder",
        |rng| block(rng, Activation::Relu).cross_attention(layer(rng), LayerNorm::new(8)),
        |block, x, mode| {
            block.forward_cross(&x[0], &Mask::causal(), &x[1], &Mask::all(), None, mode)
        },
    );
}

#[test]
fn a_cache_gives_what_the_whole_sequence_does_and_nan_once_it_is_full() {
    let (rng, mode) = (&mut Rng::new(0), &mut Mode::eval());
    let (layer, x) =
        (Attention::grouped(rng, 8, 4, 2, 6).rotary(Rotary::new(4, 10.0)), rng.normal([2, 7, 8]));
    let (mut cache, causal) = (layer.cache(2, 8), Mask::causal());
    let pieces = [0..3, 3..4, 4..7]
        .map(|range| layer.forward(&x.slice_along(range, 1), &causal, Some(&mut cache), mode));
    assert_trees_close(
        &Tensor::concat(&pieces, 1),
        &layer.forward(&x, &causal, None, mode),
        1e-5,
        "cached",
    );
    let beyond = layer.forward(&x.slice_along(0..2, 1), &causal, Some(&mut cache), mode);
    assert!(values(&beyond).iter().all(|value| value.is_nan()));
}

#[test]
fn recurrent_layers() {
    fn both_ways<C: Recurrent>([ahead, back]: &[C; 2], x: &[Tensor], _: &mut Mode) -> Tensor {
        let mut states = [ahead.zero_state(2), back.zero_state(2)];
        // What the padding holds must not matter.
        let (mask, x) = (Some(&x[1]), x[1].expand_dims(-1).select(&x[0], f32::NAN));
        let outputs = [
            ahead.forward(&x, mask, &mut states[0]),
            back.forward_reverse(&x, mask, &mut states[1]),
        ];
        let last = states.each_ref().map(|state| state.named_tensors().pop().unwrap().1.flatten());
        Tensor::concat([&Tensor::concat(&outputs, -1).flatten(), &last[0], &last[1]], 0)
    }
    check("lstm", |rng| [(); 2].map(|()| Lstm::new(rng, 3, 2)), both_ways);
    check("gru", |rng| [(); 2].map(|()| Gru::new(rng, 3, 2)), both_ways);

    let (gru, x) = (Gru::new(&mut Rng::new(0), 3, 2), wave(&[2, 1, 3], 0, DType::F32));
    let single = gru.step(&x.squeeze(1), &mut gru.zero_state(2));
    assert_trees_close(
        &single,
        &gru.forward(&x, None, &mut gru.zero_state(2)).squeeze(1),
        1e-6,
        "step",
    );
}

#[test]
fn initializers_have_their_variances() {
    // The fans are 3 · 100 and 3 · 200.
    for (init, variance, is_bounded) in [
        (Init::Normal(0.5), 0.25, false),
        (Init::TruncatedNormal(0.5), 0.25 * 0.773_741, true),
        (Init::Uniform(3.0), 3.0, true),
        (Init::LecunNormal, 1.0 / 300.0, false),
        (Init::LecunUniform, 1.0 / 300.0, true),
        (Init::GlorotNormal, 2.0 / 900.0, false),
        (Init::GlorotUniform, 2.0 / 900.0, true),
        (Init::HeNormal, 2.0 / 300.0, false),
        (Init::HeUniform, 2.0 / 300.0, true),
    ] {
        let drawn = values(&init.draw(&mut Rng::new(0), [3, 100, 200]));
        let found = drawn.iter().map(|x| x * x).sum::<f64>() / drawn.len() as f64;
        assert!((found / variance - 1.0).abs() < 0.03, "{init:?}: {found}");
        assert_eq!(drawn.iter().all(|x| x * x < 6.0 * variance), is_bounded, "{init:?}");
    }
    for shape in [[64, 64], [20, 7]] {
        let q = Init::Orthogonal.draw(&mut Rng::new(0), shape);
        assert_trees_close(
            &q.matrix_transpose().matmul(&q),
            &Tensor::eye(shape[1]),
            1e-5,
            "orthogonal",
        );
    }
}
