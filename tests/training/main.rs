//! Layers, optimizers, weights, checkpoints and models, on 8 virtual devices or on the platform
//! that `GRADLO_PLATFORM` names. The name of a test that needs several devices starts with
//! `across_devices`.

mod checkpoints;
#[allow(dead_code)]
#[path = "../api/common.rs"]
mod common;
mod fine_tuning;
mod layers;
mod mistakes;
mod mode;
mod models;
mod monitoring;
mod optimizers;
#[path = "../api/panics.rs"]
mod panics;
mod weights;

gradlo::test_devices!(8);

fn reference(name: &str) -> std::path::PathBuf {
    std::path::Path::new("tests/references").join(name)
}

/// Written by `references/layers.py`.
fn pytorch(name: &str) -> gradlo::Weights {
    gradlo::Weights::open(reference("layers.safetensors")).unwrap().within(name)
}
