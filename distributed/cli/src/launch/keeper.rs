//! The parent of one rank. It obeys the launcher through its standard input: a byte is a signal to
//! pass on, and the end of the input kills the rank. So no rank outlives its launcher, however that
//! ends.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::iterator::Signals;

use super::interrupt::FORWARDED;

#[derive(clap::Args)]
pub struct Keep {
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// As a shell gives it: 128 plus the signal, for a process that one has ended.
pub fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8)
}

impl Keep {
    /// Returns the rank's exit status.
    pub fn run(self) -> anyhow::Result<u8> {
        adopt_orphans()?;
        // A scheduler signals all processes of a job, and the rank needs its time to save.
        let _ignored = Signals::new(FORWARDED.map(Signal::as_raw))?;
        let mut command = Command::new(&self.command[0]);
        let rank =
            match command.args(&self.command[1..]).stdin(Stdio::null()).process_group(0).spawn() {
                Ok(child) => Pid::from_child(&child),
                Err(error) => {
                    eprintln!("gradlo: cannot run {}: {error}", self.command[0].display());
                    return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
                }
            };
        std::thread::spawn(move || {
            let orders = std::io::stdin().lock().bytes().map_while(Result::ok);
            for signal in
                orders.filter_map(|byte| Signal::from_named_raw(byte.into())).chain([Signal::KILL])
            {
                let _ = process::kill_process_group(rank, signal);
            }
            // It may have left its group.
            let _ = process::kill_process(rank, Signal::KILL);
        });
        let status = loop {
            match process::wait(WaitOptions::empty()) {
                Ok(Some((pid, status))) if pid == rank => break status,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        };
        end_descendants();
        Ok(code(ExitStatus::from_raw(status.as_raw())))
    }
}

/// Makes this the parent of any descendant that loses its own.
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Kills the children, and then those that become children by it, until none is left.
pub fn end_descendants() {
    let own = process::getpid().as_raw_pid().to_string();
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // After the name in brackets come the state and the parent.
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        (stat.rsplit_once(')')?.1.split_whitespace().nth(1)? == own).then_some(pid)
    };
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let mut children: Vec<_> =
            std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect();
        // One that has become another user's cannot be ended.
        children.retain(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
        if children.is_empty() {
            return;
        }
        children.into_iter().for_each(|pid| _ = process::waitpid(Some(pid), WaitOptions::empty()));
    }
}
