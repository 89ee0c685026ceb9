//! Times gradlo's workloads, alone or beside JAX and PyTorch.

mod chart;
mod compare;
mod loading;
mod networks;
mod operations;
mod peers;
mod pieces;
mod report;
mod workloads;

use std::io::Write;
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
    /// Say where the time of a workload's steps goes
    Profile {
        workload: workloads::Workload,
        #[command(flatten)]
        sizes: workloads::Sizes,
        /// Also write a trace for Perfetto
        #[arg(long)]
        trace: Option<std::path::PathBuf>,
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
        Command::Profile { workload, sizes, trace } => {
            let (mut step, _) = workload.prepare(&sizes)?;
            (0..2).try_for_each(|_| step())?;
            let (steps, profile) = gradlo::profile(|| (0..10).try_for_each(|_| step()));
            writeln!(std::io::stdout(), "Ten steps:\n{profile}")?;
            Ok(steps.and_then(|()| trace.map_or(Ok(()), |path| profile.save_trace(path)))?)
        }
        Command::Compare(comparison) => comparison.run(),
        Command::Loading(loading) => Ok(loading.run()?),
    }
}
