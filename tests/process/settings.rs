//! Where the number of devices and XLA's flags come from.

use gradlo::prelude::*;

use crate::child::{Outcome, child, count_devices};

const COUNT: &str = "GRADLO_HOST_DEVICE_COUNT";
const EIGHT: &str = "--xla_cpu_enable_fast_math=false --xla_force_host_platform_device_count=8";

#[test]
fn the_environment_sets_the_count() {
    let count = child(count_devices);
    assert_eq!(count().env(COUNT, "").succeeds(), "1");
    assert_eq!(count().env(COUNT, "32").succeeds(), "32");
    assert_eq!(count().env("XLA_FLAGS", EIGHT).succeeds(), "8");
    assert_eq!(count().env("XLA_FLAGS", EIGHT).env(COUNT, " 3 ").succeeds(), "3");
}

#[test]
fn the_option_wins_over_the_environment() {
    let count = child(|| {
        gradlo::init(Options::default().host_device_count(2)).and_then(|_| count_devices())
    });
    assert_eq!(count().env("XLA_FLAGS", EIGHT).env(COUNT, "3").succeeds(), "2");
}

#[test]
fn asking_after_an_implicit_start_is_an_error() {
    let late = child(|| {
        (Tensor::from(1) + 1).wait()?;
        gradlo::init(Options::default().host_device_count(8)).map(drop)
    });
    late().says(1, &["too late to ask for 8 host devices", "with 1 on the cpu platform"]);
}

#[test]
fn wrong_settings_are_named() {
    let count = child(count_devices);
    for wrong in ["0", "-1", "eight", "100000"] {
        count().env(COUNT, wrong).says(1, &[COUNT, wrong, "1 to 256"]);
    }
    count()
        .env("XLA_FLAGS", "--xla_force_host_platform_device_count")
        .says(1, &["XLA_FLAGS", "1 to 256"]);
    count().env("XLA_FLAGS", "--xla_force_host_platform_device_count 8").says(1, &["--name=value"]);
    count().env("XLA_FLAGS", "--xla_no_such_flag=1").says(1, &["xla_no_such_flag", "XLA_FLAGS"]);
    count().env("GRADLO_KERNELS", "maybe").says(1, &["GRADLO_KERNELS", "0 or 1"]);
}

#[test]
fn the_plain_lowering_draws_the_same_bits_as_the_kernel() {
    let draw = child(|| {
        let draw = jit(|rng: &mut Rng| rng.split().uniform([50]));
        let rng = &mut Rng::new(u64::MAX - 5);
        println!("{} {}", draw.stablehlo(rng)?.contains("custom_call"), draw.call(rng)?);
        Ok(())
    });
    let (kernel, plain) = (
        draw().env("GRADLO_KERNELS", "1").succeeds(),
        draw().env("GRADLO_KERNELS", "0").succeeds(),
    );
    assert_eq!(kernel.strip_prefix("true [0.").unwrap(), plain.strip_prefix("false [0.").unwrap());
}
