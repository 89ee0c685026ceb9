//! Frozen parameters, adapters, mixed precision, and the summary that shows them.

use gradlo::nn::{
    self, Activation, Attention, BatchNorm, FeedForward, Mask, RmsNorm, TransformerBlock,
};
use gradlo::prelude::*;

use crate::common::{assert_error, assert_panics, assert_trees_close, values};

type Block = TransformerBlock<RmsNorm>;

fn block(rng: &mut Rng) -> Block {
    let attention = Attention::new(rng, 16, 2).rotary(nn::Rotary::new(8, 100.0)).without_bias();
    TransformerBlock::new(attention, FeedForward::gated(rng, 16, 8, Activation::Silu), || {
        RmsNorm::new(16)
    })
}

fn run(block: &Block, x: &Tensor) -> Tensor {
    block.forward(x, &Mask::causal(), None, &mut Mode::eval())
}

#[test]
fn adapters_train_alone_and_merge_into_the_weights() {
    let rng = &mut Rng::new(0);
    let (base, x) = (block(rng), rng.normal([2, 5, 16]));
    let mut model = base.clone();
    nn::add_lora(&mut model, rng, "*.query", 2, 4.0);
    nn::add_lora(&mut model, rng, "mlp.*", 3, 4.0);
    assert_eq!(values(&run(&model, &x)), values(&run(&base, &x)));

    let mut optimizer = Optimizer::new(&model, adamw(0.01).weight_decay(0.5));
    let paths: Vec<_> = optimizer.named_tensors().into_iter().map(|(path, _)| path).collect();
    assert_eq!(paths.iter().filter(|path| path.starts_with("chain.adam.first.")).count(), 8);
    let step = jit(|model: &mut Block, optimizer: &mut Optimizer<Block>| {
        let (loss, grads) = value_and_grad(&*model, |model| run(model, &x).square().mean());
        optimizer.update(model, grads);
        loss
    });
    let losses = [(); 10].map(|()| values(&step.call(&mut model, &mut optimizer).unwrap())[0]);
    assert!(losses[9] < 0.8 * losses[0], "{losses:?}");
    let mut bare = model.clone();
    bare.update_parts(|_, layer: &mut Linear| layer.lora = None);
    assert_trees_close(&bare, &base, 0.0, "the frozen weights");

    let (adapted, mut other) = (run(&model, &x), base.clone());
    nn::add_lora(&mut other, rng, "*.query", 2, 1.0);
    nn::add_lora(&mut other, rng, "mlp.*", 3, 1.0);
    Weights::of(&model).unwrap().only("*.lora.*").load_part_into(&mut other).unwrap();
    assert_eq!(values(&run(&other, &x)), values(&adapted));
    let (mut fresh, trained) = (base.clone(), Weights::trained(&model).unwrap());
    let partial = trained.clone().only(!Select::from("*.query.lora.up"));
    assert_error(nn::load_lora(&mut fresh, &partial), &["Missing: `attention.query.lora.up`"]);
    assert_error(nn::load_lora(&mut fresh, &Weights::of(&base).unwrap()), &["no adapters"]);
    assert_eq!(fresh.summary(), base.summary());
    nn::load_lora(&mut fresh, &trained).unwrap();
    assert_eq!((values(&run(&fresh, &x)), trained.iter().count()), (values(&adapted), 12));
    nn::merge_lora(&mut model);
    assert_eq!(model.named_params().len(), base.named_params().len());
    assert_trees_close(&run(&model, &x), &adapted, 1e-5, "merged");
}

#[test]
fn freezing_stops_a_gradient_and_is_seen_by_compiled_functions() {
    let mut pair = [2.0, 3.0].map(|value| Param::new(value.into()));
    let gradient = jit(|pair: &[Param; 2]| grad(pair, |[a, b]| a * b));
    let of = |pair: &_| gradient.call(pair).unwrap().map(|x| values(&x)[0]);
    assert_eq!(of(&pair), [3.0, 2.0]);
    let mut optimizer = Optimizer::new(&pair, sgd(1.0));
    pair.freeze("0");
    assert_eq!(of(&pair), [0.0, 2.0]);
    assert_panics("After freezing", || optimizer.update(&mut pair.clone(), &pair));
    pair.freeze("1");
    pair.unfreeze("0");
    assert_eq!(of(&pair), [3.0, 0.0]);
    assert_panics("\"2\" matches no path", || pair.freeze(["0", "2"]));
}

#[test]
fn bf16_computes_over_f32_weights() {
    let rng = &mut Rng::new(0);
    let (mut model, x) = ((block(rng), BatchNorm::new(16)), rng.normal([4, 6, 16]));
    let target = rng.normal([4, 6, 16]);
    let [exact, mixed] = [DType::F32, DType::Bf16].map(|dtype| {
        let step = jit(|model: &mut (Block, BatchNorm)| {
            Mode::train(model, &mut Rng::new(0), |model, mode| {
                grad(model, |model| {
                    let (block, norm) = model.cast_params(dtype);
                    let y = norm.forward(&run(&block, &x.cast(dtype)), mode);
                    assert_eq!(y.dtype(), dtype);
                    (y.cast(DType::F32) * &target).sum()
                })
            })
        });
        step.call(&mut model).unwrap()
    });
    assert_trees_close(&mixed.0.attention, &exact.0.attention, 0.05, "bf16");
    assert_ne!(values(&mixed.0.attention.key.weight), values(&exact.0.attention.key.weight));
    assert_eq!(model.1.running_var.dtype(), DType::F32);
}

#[test]
fn the_summary_lists_each_layer() {
    let mut model =
        eval_shape(|| (vec![Linear::new(&mut Rng::new(0), 1000, 1200)], BatchNorm::new(2)));
    model.freeze("0.0.weight");
    let expected = "\
Path  Type       Tensors                                                              Parameters
0.0   Linear     weight f32[1000, 1200] (frozen), bias f32[1200]                       1,201,200
1     BatchNorm  weight f32[2], bias f32[2], running_mean f32[2], running_var f32[2]           4
1,201,204 parameters, 1,204 trained. All tensors take 4.8 MB";
    assert_eq!(model.summary(), expected);
}
