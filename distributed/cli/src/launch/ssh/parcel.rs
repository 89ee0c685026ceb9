//! Copies the program and the working folder to a host. Each appears there whole or not at all,
//! also where hosts share a home folder.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;

use anyhow::Context;
use sha2::{Digest, Sha256};

use super::host::Host;
use crate::launch::meeting::random_name;
use crate::launch::program::Copy;
use crate::launch::script::Script;
use crate::launch::task::Task;

/// Programs are kept by their hashes, for a week after their last launch.
const PROGRAMS: &str = r#""${XDG_CACHE_HOME:-$HOME/.cache}"/gradlo/launched"#;
/// The last file of an archive, which shows that all of it has come.
const LAST: &str = ".gradlo-complete";

pub struct Parcel {
    /// With its hash.
    program: Option<(Copy, String)>,
    /// An archive, and its folder below a host's home. That stays, since it holds what the job
    /// writes.
    workdir: Option<(File, String)>,
}

impl Parcel {
    pub fn new(task: &Task) -> anyhow::Result<Self> {
        let program = task.program.copy()?.map(|copy| {
            let hash =
                Sha256::new().chain_update(copy.name.as_encoded_bytes()).chain_update(&copy.bytes);
            (copy, hex::encode(&hash.finalize()[..16]))
        });
        let folder = format!("gradlo-jobs/{}-{}", task.program.title(), random_name());
        let workdir = task.workdir.as_ref().map(|_| archive(task)).transpose()?;
        Ok(Self { program, workdir: workdir.map(|archive| (archive, folder)) })
    }

    pub fn workdir(&self) -> Option<&str> {
        self.workdir.as_ref().map(|(_, folder)| &folder[..])
    }

    /// Goes to the working folder, and names the program in `$1`.
    pub fn enter(&self, task: &Task) -> Script {
        let script = Script::default()
            .code(format!("cd \"$HOME\"/{} || exit\nset -- ", self.workdir().unwrap_or(".")));
        match &self.program {
            Some((copy, hash)) => script.code(format!("{PROGRAMS}/{hash}/")).word(&copy.name),
            None => script.word(task.program.here()),
        }
        .code("\n")
    }

    /// Asks a host which of the two it has already.
    pub fn questions(&self) -> Script {
        let program = self.program.iter().map(|(_, hash)| (format!("{PROGRAMS}/{hash}"), hash));
        let workdir =
            self.workdir.iter().map(|(_, folder)| (format!("\"$HOME\"/{folder}"), folder));
        let ask =
            |(path, name)| format!("[ -d {path} ] && touch {path} && echo 'gradlo: {name}'\n");
        Script::default().code(String::from_iter(program.chain(workdir).map(ask)))
    }

    pub fn deliver(&self, host: &Host, answers: &[String]) -> anyhow::Result<()> {
        if let Some((Copy { name, bytes }, hash)) =
            self.program.as_ref().filter(|it| !answers.contains(&it.1))
        {
            let write = Script::default().code("file=./").word(name).code(format!(
                "\ncat >\"$file\"\nchmod 700 \"$file\"\n[ $(wc -c <\"$file\") = {} ]\nfind .. \
                 -mindepth 1 -maxdepth 1 -mtime +7 -exec rm -rf {{}} + || :",
                bytes.len()
            ));
            fill(host, &format!("{PROGRAMS}/{hash}"), &write, |input| input.write_all(bytes))?;
        }
        if let Some((archive, folder)) = self.workdir.as_ref().filter(|it| !answers.contains(&it.1))
        {
            let unpack = Script::default().code(format!("tar -xpof -\nrm {LAST}"));
            // Each host reads it from its start.
            let archive = format!("/proc/self/fd/{}", archive.as_raw_fd());
            fill(host, &format!("\"$HOME\"/{folder}"), &unpack, |input| {
                io::copy(&mut File::open(&archive)?, input).map(drop)
            })?;
        }
        Ok(())
    }
}

/// Runs `script` in a new private folder, which then gets its name unless another has that by now.
fn fill(
    host: &Host,
    folder: &str,
    script: &Script,
    feed: impl Fn(&mut std::process::ChildStdin) -> io::Result<()> + Sync,
) -> anyhow::Result<()> {
    let start = format!(
        r#"set -e; umask 077; folder={folder}
        mkdir -p "${{folder%/*}}"; new=$(mktemp -d "$folder.XXXXXX"); trap 'rm -rf "$new"' EXIT; cd "$new"
        "#
    );
    let end = "\nmv -T \"$new\" \"$folder\" 2>/dev/null || [ -d \"$folder\" ]";
    host.call(&Script::default().code(start).then(script).code(end), feed)
        .map(drop)
        .context("cannot copy the job")
}

fn archive(task: &Task) -> anyhow::Result<File> {
    let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    archive.sparse(false);
    for file in task.files() {
        let (path, name) = file?;
        archive
            .append_path_with_name(&path, name)
            .with_context(|| format!("cannot copy {}", path.display()))?;
    }
    let mut last = tar::Header::new_gnu();
    last.set_size(0);
    last.set_mode(0o600);
    last.set_mtime(1);
    archive.append_data(&mut last, LAST, io::empty())?;
    Ok(archive.into_inner()?.into_inner()?)
}
