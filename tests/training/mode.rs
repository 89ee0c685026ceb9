//! Training mode: batch norm and dropout on several devices, and in several networks.

use gradlo::nn::{BatchNorm, Conv, CrossEntropy, Dropout, binary_cross_entropy_with_logits};
use gradlo::prelude::*;

use crate::common::{assert_panics, assert_trees_close, mesh, values};
use crate::pytorch;

#[derive(Tree)]
struct Net {
    first: Linear,
    norm: BatchNorm,
    last: Linear,
}

impl Net {
    fn new(rng: &mut Rng, [inputs, width, outputs]: [usize; 3]) -> Self {
        let first = Linear::new(rng, inputs, width).without_bias();
        Self { first, norm: BatchNorm::new(width), last: Linear::new(rng, width, outputs) }
    }

    fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        self.last.forward(&self.norm.forward(&self.first.forward(x), mode).leaky_relu(0.2))
    }
}

#[derive(Tree)]
struct Gan {
    generator: Net,
    critic: Net,
}

type Optimizers = [Optimizer<Net>; 2];

fn gan_step(
    gan: &mut Gan,
    [g_adam, d_adam]: &mut Optimizers,
    noise: Tensor,
    real: Tensor,
) -> Tensor {
    let loss = |logits: Tensor, target: f32| {
        binary_cross_entropy_with_logits(&logits, &logits.full_like(target)).mean()
    };
    let rng = &mut Rng::new(0);
    let (d_loss, grads) = Mode::train(gan, rng, |gan, mode| {
        value_and_grad(&gan.critic, |critic| {
            let of_real = loss(critic.forward(&real, mode), 1.0);
            of_real + loss(critic.forward(&gan.generator.forward(&noise, mode), mode), 0.0)
        })
    });
    d_adam.update(&mut gan.critic, grads.pmean());
    let (g_loss, grads) = Mode::train(gan, rng, |gan, mode| {
        value_and_grad(&gan.generator, |generator| {
            loss(gan.critic.forward(&generator.forward(&noise, mode), mode), 1.0)
        })
    });
    g_adam.update(&mut gan.generator, grads.pmean());
    Tensor::stack([&d_loss, &g_loss], 0).pmean()
}

#[test]
fn across_devices_a_gan_with_batch_norm_in_both_networks_follows_pytorch() {
    let stored = pytorch("gan");
    let [before, after] = ["before", "after"].map(|when| {
        let new = |sizes| Net::new(&mut Rng::new(0), sizes);
        stored
            .clone()
            .within(when)
            .load(|| Gan { generator: new([3, 5, 2]), critic: new([2, 6, 1]) })
            .unwrap()
    });
    let [noises, reals] = ["noises", "reals"].map(|name| stored.get(name).unwrap().unstack(0));
    // No devices stands for eager.
    for devices in [0, 1, 8] {
        let (mut gan, step) = (before.duplicate(), replicate(&mesh(devices.max(1)), gan_step));
        let mut adams = [(&gan.generator, 0.02), (&gan.critic, 0.01)]
            .map(|(net, rate)| Optimizer::new(net, adam(rate).betas(0.5, 0.999).epsilon(1e-3)));
        let take = |(noise, real): (&Tensor, &Tensor)| match devices {
            0 => gan_step(&mut gan, &mut adams, noise.clone(), real.clone()),
            _ => step.call(&mut gan, &mut adams, noise, real).unwrap(),
        };
        let losses: Vec<_> = noises.iter().zip(&reals).map(take).collect();
        assert_trees_close(
            &Tensor::concat(&losses, 0),
            stored.get("losses").unwrap(),
            1e-5,
            "losses",
        );
        assert_trees_close(&gan, &after, 1e-4, &format!("{devices} devices"));
    }
}

#[test]
fn across_devices_batch_norm_trains_to_the_same_weights_on_one_device_and_on_eight() {
    type Model = (Conv, BatchNorm, Net);
    let step = |model: &mut Model, optimizer: &mut Optimizer<Model>, batch: Batch| {
        let grads = Mode::train(model, &mut Rng::new(0), |model, mode| {
            grad(model, |(conv, norm, net)| {
                let x = remat(&mut *mode, |mode| {
                    norm.forward(&conv.forward(&batch.images), mode).relu()
                });
                let loss =
                    CrossEntropy::default().ignore(0).weights(Tensor::new([9.0f32, 1.0, 3.0]));
                loss.mean(&net.forward(&x.mean_along([1, 2]), mode), &batch.labels)
            })
        });
        optimizer.update(model, grads.pmean());
    };
    let new = |rng: &mut Rng| {
        (Conv::new(rng, 2, 4, [3, 3]).without_bias(), BatchNorm::new(4), Net::new(rng, [4, 5, 3]))
    };
    let [one, eight] = [1, 8].map(|devices| {
        let (rng, step) = (&mut Rng::new(0), replicate(&mesh(devices), step));
        let mut model = new(rng);
        let mut optimizer = Optimizer::new(&model, sgd(0.05).momentum(0.9).clip_norm(1.0));
        for _ in 0..20 {
            // Each of 8 devices has one image, and some have no label that counts.
            let batch =
                Batch { images: rng.normal([8, 5, 5, 2]) + 1, labels: rng.integers([8], 0..3) };
            step.call(&mut model, &mut optimizer, batch).unwrap();
        }
        model
    });
    assert_trees_close(&eight, &one, 1e-3, "8 devices");
    assert!(
        values(&one.1.running_mean).iter().all(|&mean| mean != 0.0),
        "remat lost the statistics"
    );
}

