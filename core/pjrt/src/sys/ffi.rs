//! The part of `pjrt_c_api_ffi_extension.h` and of XLA's `ffi/api/c_api.h` that gradlo uses.
//!
//! XLA allocates the `XLA_FFI_*` structs that a handler receives, so only their leading fields
//! are declared. Those are the same from FFI version 0.1 to 0.6.

use std::ffi::{c_char, c_int, c_void};

use super::{Handle, PJRT_Extension_Base};

pub const VERSION: (c_int, c_int) = (0, 1);
pub const EXTENSION_METADATA: c_int = 1;
pub const STAGE_EXECUTE: c_int = 3;
pub const ATTRIBUTE_SCALAR: c_int = 3;
pub const BF16: c_int = 16;
pub const ERROR_INTERNAL: c_int = 13;

#[repr(C)]
pub struct PJRT_FFI_Extension {
    pub base: PJRT_Extension_Base,
    pub type_id_register: Handle,
    pub user_data_add: Handle,
    pub register_handler: unsafe extern "C" fn(*mut PJRT_FFI_Register_Handler_Args) -> Handle,
}

#[repr(C)]
pub struct PJRT_FFI_Register_Handler_Args {
    pub struct_size: usize,
    pub target_name: *const u8,
    pub target_name_size: usize,
    pub handler: unsafe extern "C" fn(*mut XLA_FFI_CallFrame) -> Handle,
    pub platform_name: *const u8,
    pub platform_name_size: usize,
    pub traits: u32,
}

/// The two fields that open most structs.
#[repr(C)]
pub struct Header {
    pub struct_size: usize,
    pub extension_start: *mut PJRT_Extension_Base,
}

#[repr(C)]
pub struct XLA_FFI_Api_Version {
    pub header: Header,
    pub major_version: c_int,
    pub minor_version: c_int,
}

#[repr(C)]
pub struct XLA_FFI_Api {
    pub header: Header,
    pub api_version: XLA_FFI_Api_Version,
    pub internal_api: Handle,
    pub error_create: unsafe extern "C" fn(*mut XLA_FFI_Error_Create_Args) -> Handle,
    pub error_get_message: Handle,
    pub error_destroy: unsafe extern "C" fn(*mut XLA_FFI_Error_Destroy_Args),
    /// For handlers, streams, types, contexts, state and device memory.
    pub unused: [Handle; 8],
    pub thread_pool_schedule: unsafe extern "C" fn(*mut XLA_FFI_ThreadPool_Schedule_Args) -> Handle,
}

#[repr(C)]
pub struct XLA_FFI_Error_Destroy_Args {
    pub header: Header,
    pub error: Handle,
}

#[repr(C)]
pub struct XLA_FFI_ThreadPool_Schedule_Args {
    pub header: Header,
    pub ctx: Handle,
    pub task: unsafe extern "C" fn(*mut c_void),
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_Error_Create_Args {
    pub header: Header,
    pub message: *const c_char,
    pub errc: c_int,
}

#[repr(C)]
pub struct XLA_FFI_Metadata {
    pub struct_size: usize,
    pub api_version: XLA_FFI_Api_Version,
    pub traits: u32,
}

#[repr(C)]
pub struct XLA_FFI_Metadata_Extension {
    pub extension_base: PJRT_Extension_Base,
    pub metadata: *mut XLA_FFI_Metadata,
}

#[repr(C)]
pub struct XLA_FFI_Buffer {
    pub header: Header,
    pub dtype: c_int,
    pub data: *mut c_void,
    pub rank: usize,
    pub dims: *const usize,
}

/// `XLA_FFI_Args` and `XLA_FFI_Rets`. Buffers are the only kind of either.
#[repr(C)]
pub struct XLA_FFI_Buffers {
    pub header: Header,
    pub size: usize,
    pub types: *const c_int,
    pub buffers: *const &'static XLA_FFI_Buffer,
}

#[repr(C)]
pub struct XLA_FFI_ByteSpan {
    pub ptr: *const u8,
    pub len: usize,
}

#[repr(C)]
pub struct XLA_FFI_Scalar {
    pub dtype: c_int,
    pub value: *const c_void,
}

#[repr(C)]
pub struct XLA_FFI_Attrs {
    pub header: Header,
    pub size: usize,
    pub types: *const c_int,
    pub names: *const *const XLA_FFI_ByteSpan,
    pub attrs: *const *const c_void,
}

#[repr(C)]
pub struct XLA_FFI_CallFrame {
    pub header: Header,
    pub api: *const XLA_FFI_Api,
    pub ctx: Handle,
    pub stage: c_int,
    pub args: XLA_FFI_Buffers,
    pub rets: XLA_FFI_Buffers,
    pub attrs: XLA_FFI_Attrs,
}

// Sizes that C declares as `int64_t` are read as `usize`.
const _: () = assert!(size_of::<usize>() == 8, "PJRT plugins exist only for 64-bit processors");
