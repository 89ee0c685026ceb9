//! `gradlo devices`.

use std::io::Write;

use gradlo_core::{Collectives, Options, Tensor};

#[derive(clap::Args)]
pub struct Devices {
    /// Emulate this many devices on the CPU
    #[arg(long, value_name = "N")]
    host_devices: Option<usize>,
    /// Also add up a 1 from every device of every process
    #[arg(long)]
    psum: bool,
}

impl Devices {
    pub fn run(self) -> anyhow::Result<()> {
        let runtime = gradlo_core::init(Options::default().host_device_count(self.host_devices))?;
        let (all, local, mut out) = (runtime.devices(), runtime.local_devices(), std::io::stdout());
        let (index, count) = (runtime.process_index(), runtime.process_count());
        writeln!(out, "process {index} of {count}, with {} of {} devices", local.len(), all.len())?;
        if !runtime.gpus().is_empty() {
            writeln!(out, "GPU ordinals: {:?}", runtime.gpus())?;
        }
        for device in &all {
            let owner = if device.is_local() { " (this one)" } else { "" };
            writeln!(
                out,
                "{device:?}  {}  process {}{owner}",
                device.kind(),
                device.process_index()
            )?;
        }
        if self.psum {
            let sum = gradlo_distributed::pmap(|one: Tensor| one.psum());
            let sums = sum.call(Tensor::full([local.len()], 1))?.to_vec::<i32>()?;
            anyhow::ensure!(
                sums.iter().all(|&sum| sum as usize == all.len()),
                "the psum of 1 on {} devices gave {sums:?}",
                all.len()
            );
            writeln!(out, "the psum of 1 is {}", all.len())?;
        }
        Ok(())
    }
}
