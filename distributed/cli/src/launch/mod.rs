//! `gradlo launch`.

mod keeper;
mod output;
mod supervisor;

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use anyhow::Context;
use gradlo_job::Secret;
pub use keeper::Keep;

#[derive(clap::Args)]
pub struct Launch {
    /// The number of processes
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    processes: u16,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Launch {
    /// Returns the exit status.
    pub fn run(self) -> anyhow::Result<u8> {
        let (own, secret, coordinator) =
            (std::env::current_exe()?, Secret::generate(), coordinator()?);
        let rank = |index: u16| {
            let mut keeper = Command::new(&own);
            keeper.args(["keep", "--"]).args(&self.command);
            keeper.env("GRADLO_PROCESS_INDEX", index.to_string());
            keeper.env("GRADLO_PROCESS_COUNT", self.processes.to_string());
            keeper.env("GRADLO_COORDINATOR", &coordinator).env("GRADLO_SECRET", &secret);
            keeper
        };
        supervisor::run((0..self.processes).map(rank))
    }
}

/// A free port on loopback, above those that Linux gives to outgoing connections.
fn coordinator() -> anyhow::Result<String> {
    let mut ports = (0..4096).map(|at| 61440 + ((std::process::id() + 97 * at) % 4096) as u16);
    let free = ports.find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok());
    Ok(free.context("there is no free port on the loopback interface")?.local_addr()?.to_string())
}
