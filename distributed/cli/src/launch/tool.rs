//! Calls the user's own tools, such as `ssh` and `sbatch`.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::Duration;

use anyhow::Context;

use super::{interrupt, task};

/// It has pipes, gets none of this machine's settings, and is out of the terminal's reach.
pub fn command(name: &str) -> Command {
    let mut command = Command::new(name);
    task::own_settings().for_each(|name| _ = command.env_remove(name));
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn spawn(command: &mut Command) -> anyhow::Result<Child> {
    command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// A tool has failed.
#[derive(Debug)]
pub struct Complaint {
    pub status: Option<i32>,
    pub text: String,
}

impl std::fmt::Display for Complaint {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Complaint {}

/// Whether a signal ends a call.
#[derive(PartialEq)]
pub enum Wait {
    ToTheEnd,
    UntilInterrupted,
}

/// Runs a [`command`] on the input that `feed` writes, and returns what it prints.
pub fn call(
    command: &mut Command,
    wait: Wait,
    feed: impl FnOnce(&mut ChildStdin) -> io::Result<()> + Send,
) -> anyhow::Result<Vec<u8>> {
    let mut child = spawn(command)?;
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) = pipes else {
        unreachable!("they are piped")
    };
    let (mut out, mut err) = (Vec::new(), Vec::new());
    let status = std::thread::scope(|scope| {
        // A tool that does not read all of it has failed, and says why.
        scope.spawn(move || feed(&mut stdin));
        scope.spawn(|| stdout.read_to_end(&mut out));
        scope.spawn(|| stderr.read_to_end(&mut err));
        while wait == Wait::UntilInterrupted && child.try_wait()?.is_none() {
            if let Err(interrupted) = interrupt::pause(Duration::from_millis(10)) {
                child.kill().and_then(|()| child.wait())?;
                return Err(interrupted.into());
            }
        }
        anyhow::Ok(child.wait()?)
    })?;

    let text = match String::from_utf8_lossy(&err).trim() {
        "" => format!("{} has failed, with {status}", command.get_program().display()),
        text => text.into(),
    };
    if status.success() { Ok(out) } else { Err(Complaint { status: status.code(), text }.into()) }
}
