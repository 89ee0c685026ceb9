//! Each layer's kernels in f32 against the definition, which is what runs in f64.

use gradlo::nn::{Attention, BatchNorm, GroupNorm, LayerNorm, Mask, RmsNorm, attention};
use gradlo::prelude::*;
use gradlo::{ConvOptions, Padding};
use proptest::prelude::{Strategy, proptest};
use proptest::test_runner::{Config, RngSeed};

use crate::common::{assert_trees_close, values, wave};

type Function<'a> = &'a (dyn Fn(&[Tensor]) -> Tensor + Sync);

/// The value, and the gradient for a cotangent that differs from element to element.
fn with_gradient(function: Function, inputs: &Vec<Tensor>) -> Vec<Tensor> {
    let (y, pullback) = vjp(inputs, |inputs| function(inputs));
    let gradient = pullback.call(&wave(y.shape(), 1, DType::F32).cast(y.dtype()));
    [vec![y], gradient].concat()
}

fn cast<T: Tree>(tree: &T, dtype: DType) -> T {
    tree.map_tensors(|x| x.cast(dtype))
}

fn normal(shapes: &[&[usize]]) -> Vec<Tensor> {
    let rng = &mut Rng::new(shapes[0].iter().sum::<usize>() as u64);
    shapes.iter().map(|shape| rng.normal(shape)).collect()
}

/// Checks the kernels that are named, with finite inputs and then with one NaN or infinity in each
/// of the first `poisoned`. What is finite in the definition must be the same. What is not must not
/// be finite either, or only some of it if the kernel `skips` terms that the definition multiplies
/// by zero.
#[track_caller]
fn check(
    kernels: &[&str],
    shapes: &[&[usize]],
    (poisoned, skips): (usize, bool),
    function: Function,
) {
    let (both, clean) =
        (jit(|inputs: &Vec<Tensor>| with_gradient(function, inputs)), normal(shapes));
    let [single, double] =
        [DType::F32, DType::F64].map(|dtype| both.stablehlo(&cast(&clean, dtype)).unwrap());
    for kernel in kernels.iter().map(|name| format!("kernel = \"{name}\"")) {
        assert!(single.contains(&kernel) && !double.contains(&kernel), "{shapes:?}: {kernel}");
    }
    let specials = (0..poisoned)
        .flat_map(|at| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|x| Some((at, x))));
    for special in std::iter::once(None).chain(specials) {
        let mut inputs = clean.clone();
        if let Some((at, value)) = special {
            let mut all = inputs[at].to_vec::<f32>().unwrap();
            all[inputs[at].size() * 5 / 7] = value;
            inputs[at] = Tensor::from_vec(all, shapes[at]);
        }
        let [found, again, expected] = [DType::F32, DType::F32, DType::F64]
            .map(|dtype| both.call(&cast(&inputs, dtype)).unwrap());
        for (index, expected) in expected.iter().map(values).enumerate() {
            let (found, again) = (values(&found[index]), values(&again[index]));
            let what = format!("{kernels:?} of {shapes:?} with {special:?}, result {index}");
            assert!(
                found.iter().zip(again).all(|(a, b)| a.to_bits() == b.to_bits()),
                "{what}: two runs differ"
            );
            let is_finite = |all: &[f64]| all.iter().all(|x| x.is_finite());
            assert_eq!(is_finite(&found), is_finite(&expected), "{what}");
            let largest =
                expected.iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most));
            for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
                let agrees = match expected.is_finite() {
                    true => (found - expected).abs() <= 1e-5 * largest,
                    false => skips || !found.is_finite(),
                };
                assert!(agrees, "{what}: {found} at {at}, not {expected}");
            }
        }
    }
}

