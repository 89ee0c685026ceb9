//! Names, errors and safe writing of files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// The error for a file that cannot be read, or does not hold what it should.
pub fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display()))
}

/// The error for a file that cannot be written.
pub fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}

/// Whether a name has ASCII letters or digits, and besides them only those of `also`. It can then
/// stand in a path or an address as it is.
pub fn is_plain(name: &str, also: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
}

/// Whether a path is an address, such as `gs://bucket/run`, also after it has lost a slash.
pub fn is_address(path: &Path) -> bool {
    path.to_string_lossy().split_once(":/").is_some_and(|(scheme, _)| is_plain(scheme, ""))
}

/// Refuses an address as a place to write to. It would become a local folder named `gs:`, which is
/// lost with its machine.
pub fn check_local(path: &Path) -> io::Result<()> {
    if is_address(path) {
        return Err(io::Error::other(
            "it is an address, and this needs a local path. Only checkpoints can go to a gs:// or \
             s3:// address, with gradlo's feature `buckets`",
        ));
    }
    Ok(())
}

/// What the name of a file ends with until [`replace_file`] has written all of it.
pub const PARTIAL: &str = ".partial";

/// Writes a file, and the folders that lead to it. After a failure, a kill or a loss of power it is
/// either whole or as it was. Until then its name is followed by a dot, 6 letters and [`PARTIAL`].
pub fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let replace = || {
        check_local(path)?;
        let path = std::path::absolute(path)?;
        let (folder, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        let new_folders = folder.ancestors().take_while(|folder| !folder.exists()).count();
        std::fs::create_dir_all(folder)?;
        let mut prefix = name.to_owned();
        prefix.push(".");
        let mut builder = tempfile::Builder::new();
        let file = builder
            .prefix(&prefix)
            .suffix(PARTIAL)
            .make_in(folder, |path| File::create_new(path))?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        file.persist(&path)?;
        folder.ancestors().take(new_folders + 1).try_for_each(|at| File::open(at)?.sync_all())
    };
    replace().map_err(|error: io::Error| unwritable(path, error))
}
