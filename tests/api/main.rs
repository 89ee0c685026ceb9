//! The public API, on 8 virtual devices. One binary, so that the plugin starts once.

mod autodiff;
mod collectives;
mod common;
mod concurrency;
mod control_flow;
mod custom;
mod custom_kernels;
mod debugging;
mod indexing;
mod jit;
mod kernels;
mod layer_kernels;
mod manual;
mod mistakes;
mod models;
mod optim;
mod panics;
mod parallel;
mod parallel_gradients;
mod programs;
mod random;
mod shard_map;
mod shared_updates;
mod tensor;
mod trees;
mod vmap;

gradlo::test_devices!(8);