fn odd(range: std::ops::Range<usize>) -> impl Strategy<Value = usize> {
    range.prop_map(|size| size | 1)
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::with_cases(2)
    })]

    #[test]
    fn rows(rows in odd(130..300), width in odd(64..200)) {
        let (x, exact): (&[usize], _) = (&[rows, width], (1, false));
        let labels = Tensor::from_vec((0..rows).map(|row| (row * row % width) as i32).collect(), [rows]);
        check(&["softmax", "softmax, gradient"], &[x], exact, &|x| (&x[0] * 9).softmax(-1));
        check(&["log_softmax", "log_softmax, gradient"], &[x], exact, &|x| x[0].log_softmax(-1));
        check(&["cross_entropy", "cross_entropy, gradient"], &[x], exact, &|x| cross_entropy(&x[0], &labels));
        check(&["gelu_tanh", "silu, gradient"], &[x], exact, &|x| (&x[0] * 4).gelu_tanh() + (&x[0] * 9).silu());
        check(&["mean and variance", "sum"], &[x], exact, &|x| x[0].var_along(-1) + x[0].sum());
        check(&["add to rows"], &[x], exact, &|x| x[0].take(&labels.minimum(rows - 1), 0).square());
    }

    #[test]
    fn norms(batch in 2..5usize, places in odd(70..150), groups in odd(5..11)) {
        let width = 7 * groups;
        let shapes: &[&[usize]] = &[&[batch, places, width], &[width], &[width]];
        let param = |x: &Tensor| Param::new(x.clone());
        check(&["LayerNorm", "LayerNorm, gradient", "RmsNorm, gradient"], shapes, (2, false), &|x| {
            let (mut layer, mut rms) = (LayerNorm::new(width), RmsNorm::new(width));
            (layer.weight, layer.bias, rms.weight) = (param(&x[1]), Some(param(&x[2])), param(&x[2]));
            layer.forward(&(&x[0] + 3)) + rms.forward(&x[0])
        });
        check(&["mean and variance", "rescaling, gradient"], shapes, (1, false), &|x| {
            let (mut group, mut layer) = (GroupNorm::new(groups, width), BatchNorm::new(width));
            (layer.weight, layer.bias, group.weight) = (param(&x[1]), param(&x[2]), param(&x[2]));
            Mode::train(&mut layer, &mut Rng::new(0), |layer, mode| layer.forward(&(&x[0] + 3), mode)) + group.forward(&x[0])
        });
    }

    #[test]
    fn images(tall in odd(9..20), wide in 9..20usize, inputs in odd(16..40), outputs in odd(16..70)) {
        let x: &[usize] = &[3, tall, wide, inputs];
        let names = ["conv + bias", "conv, to the input", "conv, to the weights"];
        for stride in [1, 2] {
            let options = ConvOptions::default().stride(stride).padding([(1, 2), (0, 1)]);
            check(&names, &[x, &[3, 3, inputs, outputs], &[outputs]], (1, stride > 1), &|x| x[0].conv(&x[1], &options) + &x[2]);
        }
        check(&["window_max", "window_max, gradient + gate", "window_sum", "window_sum, gradient"], &[x], (1, false), &|x| {
            let (window, strides) = ([1, 3, 2, 1], [1, 2, 2, 1]);
            x[0].relu().window_max(window, strides, Padding::Valid) + (&x[0] * 2).window_sum(window, strides, Padding::Valid)
        });
        // The first windows of the last padding hold nothing else.
        for padding in [[(0, 0), (1, 1), (1, 1), (0, 0)], [(1, 0), (0, 2), (4, 1), (0, 0)]] {
            check(&["window_max", "window_max, gradient + sum", "window_sum", "window_sum, gradient"], &[x], (1, false), &|x| {
                let (window, strides) = ([1, 3, 3, 1], [1, 2, 1, 1]);
                let largest = x[0].window_max(window, strides, padding);
                largest.equal(f32::NEG_INFINITY).select(0, &largest) + x[0].window_sum(window, strides, padding)
            });
        }
    }

    #[test]
    fn attention_under_each_mask(queries in odd(65..200), keys in odd(150..300), size in odd(3..70)) {
        let names = ["attention", "attention, gradient"];
        let (q, own): (&[usize], &[usize]) = (&[2, 6, queries, size], &[2, 2, queries, size]);
        check(&names, &[q, own, own], (3, true), &|x| attention(&x[0], &x[1], &x[2], &Mask::causal()));
        let (q, k, v): (&[usize], &[usize], &[usize]) = (&[2, 2, queries, size], &[2, 2, keys, size], &[2, 2, keys, 20]);
        check(&names, &[q, k, v], (3, true), &|x| attention(&x[0], &x[1], &x[2], &Mask::all()));
        // The first query sees no key.
        let pairs = wave(&[queries, keys], 0, DType::F32).greater(0) & Tensor::arange(queries).greater(0).expand_dims(-1);
        let mask = Mask::all().pairs(&pairs).keys(&wave(&[2, keys], 3, DType::F32).greater(-0.5));
        let mask = mask.bias(&wave(&[2, 1, keys], 2, DType::F32));
        check(&names, &[q, k, v], (1, true), &|x| attention(&x[0], &x[1], &x[2], &mask));
    }
}

