//! What the tests share: stored references, comparisons, and a small model.

use std::panic::Location;
use std::sync::LazyLock;

use gradlo::prelude::*;
use serde_json::Value;

/// Written by `references/generate.py`.
pub static JAX: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../references/jax.json")).unwrap());

pub fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

pub fn mesh(devices: usize) -> Mesh {
    Mesh::new(&gradlo::devices().unwrap()[..devices], &[(Mesh::DATA, devices)]).unwrap()
}

/// The inputs that the references were made with.
pub fn wave(shape: &[usize], phase: usize, dtype: DType) -> Tensor {
    let values = (0..shape.iter().product())
        .map(|at: usize| (1.7 * at as f64 + 0.9 * phase as f64 + 0.3).sin());
    match dtype {
        DType::F64 => Tensor::from_vec(values.collect(), shape),
        _ => Tensor::from_vec(values.map(|value| value as f32).collect(), shape),
    }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    match tensor.dtype() {
        DType::F32 => tensor.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect(),
        DType::I32 => tensor.to_vec::<i32>().unwrap().into_iter().map(f64::from).collect(),
        _ => tensor.cast(DType::F64).to_vec().unwrap(),
    }
}

/// The tolerance is relative to the largest expected value. NaN is close to nothing.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}: the sizes differ");
    let allowed = tolerance * expected.iter().fold(1e-3, |largest, value| value.abs().max(largest));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= allowed, "{what}: {found} at {at}, not {expected}");
    }
}

#[track_caller]
pub fn assert_trees_close<T: Tree>(found: &T, expected: &T, tolerance: f64, what: &str) {
    let (found, expected) = (found.named_tensors(), expected.named_tensors());
    assert_eq!(found.len(), expected.len());
    for ((path, found), (_, expected)) in found.iter().zip(expected) {
        assert_eq!(
            (found.shape(), found.dtype()),
            (expected.shape(), expected.dtype()),
            "{what}, {path}"
        );
        assert_close(&values(found), &values(expected), tolerance, &format!("{what}, {path}"));
    }
}

#[track_caller]
pub fn assert_error<T>(result: gradlo::Result<T>, parts: &[&str]) {
    let message = result.err().expect("there was no error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks some of {parts:?}");
}

/// Checks that `body` panics with `message` in its text, and blames the caller's file.
#[track_caller]
pub fn assert_panics<T>(message: &str, body: impl FnOnce() -> T) {
    let (text, place) = crate::panics::caught(body).err().expect("there was no panic");
    assert!(text.contains(message), "{text:?} lacks {message:?}");
    assert!(place.starts_with(Location::caller().file()), "{text} blames {place}");
}

#[derive(Clone, Tree)]
pub struct Mlp {
    pub hidden: Linear,
    pub output: Linear,
}

impl Mlp {
    pub fn new(inputs: usize, width: usize, classes: usize) -> Self {
        let mut rng = Rng::new(1);
        let mut layer = |m, n| {
            let weight = gradlo::nn::Init::LecunNormal.draw(&mut rng, [m, n]);
            Linear::from_weights(weight, Some(wave(&[n], 2, DType::F32)))
        };
        Self { hidden: layer(inputs, width), output: layer(width, classes) }
    }

    pub fn losses(&self, batch: &Batch) -> Tensor {
        cross_entropy(
            &self.output.forward(&self.hidden.forward(&batch.images).relu()),
            &batch.labels,
        )
    }
}

pub fn batch(rows: usize, inputs: usize, classes: usize) -> Batch {
    let labels = (0..rows).map(|row| (row * row % classes) as i32).collect();
    Batch { images: Rng::new(2).normal([rows, inputs]), labels: Tensor::from_vec(labels, [rows]) }
}
