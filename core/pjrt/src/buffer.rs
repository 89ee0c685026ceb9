//! Arrays on a device, and their way there and back.

use std::sync::Arc;

use crate::plugin::call;
use crate::sys::{self, Handle};
use crate::{Client, Device, Error, Event, Plugin, Result};

/// The type of an array's elements. PJRT and XLA FFI number these alike, but for `Bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ElementType {
    Pred = 1,
    S8,
    S16,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

impl ElementType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Pred | Self::S8 | Self::U8 => 1,
            Self::S16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::S32 | Self::U32 | Self::F32 => 4,
            Self::S64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// Bytes on the host that a device may go on reading for as long as it likes.
pub type HostMemory = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// An array on one device. Its values may still be on their way.
pub struct Buffer {
    pub(crate) handle: Handle,
    pub(crate) plugin: Plugin,
}

// SAFETY: PJRT buffers are thread-safe.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Client {
    /// Starts to put the row-major array at byte `offset` of `memory` on `device`.
    ///
    /// A CPU device reads well-aligned memory in place, and never writes to it.
    pub fn upload(
        &self,
        memory: HostMemory,
        offset: usize,
        element: ElementType,
        dims: &[usize],
        device: &Device,
    ) -> Result<Buffer> {
        let size = dims.iter().try_fold(element.size(), |size, &dim| size.checked_mul(dim));
        let size = size.filter(|_| dims.iter().all(|&dim| i64::try_from(dim).is_ok()));
        let bytes = size.and_then(|size| (*memory).as_ref().get(offset..)?.get(..size));
        let Some(bytes) = bytes else {
            return Err(Error::Call(format!("too few bytes for an array of shape {dims:?}")));
        };
        if !self.devices().as_ptr_range().contains(&std::ptr::from_ref(device)) {
            return Err(Error::Call("the device belongs to another client".into()));
        }
        // SAFETY: the bytes cover the array, and `memory` keeps them alive and unchanged until
        // the plugin signals that it is done with them. The dimensions fit an `i64`.
        let (buffer, done) = unsafe {
            let args = call!(
                self.plugin,
                PJRT_Client_BufferFromHostBuffer_Args {
                    client: self.handle,
                    data: bytes.as_ptr(),
                    type_: element as _,
                    dims: dims.as_ptr().cast(),
                    num_dims: dims.len(),
                    host_buffer_semantics: sys::IMMUTABLE_ZERO_COPY,
                    device: device.handle
                }
            )?;
            let buffer = Buffer { handle: args.buffer, plugin: self.plugin };
            (buffer, Event::new(self.plugin, args.done_with_host_buffer))
        };
        done.on_ready(move |_| drop(memory))?;
        Ok(buffer)
    }
}

impl Buffer {
    /// An event for the moment when the values are there.
    pub fn ready(&self) -> Result<Event> {
        // SAFETY: the buffer is alive, and the new event is ours.
        unsafe {
            let args = call!(self.plugin, PJRT_Buffer_ReadyEvent_Args { buffer: self.handle })?;
            Ok(Event::new(self.plugin, args.event))
        }
    }

    /// Whether an execution has taken the memory over. Using such a buffer is an error.
    pub fn is_donated(&self) -> bool {
        // SAFETY: the handle is alive, even if its memory is gone.
        let args =
            unsafe { call!(self.plugin, PJRT_Buffer_IsDeleted_Args { buffer: self.handle }) };
        args.map_or(true, |args| args.is_deleted)
    }

    /// Waits for the values and copies them to `target` in row-major order.
    pub fn download(&self, target: &mut [u8]) -> Result<()> {
        self.ready()?.wait()?;
        if target.is_empty() {
            // A null or empty target would turn the call into a question for the size.
            return Ok(());
        }
        // SAFETY: the buffer is alive.
        let shape =
            unsafe { call!(self.plugin, PJRT_Buffer_Dimensions_Args { buffer: self.handle }) };
        // Without a layout, a TPU would hand out its own.
        let order: Vec<i64> = (0..shape?.num_dims as i64).rev().collect();
        let mut layout = sys::PJRT_Buffer_MemoryLayout {
            tiled: sys::PJRT_Buffer_MemoryLayout_Tiled {
                minor_to_major: order.as_ptr(),
                minor_to_major_size: order.len(),
                ..Default::default()
            },
            ..Default::default()
        };
        // SAFETY: the plugin refuses a target that is too small, and `target` stays borrowed
        // until the copy has ended.
        unsafe {
            let args = call!(
                self.plugin,
                PJRT_Buffer_ToHostBuffer_Args {
                    src: self.handle,
                    host_layout: &raw mut layout,
                    dst: target.as_mut_ptr(),
                    dst_size: target.len()
                }
            )?;
            Event::new(self.plugin, args.event).wait()
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. PJRT keeps the memory while work needs it.
        let _ = unsafe { call!(self.plugin, PJRT_Buffer_Destroy_Args { buffer: self.handle }) };
    }
}
