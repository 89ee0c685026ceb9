//! Squares the numbers 0 to 7, each on a device of its own.

use clap::Parser;
use gradlo::prelude::*;

/// Squares the numbers 0 to 7, each on a device of its own.
#[derive(Parser)]
struct Args {
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    host_devices: Option<usize>,
}

fn main() -> gradlo::Result<()> {
    gradlo::init(Options::default().host_device_count(Args::parse().host_devices))?;
    let square = pmap(|x: Tensor| &x * &x);
    println!("{:?}", square.call(Tensor::arange(8))?.to_vec::<i32>()?);
    Ok(())
}