#[test]
fn attention_with_dropout_and_with_a_cache() {
    let layer = Attention::grouped(&mut Rng::new(0), 24, 4, 2, 10).dropout(0.3);
    check(&["attention", "attention, gradient"], &[&[2, 70, 24]], (0, false), &|x| {
        Mode::train(&mut layer.cast_params(x[0].dtype()), &mut Rng::new(1), |layer, mode| {
            layer.forward(&x[0], &Mask::causal(), None, mode)
        })
    });
    for mask in [Mask::causal(), Mask::all()] {
        check(
            &["attention", "attention, gradient"],
            &[&[2, 37, 24], &[2, 41, 24]],
            (0, false),
            &|x| {
                let layer = layer.cast_params(x[0].dtype());
                let mut cache = layer.cache(2, 100);
                Tensor::concat(
                    Vec::from_iter(
                        x.iter()
                            .map(|x| layer.forward(x, &mask, Some(&mut cache), &mut Mode::eval())),
                    ),
                    1,
                )
            },
        );
    }
}

#[test]
fn kernels_stay_under_vmap_and_keep_second_derivatives() {
    let mask = Mask::causal().keys(&Tensor::arange(19).less(15).expand_dims(0));
    let loss = |x: &Tensor| {
        let y = attention(x, &x.sin(), &x.softmax(-1), &mask);
        cross_entropy(&y, &Tensor::full([1, 2, 19], 3)).sum() + y.var_along(-1).sum()
    };
    let each = jit(|x: &Tensor| vmap(x, |x| grad(x, loss)));
    let second = jit(|x: &Tensor| {
        [jvp(x, x, |x| grad(x, loss)).1, grad(x, |x| grad(x, loss).square().sum())]
    });
    let x = Rng::new(0).normal([3, 1, 2, 19, 9]);
    let program = each.stablehlo(&x).unwrap();
    assert!(program.contains("attention, gradient") && !program.contains("dot_general"));
    let [single, double] = [DType::F32, DType::F64].map(|dtype| {
        cast(
            &(each.call(&x.cast(dtype)).unwrap(), second.call(&x.slice(0).cast(dtype)).unwrap()),
            DType::F64,
        )
    });
    assert_trees_close(&single, &double, 2e-5, "derivatives");
}

#[test]
fn kernels_need_no_more_memory_than_the_plain_lowering() {
    let distances = jit(|x: &Tensor| (x.expand_dims(0) - x.expand_dims(1)).square().sum_along(-1));
    let add = jit(|table: &mut Tensor, at: &Tensor| *table = table.at(at).add(1));
    let mut table = Tensor::zeros([1 << 11, 32]);
    assert!(distances.compile(&table).unwrap().temporary_bytes < 1 << 20);
    assert!(add.compile(&mut table, &Tensor::new([3, 5])).unwrap().temporary_bytes < 1 << 12);
}

#[test]
fn a_bias_that_broadcasts_and_an_empty_image_keep_their_meaning() {
    let mut layer = LayerNorm::new(2).epsilon(0.0);
    layer.bias = Some(Param::new(Tensor::new([5f32])));
    assert_eq!(values(&layer.forward(&Tensor::new([3f32, 7.0]))), [4.0, 6.0]);
    let gradient =
        grad(&GroupNorm::new(1, 2), |layer| layer.forward(&Tensor::zeros([2, 0, 2])).sum());
    assert_eq!(values(&gradient.weight), [0.0; 2]);
}

#[test]
fn the_memory_of_attention_grows_with_the_length() {
    let gradient =
        jit(|x: &Tensor| grad(x, |x| attention(x, x, x, &Mask::causal()).square().sum()));
    let [short, long] = [1 << 10, 1 << 14]
        .map(|len| gradient.compile(&Tensor::zeros([1, 2, len, 32])).unwrap().temporary_bytes);
    assert!(short > 0 && long <= 17 * short, "{short} and {long} bytes");
}
