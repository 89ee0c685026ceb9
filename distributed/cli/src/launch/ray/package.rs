//! The program and the working folder, as the archive that Ray unpacks on each node.

use std::io::{self, Cursor, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use zip::write::{SimpleFileOptions, ZipWriter};

use super::api::{self, Api};
use crate::launch::meeting::random_name;
use crate::launch::script::Script;
use crate::launch::task::Task;

/// The most that Ray takes.
const LIMIT: usize = 100 << 20;
/// The launcher's own folder in the archive.
pub const OWN: &str = ".gradlo";

pub struct Package {
    name: String,
    bytes: Vec<u8>,
    /// The word that runs the program.
    pub program: Script,
}

impl Package {
    pub fn new(task: &Task) -> anyhow::Result<Self> {
        let (mut bytes, mut program) =
            (vec![0; LIMIT], Script::default().word(task.program.here()));
        let mut zip = ZipWriter::new(Cursor::new(&mut bytes[..]));
        zip.add_directory(OWN, SimpleFileOptions::default())?;
        if let Some(copy) = task.program.copy()? {
            let name = format!("{OWN}/{}", copy.name.to_string_lossy().replace('\\', "-"));
            add(&mut zip, name.as_ref(), 0o755, &copy.bytes[..])?;
            program = Script::default().code("./").word(name);
        }
        for file in task.files() {
            let (path, name) = file?;
            let mut copy = || match path.is_dir() {
                true => Ok(zip.add_directory(text(&name)?, SimpleFileOptions::default())?),
                false => add(
                    &mut zip,
                    &name,
                    path.metadata()?.permissions().mode(),
                    std::fs::File::open(&path)?,
                ),
            };
            copy().with_context(|| format!("cannot copy {}", path.display()))?;
        }
        let len = zip.finish().context(TOO_LARGE)?.position() as usize;
        bytes.truncate(len);
        Ok(Self {
            // Jobs with packages of one name share a folder, and would see each other's files.
            name: format!("_ray_pkg_{}.zip", random_name()),
            bytes,
            program,
        })
    }

    pub fn megabytes(&self) -> u64 {
        self.bytes.len() as u64 >> 20
    }

    /// Returns its address. Ray drops a package some minutes after its last job.
    pub fn upload(&self, api: &Api) -> anyhow::Result<String> {
        let path = format!("/api/packages/gcs/{}", self.name);
        match api.call("GET", &path, b"") {
            Err(error) if api::is_absent(&error) => {
                api.call("PUT", &path, &self.bytes).map(drop)?
            }
            other => other.map(drop)?,
        }
        Ok(format!("gcs://{}", self.name))
    }
}

const TOO_LARGE: &str = "Ray takes 100 MiB of the program and its folder, compressed. Name large \
                         files in a .ignore file, and read them from storage that the nodes share";

/// Ray would leave out or rename a file with another name.
fn text(name: &Path) -> anyhow::Result<&str> {
    let text = name.to_str().unwrap_or("\\");
    ensure!(
        !text.contains('\\') && text.chars().nth(1) != Some(':'),
        "Ray takes only names in UTF-8 that Windows would not read as a path"
    );
    Ok(text)
}

fn add(
    zip: &mut ZipWriter<Cursor<&mut [u8]>>,
    name: &Path,
    mode: u32,
    mut content: impl Read,
) -> anyhow::Result<()> {
    let options = SimpleFileOptions::default().unix_permissions(mode).compression_level(Some(3));
    zip.start_file(text(name)?, options.large_file(true))?;
    match io::copy(&mut content, zip) {
        Err(error) if error.kind() == ErrorKind::WriteZero => bail!(TOO_LARGE),
        other => Ok(other.map(drop)?),
    }
}
