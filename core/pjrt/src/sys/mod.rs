//! The part of `pjrt_c_api.h` that gradlo uses, as of API 0.81, under its C names.
//!
//! `pjrt-sys` declares 0.54, whose structs current plugins refuse, and needs libclang and protoc
//! to build. The `check-abi` feature tests these declarations against it and against the header.

#![allow(non_camel_case_types)]

#[cfg(all(test, feature = "check-abi"))]
mod check;
pub mod ffi;

use std::ffi::{c_int, c_void};

pub const API_VERSION: (c_int, c_int) = (0, 81);
pub const EXTENSION_FFI: c_int = 5;
pub const IMMUTABLE_ZERO_COPY: c_int = 2;
pub const NAMED_STRING: c_int = 0;
pub const NAMED_INT64: c_int = 1;
pub const NAMED_INT64_LIST: c_int = 2;
pub const NAMED_FLOAT: c_int = 3;
pub const NAMED_BOOL: c_int = 4;
pub const ERROR_NOT_FOUND: c_int = 5;
pub const ERROR_UNAVAILABLE: c_int = 14;

/// A pointer to an object that the plugin owns.
pub type Handle = *mut c_void;
pub type Function = unsafe extern "C" fn(*mut c_void) -> Handle;

/// How a callback makes an error of the plugin's, from a code and a message.
pub type CallbackError = unsafe extern "C" fn(c_int, *const u8, usize) -> Handle;
pub type ValueDeleter = Option<unsafe extern "C" fn(*mut u8)>;

/// The arguments of one function of the API.
pub trait Call {
    /// The function's place in the table of `PJRT_Api`.
    const SLOT: usize;
}

/// Declares structs that start with `struct_size` and `extension_start`. `= N` gives the slot of
/// the function that takes the struct. The fields after `+` are newer than `pjrt-sys`.
macro_rules! declare {
    ($($name:ident $(= $slot:literal)? { $($field:ident: $type:ty),* }
        $(+ { $($newer:ident: $newer_type:ty),* })?)*) => {
        $(
            #[repr(C)]
            pub struct $name {
                pub struct_size: usize,
                pub extension_start: *mut PJRT_Extension_Base,
                $(pub $field: $type,)*
                $($(pub $newer: $newer_type,)*)?
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }

            $(impl Call for $name { const SLOT: usize = $slot; })?
        )*

        #[cfg(all(test, feature = "check-abi"))]
        fn declarations() -> Vec<check::Struct> {
            use std::mem::offset_of;
            vec![$(check::Struct {
                name: stringify!($name),
                size: size_of::<$name>(),
                slot: None$(.or(Some($slot)))?,
                fields: vec![
                    $((stringify!($field), offset_of!($name, $field), size_of::<$type>()),)*
                    $($((stringify!($newer), offset_of!($name, $newer), size_of::<$newer_type>()),)*)?
                ],
                offsets_in_pjrt_sys: vec![$(offset_of!(pjrt_sys::$name, $field)),*],
            }),*]
        }
    };
}

#[repr(C)]
pub struct PJRT_Extension_Base {
    pub struct_size: usize,
    pub type_: c_int,
    pub next: *mut PJRT_Extension_Base,
}

/// The start of `PJRT_Api`. The table of functions follows it.
#[repr(C)]
pub struct PJRT_Api {
    pub struct_size: usize,
    pub extension_start: *mut PJRT_Extension_Base,
    pub pjrt_api_version: PJRT_Api_Version,
}

#[repr(C)]
pub union PJRT_NamedValue_Value {
    pub string_value: *const u8,
    pub int64_value: i64,
    pub int64_array_value: *const i64,
    pub float_value: f32,
    pub bool_value: bool,
}

