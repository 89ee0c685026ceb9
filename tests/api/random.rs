//! Random numbers against JAX's.

use gradlo::prelude::*;

use crate::common::{JAX, assert_close, mesh, numbers, values};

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