#[test]
fn across_devices_dropout_differs_between_devices_and_steps_and_keeps_the_mean() {
    let step = replicate(&mesh(8), |rng: &mut Rng, x: Tensor| {
        Mode::train(&mut Dropout::new(0.25), rng, |dropout, mode| dropout.forward(&x, mode))
    });
    let mut rng = Rng::new(0);
    let all = [(); 3]
        .map(|()| values(&step.call(&mut rng, Tensor::full([8, 500], 3f32)).unwrap()))
        .concat();
    let masks: std::collections::HashSet<Vec<_>> =
        all.chunks(500).map(|row| row.iter().map(|&x| x == 0.0).collect()).collect();
    assert_eq!(masks.len(), 24);
    assert!(all.iter().all(|&x| x == 0.0 || x == 4.0));
    assert!((all.iter().sum::<f64>() / 12_000.0 - 3.0).abs() < 0.06);

    let x = Tensor::ones([4]);
    assert_eq!(values(&Dropout::new(0.9).forward(&x, &mut Mode::eval())), [1.0; 4]);
    let dropped = Mode::train(&mut (), &mut rng, |(), mode| {
        grad(&x, |x| Dropout::new(1.0).forward(x, mode).sum())
    });
    assert_eq!(values(&dropped), [0.0; 4]);
}

#[test]
fn statistics_that_would_be_lost_are_refused() {
    let (mut own, other, x) = (BatchNorm::new(2), BatchNorm::new(2), Tensor::ones([3, 2]));
    let rng = &mut Rng::new(0);
    assert_panics("no part of the model", || {
        Mode::train(&mut own, rng, |_, mode| other.forward(&x, mode))
    });
    assert_panics("replaced its mode", || {
        Mode::train(&mut own, rng, |_, mode| *mode = Mode::eval())
    });
    assert_panics("clones of one Param", || Mode::train(&mut vec![own.clone(); 2], rng, |_, _| ()));
    assert_panics("more than one value", || {
        Mode::train(&mut own, rng, |own, mode| own.forward(&x.slice(..1), mode))
    });
}

#[test]
fn each_batch_norm_keeps_its_own_statistics() {
    let (mut norms, x, rng) =
        ([(); 2].map(|()| BatchNorm::new(1)), Tensor::new([[5.0f32], [15.0]]), &mut Rng::new(0));
    let teacher = norms[0].clone();
    assert_panics("no part of the model", || {
        Mode::train(&mut norms, rng, |_, mode| teacher.forward(&x, mode))
    });
    let compiled = jit(|norm: &BatchNorm, x: Tensor, mode: &mut Mode| norm.forward(&x, mode));
    let mut all = (norms, teacher.independent());
    let grads = Mode::train(&mut all, rng, |([a, b], teacher), mode| {
        compiled.call(a, &x, mode).and(compiled.call(b, &x * 2, mode)).unwrap();
        teacher.forward(&(&x * f32::INFINITY), mode);
        grad(teacher, |teacher| teacher.forward(&(&x * 3), mode).sum())
    });
    assert_eq!(
        [&all.0[0], &all.0[1], &all.1].map(|norm| values(&norm.running_mean)[0]),
        [1.0, 2.0, 3.0]
    );
    // A gradient still has the structure of its model.
    let _ = all.1.zip_tensors(&grads, |a, b| a - b);
}

#[test]
fn across_devices_norms_of_split_channels_give_the_result_of_one_device() {
    type Norms = (BatchNorm, gradlo::nn::LayerNorm);
    let forward = |norms: &mut Norms, x: Tensor| {
        Mode::train(norms, &mut Rng::new(0), |(batch, layer), mode| {
            layer.forward(&batch.forward(&x, mode))
        })
    };
    let grid = Mesh::new(&gradlo::devices().unwrap(), &[("data", 2), ("model", 4)]).unwrap();
    let (rows, x) = (Spec::split(0, "data").and(1, "model"), Rng::new(0).normal([6, 8]));
    let [mut split, mut whole] =
        [(); 2].map(|()| (BatchNorm::new(8), gradlo::nn::LayerNorm::new(8)));
    let y = shard_map(&grid, [Spec::split(0, "model"), rows.clone()], [rows], forward)
        .call(&mut split, &x)
        .unwrap();
    assert_trees_close(&(y, split), &(forward(&mut whole, x), whole), 1e-5, "split");
}
