//! A host that the user's own `ssh` reaches.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{ChildStdin, Command};
use std::time::{Duration, Instant};

use anyhow::Context;

use crate::launch::interrupt;
use crate::launch::output::say;
use crate::launch::program::{DESCRIBE_HOST, System};
use crate::launch::script::{RUN_ENCODED, Script};
use crate::launch::supervisor::LOST;
use crate::launch::tool::{self, Complaint, Wait};

/// Nobody could answer the prompts of many hosts, and a host that has gone is noticed in a minute.
const OPTIONS: [&str; 4] =
    ["BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=6"];

pub struct Host {
    /// As `ssh` takes it.
    pub name: String,
    /// For `ssh -o`. They win over the launcher's.
    pub options: Vec<OsString>,
    /// Where the other hosts reach it, if that is known beforehand.
    pub address: Option<String>,
}

/// What a host says of itself.
pub struct Report {
    pub system: System,
    pub address: String,
    /// The answers to the caller's own questions.
    pub answers: Vec<String>,
}

impl Host {
    /// Runs the script that is the first line of its input. The command is one
    /// that every login shell reads alike.
    pub fn shell(&self) -> Command {
        let mut ssh = tool::command("ssh");
        for option in self.options.iter().cloned().chain(OPTIONS.map(Into::into)) {
            ssh.arg("-o").arg(option);
        }
        ssh.args(["-T", "--", &self.name]);
        ssh.arg(format!("exec sh -c 'read -r gradlo_script && {RUN_ENCODED}'"));
        ssh
    }

    /// Runs a script on the input that `feed` writes. Returns what it has printed after `gradlo: `,
    /// since a login may print more.
    pub fn call(
        &self,
        script: &Script,
        feed: impl Fn(&mut ChildStdin) -> io::Result<()> + Sync,
    ) -> anyhow::Result<Vec<String>> {
        let feed = |input: &mut ChildStdin| {
            writeln!(input, "{}", script.encoded()).and_then(|()| feed(input))
        };
        let output =
            despite_crowding(|| tool::call(&mut self.shell(), Wait::UntilInterrupted, feed));
        let output = output.with_context(|| format!("ssh {}", self.name))?;
        let output = String::from_utf8_lossy(&output);
        Ok(output.lines().filter_map(|line| Some(line.split_once("gradlo: ")?.1.into())).collect())
    }

    /// Fails for options that `ssh` does not take. It connects to nothing.
    #[cfg(feature = "tpu")]
    pub fn check_options(options: &[OsString]) -> anyhow::Result<()> {
        let mut ssh = tool::command("ssh");
        options.iter().for_each(|option| _ = ssh.arg("-o").arg(option));
        tool::call(ssh.args(["-G", "localhost"]), Wait::ToTheEnd, |_| Ok(()))
            .map(drop)
            .context("ssh")
    }

    /// It has `patience` to come up. `questions` share the connection, since each takes its time.
    pub fn report(&self, questions: &Script, patience: Duration) -> anyhow::Result<Report> {
        let script = format!(
            "echo \"gradlo: {DESCRIBE_HOST}\"\necho \"gradlo: $(uname -n) $SSH_CONNECTION\""
        );
        let (script, start, mut has_said) = (questions.clone().code(script), Instant::now(), false);
        let is_unreachable = |error: &anyhow::Error| {
            error.downcast_ref::<Complaint>().is_some_and(|it| it.status == Some(LOST.into()))
        };
        let lines = loop {
            match self.call(&script, |_| Ok(())) {
                Err(error) if is_unreachable(&error) && start.elapsed() < patience => {
                    if !std::mem::replace(&mut has_said, true) {
                        say(format_args!("waiting up to {} s for {error:#}", patience.as_secs()));
                    }
                    interrupt::pause(
                        (start.elapsed() / 4)
                            .clamp(Duration::from_millis(200), Duration::from_secs(5)),
                    )?;
                }
                Err(error) if is_unreachable(&error) => {
                    return Err(error.context(format!(
                        "`ssh {}` must work without asking anything",
                        self.name
                    )));
                }
                lines => break lines?,
            }
        };
        let [answers @ .., system, names] = &lines[..] else {
            anyhow::bail!("{} has run no command of ours", self.name)
        };
        // Its host name, the client's address and port, and its own.
        let names: Vec<_> = names.split(' ').collect();
        let is_shared =
            |own: &&&str| own.parse().is_ok_and(|own: std::net::IpAddr| !own.is_loopback());
        let address = names.get(3).filter(is_shared).unwrap_or(&names[0]);
        Ok(Report {
            system: System::parse(system),
            answers: answers.into(),
            address: self.address.clone().unwrap_or(address.to_string()),
        })
    }
}

/// An sshd turns some connections away while more than ten are logging in. They are tried again.
pub fn despite_crowding<T>(connect: impl Fn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let is_turned_away = |it: &Complaint| {
        it.status == Some(LOST.into())
            && ["Connection closed by", "Connection reset"]
                .iter()
                .any(|sign| it.text.contains(sign))
    };
    let mut tries = 0;
    loop {
        match connect() {
            Err(error) if tries < 7 && error.downcast_ref().is_some_and(is_turned_away) => {
                interrupt::pause(Duration::from_millis(200 << tries))?;
                tries += 1;
            }
            outcome => return outcome,
        }
    }
}

/// Does some work for all hosts or ranks at once.
pub fn on_all<I: Sync, T: Send>(
    all: &[I],
    work: impl Fn(&I) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = all.iter().map(|one| scope.spawn(|| work(one))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    })
}
