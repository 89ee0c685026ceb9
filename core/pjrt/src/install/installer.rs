//! Runs the user's own package installer, so that their mirrors and proxies apply.

use std::path::Path;
use std::process::{Command, Stdio};

/// A program and the arguments that make it act as `pip`.
pub(super) struct Installer(&'static [&'static str]);

/// The first installer on the `PATH` that works. The error is the cause, in words.
pub(super) fn find() -> Result<Installer, String> {
    let candidates: [&[&str]; 4] = [&["pip3"], &["pip"], &["python3", "-m", "pip"], &["uv", "pip"]];
    let works = |installer: &Installer| {
        installer.command().arg("--help").output().is_ok_and(|output| output.status.success())
    };
    candidates
        .into_iter()
        .map(Installer)
        .find(works)
        .ok_or_else(|| "neither pip nor uv is on the PATH. Install one of them".into())
}

impl Installer {
    pub fn name(&self) -> String {
        self.0.join(" ")
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.0[0]);
        command.args(&self.0[1..]).stdin(Stdio::null());
        command
    }

    /// Installs the wheels of `requirements`. The last of `arguments` takes `target`.
    pub fn run(
        &self,
        requirements: &Path,
        arguments: &[&str],
        target: &Path,
    ) -> Result<(), String> {
        let mut command = self.command();
        command.args(["install", "--quiet", "--only-binary=:all:"]);
        command.args(arguments).arg(target).arg("-r").arg(requirements);
        // These settings are about installing into Python, whose own packages must stay as they
        // are.
        command.envs([
            ("PIP_REQUIRE_VIRTUALENV", "0"),
            ("PIP_USER", "0"),
            ("PIP_IGNORE_INSTALLED", "1"),
        ]);
        let output = command.output().map_err(|error| format!("{}: {error}", self.name()))?;
        if output.status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        Err(format!("{} failed:\n{}", self.name(), complaint.trim_end()))
    }
}
