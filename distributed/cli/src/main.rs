//! The `gradlo` command.

mod devices;
mod doctor;
mod install;
mod launch;

use std::process::ExitCode;

use clap::Parser;

/// Sets up, checks and starts programs that use gradlo.
#[derive(Parser)]
#[command(name = "gradlo", version)]
enum Command {
    /// List the devices that a program would get here
    Devices(devices::Devices),
    /// Install a plugin, or MPICH, into gradlo's cache
    Install(install::Install),
    /// Check the plugins, drivers and locks, run a psum, and say how to mend what fails
    Doctor,
    /// Run a program as a job of several processes
    Launch(launch::Launch),
    /// Run one process of a job for a launcher
    #[command(hide = true)]
    Keep(launch::Keep),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(devices) => devices.run().map(|()| 0),
        Command::Install(install) => install.run().map(|()| 0),
        Command::Doctor => doctor::run(),
        Command::Launch(launch) => launch.run(),
        Command::Keep(keep) => keep.run(),
    };
    outcome
        .inspect_err(|error| eprintln!("gradlo: {error:#}"))
        .map_or(ExitCode::FAILURE, ExitCode::from)
}
