//! Times gradlo's workloads, alone or beside JAX and PyTorch.

mod compare;
mod loading;
mod networks;
mod operations;
mod peers;
mod report;
mod workloads;

use std::process::ExitCode;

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
    /// Time an epoch of MNIST beside its bare steps
    Loading(loading::Loading),
}

fn main() -> ExitCode {
    let result = run(Command::parse()).inspect_err(|error| eprintln!("Error: {error:#}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Time { workload, sizes } => {
            let report = report::Report::measure(workload.prepare(&sizes)?, &sizes)?;
            println!("{}", serde_json::to_string(&report)?);
            Ok(())
        }
        Command::Compare(comparison) => comparison.run(),
        Command::Loading(loading) => Ok(loading.run()?),
    }
}
