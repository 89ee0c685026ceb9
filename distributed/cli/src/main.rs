//! The `gradlo` command.

mod devices;
mod doctor;
mod install;
mod launch;
#[cfg(feature = "tpu")]
mod tpu;

use std::process::ExitCode;

use clap::Parser;
use launch::interrupt::Interrupted;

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
    /// Run a program as a job of several processes: here, over SSH, on Ray or on Slurm
    Launch(Box<launch::Launch>),
    /// Create, list and delete Cloud TPU pods, and run a program on one
    #[cfg(feature = "tpu")]
    Tpu(Box<tpu::Tpu>),
    /// Cloud TPU pods, once this command is installed with `--features tpu`
    #[cfg(not(feature = "tpu"))]
    Tpu {
        #[arg(hide = true, allow_hyphen_values = true)]
        _arguments: Vec<std::ffi::OsString>,
    },
    /// Run one process of a job for a launcher
    #[command(hide = true)]
    Keep(launch::Keep),
}

fn main() -> ExitCode {
    #[allow(deprecated, reason = "the default provider is a large C library to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let outcome = match Command::parse() {
        Command::Devices(devices) => devices.run().map(|()| 0),
        Command::Install(install) => install.run().map(|()| 0),
        Command::Doctor => doctor::run(),
        Command::Launch(launch) => launch.run(),
        #[cfg(feature = "tpu")]
        Command::Tpu(tpu) => tpu.run(),
        #[cfg(not(feature = "tpu"))]
        Command::Tpu { .. } => {
            Err(anyhow::anyhow!("this build has no `tpu`: install it again with `--features tpu`"))
        }
        Command::Keep(keep) => keep.run(),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        launch::output::say(format_args!("{error:#}"));
        error.downcast_ref().map_or(1, |&Interrupted(signal)| 128 + signal as u8)
    }))
}

#[test]
fn the_commands_of_the_manual_are_understood() {
    let docs = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    let pages = docs.read_dir().unwrap().map(|page| page.unwrap().path());
    let pages = pages.chain([docs.join("../README.md")]).flat_map(std::fs::read_to_string);
    let text = String::from_iter(pages).replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let commands: Vec<_> =
        blocks.flat_map(str::lines).filter(|line| line.starts_with("gradlo ")).collect();
    for command in &commands {
        let parsed = Command::try_parse_from(shlex::split(command).unwrap());
        assert!(parsed.is_ok(), "{command}: {}", parsed.err().unwrap());
    }
    assert!(commands.len() >= 8, "{commands:?}");
}
