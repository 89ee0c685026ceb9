//! Random numbers against JAX's.

use gradlo::prelude::*;

use crate::common::{JAX, assert_close, assert_panics, mesh, numbers, values, wave};

fn exact(list: &serde_json::Value) -> Vec<f32> {
    numbers(list).into_iter().map(|value| value as f32).collect()
}

#[test]
fn draws_equal_those_of_jax() {
    let draw = |rng: &mut Rng| (rng.uniform([3, 7]), rng.normal([21]));
    let on_devices = replicate(&mesh(8), |rng: &mut Rng| rng.uniform([1]));
    for (case, compiled) in
        JAX["random"].as_array().unwrap().iter().flat_map(|case| [(case, false), (case, true)])
    {
        let rng = &mut Rng::new(case["seed"].as_u64().unwrap());
        let (uniform, normal) = if compiled { jit(draw).call(rng).unwrap() } else { draw(rng) };
        assert_eq!(uniform.to_vec::<f32>().unwrap(), exact(&case["uniform"]));
        assert_close(&values(&normal), &numbers(&case["normal"]), 1e-6, "normal");
        assert_eq!(
            on_devices.call(rng).unwrap().to_vec::<f32>().unwrap(),
            exact(&case["on_devices"])
        );
    }
    assert_eq!(
        Rng::new(3).uniform([300_001]).to_vec::<f32>().unwrap()[299_998..],
        exact(&JAX["random far"])
    );
}

#[test]
fn every_sampler_equals_that_of_jax() {
    let draw = |rng: &mut Rng| {
        let three = Tensor::arange(3);
        [
            ("bits", rng.bits([2, 5])),
            ("truncated_normal", rng.truncated_normal([9], -0.5..2.0)),
            ("bernoulli", rng.bernoulli([20], 0.3)),
            ("integers", rng.integers([12], -7..1000)),
            ("categorical", rng.categorical(&wave(&[6, 4], 0, DType::F32))),
            ("permutation", rng.permutation(2000).slice(..10)),
            ("split", rng.split().uniform([2])),
            ("vmap", vmap((&mut *rng, &three), |(rng, _)| rng.uniform([2]))),
            ("scan", scan(rng, &three, |rng, _| rng.uniform([2]))),
        ]
        .map(|(name, drawn)| (name.to_string(), drawn))
    };
    let start = || Rng::new(11).fold_in(5);
    let compiled = jit(draw).call(&mut start()).unwrap();
    for (name, drawn) in draw(&mut start()).into_iter().chain(compiled) {
        let expected = &JAX["samplers"][&name];
        match &*name {
            "truncated_normal" => assert_close(&values(&drawn), &numbers(expected), 1e-6, &name),
            "bits" => assert_eq!(values(&drawn), numbers(expected)),
            _ => assert_eq!(
                drawn.cast(DType::F32).to_vec::<f32>().unwrap(),
                exact(expected),
                "{name}"
            ),
        }
    }
}

#[test]
fn samplers_keep_to_their_ranges() {
    let rng = &mut Rng::new(0);
    let wide = rng.integers([4000], i32::MIN..i32::MAX / 2);
    let share = values(&wide.less(i32::MIN / 2).mean())[0];
    assert!((share - 1.0 / 3.0).abs() < 0.03 && values(&wide.max())[0] < 2f64.powi(30), "{share}");
    let tail = values(&rng.truncated_normal([4000], 2.0..f32::INFINITY));
    assert!(tail.iter().all(|x| (2.0..6.0).contains(x)));
    let masked = Tensor::new([f32::NEG_INFINITY, 0.0]).broadcast_to([500, 2]);
    assert_eq!(values(&rng.categorical(&masked)), [1.0; 500]);
    assert_eq!(values(&rng.permutation(50).sort(0)), values(&Tensor::arange(50)));

    let before = rng.clone();
    assert_panics("bernoulli: 1.5 is not a probability", || rng.bernoulli([2], 1.5));
    assert_eq!(values(&rng.bits([2])), values(&before.clone().bits([2])));
}

#[test]
fn devices_and_steps_draw_apart_unless_the_draw_is_shared() {
    let step = pmap(|rng: &mut Rng, _: Tensor| (rng.split().uniform([]), rng.shared().uniform([])));
    let (rng, mut seen) = (&mut Rng::new(0), Vec::new());
    for _ in 0..2 {
        let (own, shared) = step.call(rng, Tensor::arange(8)).unwrap();
        assert_eq!(values(&shared), [values(&shared)[0]; 8]);
        seen.extend(values(&own).into_iter().chain([values(&shared)[0]]));
    }
    seen.sort_by(f64::total_cmp);
    seen.dedup();
    assert_eq!(seen.len(), 18);
}

#[test]
fn a_linear_layer_starts_lecun_normal() {
    let layer = Linear::new(&mut Rng::new(0), 400, 250);
    let weights = values(&layer.weight);
    let moment =
        |power| weights.iter().map(|weight| (weight * 20.0).powi(power)).sum::<f64>() / 1e5;
    assert_close(&[1, 2, 4].map(moment), &[0.0, 1.0, 3.0], 0.02, "moments");
    assert_eq!(values(&layer.bias.unwrap()), [0.0; 250]);
}
