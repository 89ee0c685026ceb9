//! Tensors as bytes: what readers and writers of formats build on.

mod files;

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

pub use files::{PARTIAL, check_local, is_address, is_plain, replace_file, unreadable, unwritable};
use gradlo_pjrt::HostMemory;

use crate::shape::Type;
use crate::tensor::{Data, Host};
use crate::{DType, Error, Result, Tensor};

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
