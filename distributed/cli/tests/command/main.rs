//! The `gradlo` command, on shell scripts and on the examples.

mod doctor;
mod examples;
#[path = "../../../../tests/support/hosts.rs"]
mod hosts;
mod launch;

use std::process::{Command, Output};

const GRADLO: &str = env!("CARGO_BIN_EXE_gradlo");

fn gradlo(arguments: &str) -> Command {
    let mut command = Command::new(GRADLO);
    command
        .args(arguments.split(' '))
        .envs([("CUDA_VISIBLE_DEVICES", ""), ("GRADLO_DEADLINE", "60")]);
    command
}

/// The exit code, stdout and stderr.
fn parts(Output { status, stdout, stderr }: Output) -> (i32, String, String) {
    let [stdout, stderr] = [stdout, stderr].map(|all| String::from_utf8_lossy(&all).into_owned());
    (status.code().unwrap_or(-1), stdout, stderr)
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let (code, stdout, stderr) = parts(command.output().unwrap());
    assert_eq!(code, 0, "{stdout}{stderr}");
    stdout
}

/// The lines of one rank, without its mark.
fn lines_of(rank: usize, output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| line.strip_prefix(&format!("[{rank}] "))).collect()
}

fn signal(name: &str, pid: impl std::fmt::Display) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]));
}
