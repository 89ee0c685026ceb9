//! Runs the `gradlo` command and the examples, and reads their output.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A small model for train-lm.
pub const SMALL: &str = "--batch 8 --seq 16 --width 128 --layers 1";

pub fn program(name: &str) -> PathBuf {
    let built = Path::new(env!("CARGO_BIN_EXE_gradlo")).with_file_name(name);
    let path = std::env::var_os("GRADLO_TEST_PROGRAMS")
        .map_or(built, |folder| Path::new(&folder).join(name));
    assert!(path.exists(), "{name} has not been built: run the tests with --workspace");
    path
}

pub fn gradlo(arguments: &str) -> Command {
    let mut command = Command::new(program("gradlo"));
    command
        .args(arguments.split(' '))
        .envs([("CUDA_VISIBLE_DEVICES", ""), ("GRADLO_DEADLINE", "60")]);
    command
}

/// The exit code, stdout and stderr.
pub fn parts(Output { status, stdout, stderr }: Output) -> (i32, String, String) {
    let [stdout, stderr] = [stdout, stderr].map(|all| String::from_utf8_lossy(&all).into_owned());
    (status.code().unwrap_or(-1), stdout, stderr)
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (code, stdout, stderr) = parts(command.output().unwrap());
    assert_eq!(code, 0, "{stdout}{stderr}");
    stdout
}

/// The lines of one rank, without its mark.
pub fn lines_of(rank: usize, output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| line.strip_prefix(&format!("[{rank}] "))).collect()
}

pub fn signal(name: &str, pid: impl std::fmt::Display) {
    succeed(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]));
}

/// The number after each `loss: `.
pub fn losses(lines: &[&str]) -> Vec<f64> {
    let after = lines.iter().filter_map(|line| line.split_once("loss: ")?.1.split(',').next());
    after.map(|number| number.parse().unwrap()).collect()
}

/// They are printed to 3 or 4 places.
#[track_caller]
pub fn assert_same_losses(found: &[f64], expected: &[f64]) {
    let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1.001e-3);
    assert!(
        !found.is_empty() && found.len() == expected.len() && is_close,
        "{found:?}, not {expected:?}"
    );
}

#[track_caller]
pub fn assert_pod_of_32(ranks: [Vec<&str>; 4], arguments: &str) {
    let alone = succeed(Command::new(program("mnist")).args(arguments.split(' ')));
    for (rank, lines) in ranks.iter().enumerate() {
        assert!(
            lines[0].starts_with(&format!("process {rank} of 4, with 8 of 32 devices")),
            "{lines:?}"
        );
        assert_same_losses(&losses(lines), &losses(&Vec::from_iter(alone.lines())));
        assert_eq!(lines.last(), Some(&"[32, 32, 32, 32, 32, 32, 32, 32]"));
    }
}
