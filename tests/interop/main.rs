//! gradlo beside `transformers`, `timm`, `safetensors` and TensorBoard themselves, and on real
//! models from the hub. `tests/interop/run` sets them up, and runs these tests.

#[allow(dead_code)]
#[path = "../api/common.rs"]
mod common;
mod interop;
#[path = "../api/panics.rs"]
mod panics;
