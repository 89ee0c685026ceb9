//! `gradlo launch` and `gradlo tpu` on real servers. `tests/clusters/run` starts the clusters, and
//! runs these on their node 0.

mod buckets;
mod cloud;
#[path = "../common/mod.rs"]
mod common;
mod job;
mod promises;
mod ray;
#[path = "../../../../tests/support/server.rs"]
mod server;
mod slurm;
mod ssh;
mod sshd;
mod tpu;

use std::process::Command;
use std::time::{Duration, Instant};

use common::*;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use tests/clusters/run"))
}

/// The script of the cluster that this runs on.
fn cluster(arguments: &str) -> Command {
    let mut command = Command::new(variable("CLUSTER"));
    command.args(arguments.split(' '));
    command
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    command
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(180), "it has not come about");
        std::thread::sleep(Duration::from_millis(20));
    }
}
