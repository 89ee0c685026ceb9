//! The PJRT and XLA FFI C APIs, made safe, and the installation of native libraries.
//!
//! A [`Plugin`] makes a [`Client`], which compiles StableHLO to an [`Executable`] and keeps data
//! in [`Buffer`]s on its [`Device`]s. Plugins and clients live until the process ends: XLA does
//! not wait for running work when a client is destroyed.

#![allow(unsafe_code)]

mod buffer;
mod client;
mod compile_options;
pub mod environment;
mod error;
mod event;
mod executable;
pub mod ffi;
pub mod install;
mod key_values;
mod library;
mod plugin;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod recycle;
mod sys;

pub use buffer::{Buffer, ElementType, HostMemory};
pub use client::{Client, Device};
pub use compile_options::CompileOptions;
pub use error::{Error, Result};
pub use event::Event;
pub use executable::{Executable, MemoryUse};
pub use key_values::KeyValues;
pub use plugin::{Plugin, Value};

/// Hands the heap's free pages back. The compiler leaves many, which large buffers would not reuse.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes no pointers, and locks the allocator.
    unsafe {
        libc::malloc_trim(0);
    }
}
