//! The public API, on 8 virtual devices. One binary, so that the plugin starts once.

mod autodiff;
mod common;
mod jit;
mod kernels;
mod mistakes;
mod ops;
mod optim;
mod parallel;
mod parallel_gradients;
mod random;
mod tensor;
mod trees;

gradlo::test_devices!(8);
