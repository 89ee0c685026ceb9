//! Tensors as bytes, and files of bytes: what readers and writers of formats build on.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use gradlo_pjrt::HostMemory;

use crate::shape::Type;
use crate::tensor::{Data, Host};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Memory that is cheap to share, and to cut into tensors.
#[derive(Clone)]
pub struct Bytes {
    memory: HostMemory,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a file into memory, which reads nothing yet. Nobody may change it in place meanwhile.
    pub fn map(path: &Path) -> Result<Self> {
        let map = || {
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            crate::system::map(&File::open(path)?)
        };
        let map = map().map_err(|error| unreadable(path, error))?;
        Ok(Self { range: 0..map.len(), memory: Arc::new(map) })
    }

    /// Waits for a tensor's values, which are little-endian and in row-major order.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let Host { memory, len, .. } = tensor.to_host()?;
        Ok(Self { memory, range: 0..len })
    }

    /// A part of these bytes. Panics if it is out of range.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let (start, len) = (self.range.start + range.start, self[range].len());
        Self { memory: self.memory.clone(), range: start..start + len }
    }

    /// A tensor that borrows these bytes, or why they do not make one.
    pub fn into_tensor(self, dtype: DType, shape: &[usize]) -> Result<Tensor, String> {
        let (ty, len) = (Type::new(dtype, shape), self.len());
        ty.check_limits()?;
        crate::error::ensure!(ty.bytes() == len, "{ty} needs {} bytes, not {len}", ty.bytes());
        // XLA takes a bool to be exactly 0 or 1.
        let host = match dtype {
            DType::Bool => Host::new(self.iter().map(|&byte| byte != 0).collect()),
            _ => Host { memory: Arc::new(self), len, is_literal: false, is_borrowed: true },
        };
        Ok(Tensor::from_parts(ty, Data::Host(host)))
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), memory: Arc::new(bytes) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.memory).as_ref()[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A tensor whose bytes, zeros at first, `fill` writes.
pub fn filled(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<Tensor> {
    let ty = Type::new(dtype, shape);
    ty.check_limits().map_err(Error::usage)?;
    let host = Host::written(&ty, |bytes| {
        fill(bytes);
        Ok(())
    })?;
    Ok(Tensor::from_parts(ty, Data::Host(host)))
}

/// An equal tensor that does not depend on any file.
pub fn owned(tensor: &Tensor) -> Result<Tensor> {
    match tensor.data() {
        Data::Host(host) if host.is_borrowed => {
            filled(tensor.dtype(), tensor.shape(), |bytes| bytes.copy_from_slice(host.bytes()))
        }
        _ => Ok(tensor.clone()),
    }
}

/// The error for a file that cannot be read, or does not hold what it should.
pub fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display()))
}

/// The error for a file that cannot be written.
pub fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}

/// Whether a path is an address, such as `gs://bucket/run`, also after it has lost a slash.
pub fn is_address(path: &Path) -> bool {
    let is_scheme =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric());
    path.to_string_lossy().split_once(":/").is_some_and(|(scheme, _)| is_scheme(scheme))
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
