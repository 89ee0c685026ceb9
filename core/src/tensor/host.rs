//! Values in the host's memory.

use std::sync::Arc;

use gradlo_pjrt::HostMemory;

use super::pages::Pages;
use crate::shape::Type;
use crate::{Error, Result};

/// Tensors of this size get pages of their own.
const PAGES_FROM: usize = 1 << 21;

/// The row-major values of a tensor.
#[derive(Clone)]
pub(crate) struct Host {
    pub memory: HostMemory,
    pub len: usize,
    /// Whether the values were written inside a trace, and so are part of the traced function.
    pub is_literal: bool,
    /// Whether the memory is part of something else, such as a mapped file.
    pub is_borrowed: bool,
}

struct Elements<T>(Vec<T>);

impl<T: bytemuck::NoUninit> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Host {
    pub fn new<T: bytemuck::NoUninit + Send + Sync>(values: Vec<T>) -> Self {
        Self {
            len: size_of_val(&values[..]),
            memory: Arc::new(Elements(values)),
            is_literal: false,
            is_borrowed: false,
        }
    }

    /// Zeroed memory for a tensor, as `write` leaves it.
    pub fn written(ty: &Type, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let len = ty.bytes();
        if len < PAGES_FROM {
            let mut words = vec![0u64; len.div_ceil(8)];
            write(&mut bytemuck::cast_slice_mut(&mut words)[..len])?;
            return Ok(Self { len, ..Self::new(words) });
        }
        let mut pages = Pages::zeroed(len).map_err(|_| no_room(ty))?;
        write(pages.bytes_mut())?;
        Ok(Self { memory: Arc::new(pages), len, is_literal: false, is_borrowed: false })
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.memory).as_ref()[..self.len]
    }
}

pub(super) fn no_room(ty: &Type) -> Error {
    Error::run(format!("out of memory: the host has no room for {ty}"))
}
