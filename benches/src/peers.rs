//! Installs the peers, each Python one into an environment of its own under `peers/.venv`, and
//! builds the Rust ones in `peers/rust`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Peer {
    Jax,
    Torch,
    Burn,
    Candle,
}

impl Peer {
    /// Its program, if it is written in Rust.
    fn binary(self) -> Option<&'static str> {
        match self {
            Self::Burn => Some("burn"),
            Self::Candle => Some("candle"),
            Self::Jax | Self::Torch => None,
        }
    }

    fn file(self, before: &str, after: &str) -> PathBuf {
        // A packed copy has the scripts beside it.
        let beside = std::env::current_exe().map(|own| own.with_file_name("peers"));
        beside
            .ok()
            .filter(|folder| folder.is_dir())
            .unwrap_or(FOLDER.into())
            .join(format!("{before}{}{after}", if self == Self::Jax { "jax" } else { "torch" }))
    }

    /// Builds a Rust peer for this processor, since its speed depends on that.
    pub fn build(self) -> anyhow::Result<()> {
        let Some(binary) = self.binary() else { return Ok(()) };
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--release", "--target-dir", "target", "--bin", binary]);
        succeed(
            cargo
                .env("RUSTFLAGS", "-C target-cpu=native")
                .current_dir(Path::new(FOLDER).join("rust")),
        )
    }

    /// Installs a Python peer's pinned versions, unless they are there.
    pub fn install(self, python: Option<&Path>) -> anyhow::Result<()> {
        let (requirements, installed) =
            (self.file("", ".txt"), self.file(".venv/", "/installed.txt"));
        if self.binary().is_some()
            || std::fs::read(&installed).ok() == Some(std::fs::read(&requirements)?)
        {
            return Ok(());
        }
        let environment = self.file(".venv/", "");
        eprintln!("installing {} into {}", requirements.display(), environment.display());
        let mut python = python.map_or_else(find_python, |path| Ok(Command::new(path)))?;
        succeed(python.args(["-m", "venv", "--clear"]).arg(&environment))?;
        succeed(self.python().args(["-m", "pip", "install", "--quiet", "-r"]).arg(&requirements))?;
        std::fs::copy(requirements, installed)?;
        Ok(())
    }

    fn python(self) -> Command {
        Command::new(self.file(".venv/", "/bin/python"))
    }

    /// The peer's script. It may cache its bytecode, as it would for its users, or it starts
    /// slowly.
    pub fn command(self, python: Option<&Path>) -> Command {
        if let Some(binary) = self.binary() {
            return Command::new(Path::new(FOLDER).join("rust/target/release").join(binary));
        }
        let mut command = python.map_or_else(|| self.python(), Command::new);
        command.arg("-u").arg(self.file("", "_peer.py")).env_remove("PYTHONDONTWRITEBYTECODE");
        command
    }
}

fn find_python() -> anyhow::Result<Command> {
    let python = |version| {
        let mut command = Command::new(format!("python{version}"));
        // pyenv has a command for each installed version, which runs only if that is selected.
        command.env("PYENV_VERSION", version);
        command
    };
    let runs = |&version: &&'static str| {
        succeed(python(version).arg("--version").stdout(Stdio::null()).stderr(Stdio::null()))
            .is_ok()
    };
    let found = ["3.12", "3.13", "3.14"].into_iter().find(runs).map(python);
    found.context("the peers need Python 3.12 or later: install it, or name it with --python")
}

fn succeed(command: &mut Command) -> anyhow::Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}