declare! {
    PJRT_Api_Version { major_version: c_int, minor_version: c_int }
    PJRT_NamedValue { name: *const u8, name_size: usize, type_: c_int }
        + { string_value: PJRT_NamedValue_Value, value_size: usize }
    PJRT_Program { code: *const u8, code_size: usize, format: *const u8, format_size: usize }
    // The C struct is a union and a tag; these are its `tiled` member and the tag, 0 for tiled.
    PJRT_Buffer_MemoryLayout {} + { tiled: PJRT_Buffer_MemoryLayout_Tiled, type_: c_int }
    PJRT_Buffer_MemoryLayout_Tiled {
        minor_to_major: *const i64, minor_to_major_size: usize, tile_dims: *const i64,
        tile_dim_sizes: *const usize, num_tiles: usize
    }
    PJRT_ExecuteOptions {
        send_callbacks: Handle, recv_callbacks: Handle, num_send_ops: usize, num_recv_ops: usize,
        launch_id: c_int, non_donatable_input_indices: *const i64,
        num_non_donatable_input_indices: usize
    } + {
        context: Handle, call_location: *const u8, num_tasks: usize, task_ids: Handle,
        incarnation_ids: Handle
    }

    PJRT_KeyValueGetCallback_Args {
        key: *const u8, key_size: usize, timeout_in_ms: c_int,
        callback_error: *const CallbackError, user_arg: Handle, value: *mut u8, value_size: usize,
        value_deleter_callback: ValueDeleter
    }
    PJRT_KeyValueTryGetCallback_Args {} + {
        key: *const u8, key_size: usize, callback_error: *const CallbackError, user_arg: Handle,
        value: *mut u8, value_size: usize, value_deleter_callback: ValueDeleter
    }
    PJRT_KeyValuePutCallback_Args {
        key: *const u8, key_size: usize, value: *const u8, value_size: usize,
        callback_error: *const CallbackError, user_arg: Handle
    }

    PJRT_Error_Destroy_Args = 0 { error: Handle }
    PJRT_Error_Message_Args = 1 { error: Handle, message: *const u8, message_size: usize }
    PJRT_Plugin_Initialize_Args = 3 {}

    PJRT_Event_Destroy_Args = 5 { event: Handle }
    PJRT_Event_IsReady_Args = 6 { event: Handle, is_ready: bool }
    PJRT_Event_Await_Args = 8 { event: Handle }
    PJRT_Event_OnReady_Args = 9 {
        event: Handle, callback: Option<unsafe extern "C" fn(Handle, *mut c_void)>,
        user_arg: *mut c_void
    }

    PJRT_Client_Create_Args = 10 {
        create_options: *const PJRT_NamedValue, num_options: usize, kv_get_callback: Handle,
        kv_get_user_arg: Handle, kv_put_callback: Handle, kv_put_user_arg: Handle, client: Handle
    } + { kv_try_get_callback: Handle, kv_try_get_user_arg: Handle }
    PJRT_Client_PlatformName_Args = 12 {
        client: Handle, platform_name: *const u8, platform_name_size: usize
    }
    PJRT_Client_PlatformVersion_Args = 14 {
        client: Handle, platform_version: *const u8, platform_version_size: usize
    }
    PJRT_Client_Devices_Args = 15 { client: Handle, devices: *const Handle, num_devices: usize }
    PJRT_Client_Compile_Args = 20 {
        client: Handle, program: *const PJRT_Program, compile_options: *const u8,
        compile_options_size: usize, executable: Handle
    }
    PJRT_Client_BufferFromHostBuffer_Args = 22 {
        client: Handle, data: *const u8, type_: c_int, dims: *const i64, num_dims: usize,
        byte_strides: *const i64, num_byte_strides: usize, host_buffer_semantics: c_int,
        device: Handle, memory: Handle, device_layout: Handle, done_with_host_buffer: Handle,
        buffer: Handle
    }

    PJRT_DeviceDescription_Id_Args = 23 { device_description: Handle, id: c_int }
    PJRT_DeviceDescription_Attributes_Args = 25 {
        device_description: Handle, num_attributes: usize, attributes: *const PJRT_NamedValue
    }
    PJRT_DeviceDescription_Kind_Args = 26 {
        device_description: Handle, device_kind: *const u8, device_kind_size: usize
    }
    PJRT_Device_GetDescription_Args = 29 { device: Handle, device_description: Handle }
    PJRT_Device_IsAddressable_Args = 30 { device: Handle, is_addressable: bool }

    PJRT_Executable_Destroy_Args = 40 { executable: Handle }
    PJRT_Executable_NumOutputs_Args = 44 { executable: Handle, num_outputs: usize }
    PJRT_Executable_Serialize_Args = 49 {
        executable: Handle, serialized_bytes: *const u8, serialized_bytes_size: usize,
        serialized_executable: Handle,
        serialized_executable_deleter: Option<unsafe extern "C" fn(Handle)>
    }
    PJRT_LoadedExecutable_Destroy_Args = 50 { executable: Handle }
    PJRT_LoadedExecutable_GetExecutable_Args = 51 { loaded_executable: Handle, executable: Handle }
    PJRT_LoadedExecutable_AddressableDevices_Args = 52 {
        executable: Handle, addressable_devices: *const Handle, num_addressable_devices: usize
    }
    PJRT_LoadedExecutable_Execute_Args = 55 {
        executable: Handle, options: *mut PJRT_ExecuteOptions,
        argument_lists: *const *const Handle, num_devices: usize, num_args: usize,
        output_lists: *const *mut Handle, device_complete_events: *mut Handle,
        execute_device: Handle
    }
    PJRT_Executable_DeserializeAndLoad_Args = 56 {
        client: Handle, serialized_executable: *const u8, serialized_executable_size: usize,
        loaded_executable: Handle
    } + {
        overridden_serialized_compile_options: *const u8,
        overridden_serialized_compile_options_size: usize
    }
    PJRT_Executable_GetCompiledMemoryStats_Args = 96 {
        executable: Handle, generated_code_size_in_bytes: i64, argument_size_in_bytes: i64,
        output_size_in_bytes: i64, alias_size_in_bytes: i64, temp_size_in_bytes: i64,
        host_generated_code_size_in_bytes: i64, host_argument_size_in_bytes: i64,
        host_output_size_in_bytes: i64, host_alias_size_in_bytes: i64, host_temp_size_in_bytes: i64
    } + { peak_memory_in_bytes: i64 }

    PJRT_Buffer_Destroy_Args = 58 { buffer: Handle }
    PJRT_Buffer_Dimensions_Args = 60 { buffer: Handle, dims: *const i64, num_dims: usize }
    PJRT_Buffer_IsDeleted_Args = 68 { buffer: Handle, is_deleted: bool }
    PJRT_Buffer_ToHostBuffer_Args = 70 {
        src: Handle, host_layout: *mut PJRT_Buffer_MemoryLayout, dst: *mut u8, dst_size: usize,
        event: Handle
    }
    PJRT_Buffer_ReadyEvent_Args = 72 { buffer: Handle, event: Handle }
}

/// Views an array that the plugin owns, whose pointer may be null if it is empty.
///
/// # Safety
/// Unless `len` is 0, `data` points to `len` values that stay unchanged for `'a`.
pub unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// Copies a string that the plugin owns.
///
/// # Safety
/// As for [`slice`].
pub unsafe fn string(data: *const u8, len: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { slice(data, len) }).into_owned()
}
