//! Times gradlo's workloads, alone or beside JAX and PyTorch.

mod compare;
mod peers;
mod report;
mod workloads;

use clap::Parser;

/// Times gradlo's workloads, alone or beside JAX and PyTorch.
#[derive(Parser)]
enum Command {
    /// Time one workload, and print a line of JSON
    Time {
        workload: workloads::Workload,
        #[command(flatten)]
        sizes: workloads::Sizes,
    },
    /// Set up the peers, run them in turn with gradlo, and print the ratios
    Compare(compare::Comparison),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Time { workload, sizes } => {
            let report = report::Report::measure(workload.prepare(&sizes)?, sizes.seconds)?;
            println!("{}", serde_json::to_string(&report)?);
            Ok(())
        }
        Command::Compare(comparison) => comparison.run(),
    }
}
