//! Where checkpoints are kept.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gradlo_core::Result;
use gradlo_core::bytes::{check_local, replace_file, unreadable, unwritable};

pub(crate) const IN_USE: &str =
    "another run is writing checkpoints there. Stop it, or use another folder";

/// Files by names such as `step-00000100/manifest.json`. It needs no renaming and no appending, so
/// a bucket can be one. `Display` says where it is.
pub trait Storage: std::fmt::Display + Send + Sync + 'static {
    /// Stores a file for good. Nobody may ever see a part of it under this name.
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// The content of a file, or `None` if there is none.
    fn get(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// The names of the files. It may leave out those that do not start with `step-`.
    fn list(&self) -> Result<Vec<String>>;

    /// Removes a file, if it is there.
    fn delete(&self, name: &str) -> Result<()>;

    /// Makes this the only writer until it is dropped, or fails because there is another.
    fn lock(&mut self) -> Result<()>;
}

/// A folder as a [`Storage`]. Its lock is the system's, which ends with the process however that
/// ends.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    lock: Option<File>,
}

impl Folder {
    /// The folder is made when it is first locked.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), lock: None }
    }
}

impl std::fmt::Display for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.path.display().fmt(f)
    }
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Storage for Folder {
    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        replace_file(&self.path.join(name), |file| file.write_all(bytes))
    }

    fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        if_found(std::fs::read(&path)).map_err(|error| unreadable(&path, error))
    }

    fn list(&self) -> Result<Vec<String>> {
        let list = || {
            let mut names = Vec::new();
            for entry in self.path.read_dir()? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.starts_with("step-") && entry.path().is_dir() {
                    for file in if_found(entry.path().read_dir())?.into_iter().flatten() {
                        names.push(format!("{name}/{}", file?.file_name().display()));
                    }
                }
            }
            Ok(names)
        };
        list().map_err(|error: io::Error| unreadable(&self.path, error))
    }

    fn delete(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        let folder = path.parent().filter(|folder| *folder != self.path);
        // What a link leads to belongs to someone else.
        if let Some(link) = folder.filter(|folder| folder.is_symlink()) {
            return std::fs::remove_file(link).map_err(|error| unwritable(link, error));
        }
        if_found(std::fs::remove_file(&path)).map_err(|error| unwritable(&path, error))?;
        // This fails while anything else is in it.
        let _ = folder.map(std::fs::remove_dir);
        Ok(())
    }

    fn lock(&mut self) -> Result<()> {
        let file = check_local(&self.path)
            .and_then(|()| std::fs::create_dir_all(&self.path))
            .and_then(|()| File::options().append(true).create(true).open(self.path.join(".lock")))
            .map_err(|error| unwritable(&self.path, error))?;
        // A run that has just been killed takes a moment to let go.
        for _ in 0..100 {
            match file.try_lock() {
                Ok(()) => {
                    self.lock = Some(file);
                    // A kill can come between a folder and its first file, or after its last.
                    for entry in self.path.read_dir()?.flatten() {
                        let name = entry.file_name().to_string_lossy().into_owned();
                        if name
                            .strip_prefix("step-")
                            .is_some_and(|step| step.len() >= 8 && step.parse::<u64>().is_ok())
                        {
                            let _ = std::fs::remove_dir(entry.path());
                        }
                    }
                    return Ok(());
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => {
                    return Err(unwritable(&self.path, format!("it cannot be locked: {error}")));
                }
            }
        }
        Err(unwritable(&self.path, IN_USE))
    }
}
