//! What can be told of a machine's accelerators before a plugin is loaded.

pub mod cuda;
pub mod tpu;

use std::path::{Path, PathBuf};

pub use crate::runtime::chosen_platform;

/// Where `/dev`, `/sys`, `/proc/driver` and libtpu's files in `/tmp` are looked for. Tests of
/// launchers give a stand-in, in `GRADLO_SYSTEM_ROOT`.
pub fn root() -> PathBuf {
    std::env::var_os("GRADLO_SYSTEM_ROOT")
        .filter(|root| !root.is_empty())
        .unwrap_or("/".into())
        .into()
}

/// The value of an environment variable.
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn text(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap_or_default().trim().into()
}

/// The number in a name such as `nvidia3`.
fn numbered(file: &Path, prefix: &str) -> Option<usize> {
    file.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()
}

#[cfg(test)]
fn stand_in(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    root
}
