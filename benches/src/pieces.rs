//! Each layer and optimizer, and the ways of data and weights, on a batch of any size.
//! `peers/torch_pieces.py` and `peers/jax_pieces.py` define the same ones.

use gradlo::datasets::Rows;
use gradlo::nn::*;
use gradlo::optim::{self, Rule};
use gradlo::prelude::*;

use crate::peers::Peer;
use crate::workloads::Step;

type Prepare = fn(&mut Rng, usize) -> gradlo::Result<Step>;

const IMAGE: &[usize] = &[28, 28, 48];
const SEQUENCE: &[usize] = &[100, 192];

/// The name, the peer that users would pick, and what makes the step for a batch.
pub const ROWS: &[(&str, Peer, Prepare)] = &[
    ("linear", Peer::Torch, |rng, n| {
        layer(Linear::new(rng, 192, 500), n, SEQUENCE, |l, x, _| l.forward(x))
    }),
    ("conv", Peer::Torch, |rng, n| {
        layer(Conv::new(rng, 48, 40, [5, 5]).padding(2), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("conv1d", Peer::Torch, |rng, n| {
        layer(Conv::new(rng, 192, 100, [3]), n, SEQUENCE, |l, x, _| l.forward(x))
    }),
    ("depthwise", Peer::Torch, |rng, n| {
        layer(Conv::grouped(rng, 48, 48, [3, 3], 48), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("conv_transpose", Peer::Torch, |rng, n| {
        layer(ConvTranspose::new(rng, 48, 24, [4, 4]).stride(2), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("max_pool", Peer::Torch, |_, n| {
        layer(Pool::max([3, 3]).stride(2).padding(1), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("average_pool", Peer::Torch, |_, n| {
        layer(Pool::average([2, 2]), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("batch_norm", Peer::Torch, |_, n| {
        layer(BatchNorm::new(48), n, IMAGE, |l, x, mode| l.forward(x, mode))
    }),
    ("group_norm", Peer::Torch, |_, n| {
        layer(GroupNorm::new(6, 48), n, IMAGE, |l, x, _| l.forward(x))
    }),
    ("layer_norm", Peer::Torch, |_, n| {
        layer(LayerNorm::new(192), n, SEQUENCE, |l, x, _| l.forward(x))
    }),
    ("rms_norm", Peer::Torch, |_, n| layer(RmsNorm::new(192), n, SEQUENCE, |l, x, _| l.forward(x))),
    ("embedding", Peer::Torch, |rng, n| {
        layer(Embedding::new(rng, 5000, 192), n, &[100], |l, x, _| {
            l.forward(&(x * 5000).cast(DType::I32))
        })
    }),
    ("dropout", Peer::Torch, |_, n| {
        layer(Dropout::new(0.1), n, SEQUENCE, |l, x, mode| l.forward(x, mode))
    }),
    ("gelu", Peer::Torch, |_, n| layer((), n, SEQUENCE, |(), x, _| x.gelu())),
    ("attention", Peer::Torch, |rng, n| {
        layer(Attention::new(rng, 192, 6), n, SEQUENCE, |l, x, mode| {
            l.forward(x, &Mask::all(), None, mode)
        })
    }),
    ("block", Peer::Torch, |rng, n| block(rng, n, DType::F32)),
    ("block_bf16", Peer::Torch, |rng, n| block(rng, n, DType::Bf16)),
    ("lstm", Peer::Torch, |rng, n| layer(Lstm::new(rng, 192, 128), n, SEQUENCE, recurrent)),
    ("gru", Peer::Torch, |rng, n| layer(Gru::new(rng, 192, 128), n, SEQUENCE, recurrent)),
    ("sgd", Peer::Jax, |rng, n| optimizer(rng, n, sgd(1e-3).momentum(0.9))),
    ("adamw", Peer::Jax, |rng, n| optimizer(rng, n, adamw(1e-3))),
    ("rmsprop", Peer::Jax, |rng, n| optimizer(rng, n, optim::rmsprop(1e-3))),
    ("adagrad", Peer::Jax, |rng, n| optimizer(rng, n, optim::adagrad(1e-3))),
    ("adafactor", Peer::Jax, |rng, n| optimizer(rng, n, optim::adafactor(1e-3))),
    ("lion", Peer::Jax, |rng, n| optimizer(rng, n, optim::lion(1e-3))),
    ("lamb", Peer::Jax, |rng, n| optimizer(rng, n, optim::lamb(1e-3))),
    ("muon", Peer::Jax, |rng, n| optimizer(rng, n, optim::muon(1e-3, Select::matrices()))),
    ("transfer", Peer::Jax, transfer),
    ("loader", Peer::Torch, loader),
    ("save", Peer::Torch, |rng, n| weights(rng, n, false)),
    ("load", Peer::Torch, |rng, n| weights(rng, n, true)),
];

/// The gradients of a layer's parameters and of its input, in training.
fn layer<L: Tree>(
    layer: L,
    batch: usize,
    example: &[usize],
    forward: fn(&L, &Tensor, &mut Mode) -> Tensor,
) -> gradlo::Result<Step> {
    let dtype = layer.named_params().first().map_or(DType::F32, |(_, param)| param.dtype());
    let x = Param::new(Rng::new(1).uniform([&[batch], example].concat()).cast(dtype));
    let step = jit(move |all: &mut (L, Param), rng: &mut Rng| {
        Mode::train(all, rng, |all, mode| {
            let (y, pullback) = vjp(all, |(layer, x)| forward(layer, x, mode));
            pullback.call(&y)
        })
    });
    let (mut all, mut rng) = ((layer, x), Rng::new(2));
    Ok(Box::new(move || step.call(&mut all, &mut rng)?.wait()))
}

fn block(rng: &mut Rng, batch: usize, dtype: DType) -> gradlo::Result<Step> {
    let (attention, mlp) =
        (Attention::new(rng, 192, 6), FeedForward::new(rng, 192, 768, Activation::Gelu));
    let block = TransformerBlock::new(attention, mlp, || LayerNorm::new(192)).cast_params(dtype);
    layer(block, batch, SEQUENCE, |block, x, mode| block.forward(x, &Mask::all(), None, mode))
}

fn recurrent(cell: &impl Recurrent, x: &Tensor, _: &mut Mode) -> Tensor {
    cell.forward(x, None, &mut cell.zero_state(x.shape()[0]))
}

/// Twelve matrices of 16 rows for each of the batch.
fn matrices(rng: &mut Rng, batch: usize) -> Vec<Param> {
    (0..12).map(|_| Param::new(rng.uniform([16 * batch, 256]))).collect()
}

fn optimizer(rng: &mut Rng, batch: usize, rule: Rule) -> gradlo::Result<Step> {
    let (params, gradients) = (matrices(rng, batch), matrices(rng, batch));
    let mut state = (Optimizer::new(&params, rule), params);
    let step = jit(
        |(optimizer, params): &mut (Optimizer<Vec<Param>>, Vec<Param>), gradients: &Vec<Param>| {
            optimizer.update(params, gradients)
        },
    );
    Ok(Box::new(move || step.call(&mut state, &gradients).and_then(|()| state.wait())))
}

/// From a slice to the device, through a negation, and into a vector.
fn transfer(_: &mut Rng, batch: usize) -> gradlo::Result<Step> {
    let (values, negate) = (vec![1.0f32; batch << 16], jit(|x: Tensor| -x));
    Ok(Box::new(move || {
        negate.call(Tensor::from_slice(&values, [values.len()]))?.to_vec::<f32>().map(drop)
    }))
}

/// A shuffled epoch of 6,400 examples that are in memory.
fn loader(rng: &mut Rng, batch: usize) -> gradlo::Result<Step> {
    let rows = Rows::new((rng.uniform([6400, 784]), rng.integers([6400], 0..10)))?;
    let loader = Loader::new(rows, 8 * batch).shuffle(0);
    Ok(Box::new(move || loader.epoch(0).try_for_each(|batch| batch.map(drop))))
}

fn weights(rng: &mut Rng, batch: usize, loads: bool) -> gradlo::Result<Step> {
    let (mut params, folder) =
        (matrices(rng, 8 * batch), tempfile::tempdir().expect("a temporary folder"));
    let path = move || folder.path().join("weights.safetensors");
    Weights::of(&params)?.save(path())?;
    Ok(Box::new(move || match loads {
        true => Weights::open(path())?.load_into(&mut params),
        false => Weights::of(&params)?.save(path()),
    }))
}
