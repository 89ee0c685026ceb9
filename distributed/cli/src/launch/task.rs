//! What each rank runs, wherever that is: the program, its arguments, variables and folder.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gradlo_core::bytes::is_plain;

use super::program::Program;

/// What the launching machine's environment says of its own devices.
const OWN_SETTINGS: [&str; 3] = ["GRADLO_", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES"];

#[derive(clap::Args)]
pub struct TaskArgs {
    /// Set a variable for the program. With NAME alone it has the value that it has here, which
    /// keeps a secret off the command line
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Run in this folder. Over SSH and on Ray it is copied, but for what its .gitignore names
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// After a failure, start the whole job again up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_restarts: usize,
    /// The program and its arguments. A path is a file of this machine, and a bare name a command
    /// of the hosts
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub struct Task {
    pub program: Program,
    pub arguments: Vec<OsString>,
    /// They win over the launcher's own.
    pub variables: Vec<Variable>,
    pub workdir: Option<PathBuf>,
}

pub struct Variable {
    pub name: String,
    pub value: OsString,
    /// Whether the value was kept off the command line, and so must never be shown.
    pub is_secret: bool,
}

impl TaskArgs {
    pub fn task(&self) -> anyhow::Result<Task> {
        let folder = |path: &PathBuf| {
            let folder = path.canonicalize().and_then(|folder| folder.read_dir().map(|_| folder));
            folder.with_context(|| format!("cannot use the folder {}", path.display()))
        };
        Ok(Task {
            program: Program::new(&self.command[0])?,
            arguments: self.command[1..].into(),
            variables: self
                .env
                .iter()
                .map(|text| Variable::parse(text))
                .collect::<Result<_, _>>()?,
            workdir: self.workdir.as_ref().map(folder).transpose()?,
        })
    }
}

impl Variable {
    pub fn new(name: &str, value: impl ToString) -> Self {
        Self { name: name.into(), value: value.to_string().into(), is_secret: false }
    }

    fn parse(text: &OsStr) -> anyhow::Result<Self> {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        ensure!(
            name.starts_with(|c: char| !c.is_ascii_digit()) && is_plain(&name, "_"),
            "--env takes NAME=VALUE or NAME, where a name has letters, digits and _, and starts \
             with no digit"
        );
        let given = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
        let is_secret = given.is_none();
        let value = given.or_else(|| std::env::var_os(&name));
        let value =
            value.with_context(|| format!("--env {name} has no value, and is not set here"))?;
        Ok(Self { name, value, is_secret })
    }
}

impl Task {
    /// The files of the working folder and their paths in it, with the folders, in a fixed order.
    pub fn files(&self) -> impl Iterator<Item = anyhow::Result<(PathBuf, PathBuf)>> {
        self.workdir.iter().flat_map(|root| {
            let mut walk = ignore::WalkBuilder::new(root);
            walk.hidden(false)
                .parents(false)
                .require_git(false)
                .git_global(false)
                .follow_links(true);
            // Cargo's `target` is marked as a cache.
            walk.filter_entry(|at| {
                at.file_name() != ".git" && !at.path().join("CACHEDIR.TAG").exists()
            });
            walk.sort_by_file_path(Path::cmp).build().skip(1).filter_map(move |entry| match entry {
                Ok(entry) if !entry.path().is_dir() && !entry.path().is_file() => None,
                Ok(entry) => {
                    Some(Ok((entry.path().into(), entry.path().strip_prefix(root).ok()?.into())))
                }
                Err(error) => Some(Err(anyhow::anyhow!("cannot copy the working folder: {error}"))),
            })
        })
    }
}

/// The names of the variables that must not reach another machine.
pub fn own_settings() -> impl Iterator<Item = OsString> {
    let is_own = |name: &OsString| {
        OWN_SETTINGS.iter().any(|own| name.as_bytes().starts_with(own.as_bytes()))
    };
    std::env::vars_os().map(|(name, _)| name).filter(is_own)
}
