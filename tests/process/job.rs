//! Runs a part of a test as the processes of a job.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::child::own_output;

pub const SECRET: &str = "what no log may show";

/// A port that no outgoing connection takes, and no other test of this process.
pub fn coordinator() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next = || 61440 + (std::process::id() * 64 + NEXT.fetch_add(1, Ordering::Relaxed)) % 4096;
    let mut addresses = std::iter::repeat_with(next).map(|port| format!("127.0.0.1:{port}"));
    addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

/// The commands of a job, each with `devices` host devices.
pub fn job(rank: &impl Fn() -> Command, processes: usize, devices: usize) -> Vec<Command> {
    let cache = gradlo_pjrt::install::cache_dir();
    gradlo_pjrt::install::MPI.get(cache.as_deref(), true).unwrap();
    let coordinator = coordinator();
    let command = |index: usize| {
        let mut command = rank();
        command.env("GRADLO_PROCESS_INDEX", index.to_string());
        command.env("GRADLO_PROCESS_COUNT", processes.to_string());
        command.env("GRADLO_HOST_DEVICE_COUNT", devices.to_string());
        command.envs([("GRADLO_COORDINATOR", &coordinator[..]), ("GRADLO_SECRET", SECRET)]);
        // A fault in gradlo then fails the test, and does not hang it.
        command.envs([("GRADLO_DEADLINE", "60"), ("GRADLO_JOIN_DEADLINE", "60")]);
        command.envs(std::env::var("GRADLO_PLUGIN").map(|path| ("GRADLO_PLUGIN", path)));
        command
    };
    (0..processes).map(command).collect()
}

pub fn spawn(commands: &mut [Command]) -> Vec<Child> {
    let spawn =
        |command: &mut Command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    commands.iter_mut().map(|command| spawn(command).unwrap()).collect()
}

#[derive(Debug)]
pub struct Ended {
    /// There is none after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn end(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|all| String::from_utf8(all).unwrap());
    assert!(!stdout.contains(SECRET) && !stderr.contains(SECRET));
    Ended { code: output.status.code(), stdout: own_output(&stdout).unwrap_or(stdout), stderr }
}

pub fn run(mut commands: Vec<Command>) -> Vec<Ended> {
    spawn(&mut commands).into_iter().map(end).collect()
}

/// Checks that all succeed with nothing on stderr, and returns what each prints.
#[track_caller]
pub fn succeed(commands: Vec<Command>) -> Vec<String> {
    let all = run(commands);
    let causes: Vec<_> = all.iter().map(|rank| &rank.stderr[..]).collect();
    assert!(
        all.iter().all(|rank| rank.code == Some(0) && rank.stderr.is_empty()),
        "{}",
        causes.join("\n")
    );
    all.into_iter().map(|rank| rank.stdout).collect()
}

/// Checks that each has failed, with one line that has all `parts`.
#[track_caller]
pub fn assert_failed<'a>(ranks: impl IntoIterator<Item = &'a Ended>, parts: &[&str]) {
    for rank @ Ended { code, stderr, .. } in ranks {
        let is_clear =
            stderr.lines().count() == 1 && parts.iter().all(|part| stderr.contains(part));
        assert!(code.is_some_and(|code| code != 0) && is_clear, "{rank:?} does not say {parts:?}");
    }
}
