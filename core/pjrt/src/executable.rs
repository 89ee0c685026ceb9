//! Compiled programs: making, storing and running them.

use crate::plugin::call;
use crate::sys::{self, Handle};
use crate::{Buffer, Client, CompileOptions, Error, Plugin, Result};

/// A program that is loaded on its devices.
pub struct Executable {
    plugin: Plugin,
    loaded: Handle,
    /// The same program apart from its devices, which answers questions about it.
    compiled: Handle,
    outputs: usize,
    devices: usize,
}

// SAFETY: PJRT executables are thread-safe.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

/// The bytes that one run needs on each device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The arguments.
    pub arguments: u64,
    /// The results that do not take an argument's place.
    pub results: u64,
    /// Everything in between.
    pub temporaries: u64,
}

impl Client {
    /// Compiles a StableHLO module, given as text.
    pub fn compile(&self, module: &str, options: &CompileOptions) -> Result<Executable> {
        let known = |id: &usize| self.devices().iter().any(|device| device.id() == *id);
        if options.devices.is_empty() || !options.devices.iter().all(known) {
            return Err(Error::Call(format!("there are no devices {:?}", options.devices)));
        }
        let (format, options) = ("mlir", options.encode());
        let program = sys::PJRT_Program {
            code: module.as_ptr(),
            code_size: module.len(),
            format: format.as_ptr(),
            format_size: format.len(),
            ..Default::default()
        };
        // SAFETY: all that the call borrows outlives it, and its result is ours.
        unsafe {
            let args = call!(
                self.plugin,
                PJRT_Client_Compile_Args {
                    client: self.handle,
                    program: &raw const program,
                    compile_options: options.as_ptr(),
                    compile_options_size: options.len()
                }
            )?;
            Executable::new(self.plugin, args.executable)
        }
    }

    /// Loads what [`Executable::serialize`] gave, with the same plugin on the same processor.
    ///
    /// The bytes hold machine code, and are trusted like the program itself.
    pub fn deserialize(&self, bytes: &[u8]) -> Result<Executable> {
        // SAFETY: the bytes outlive the call, and its result is ours.
        unsafe {
            let args = call!(
                self.plugin,
                PJRT_Executable_DeserializeAndLoad_Args {
                    client: self.handle,
                    serialized_executable: bytes.as_ptr(),
                    serialized_executable_size: bytes.len()
                }
            )?;
            Executable::new(self.plugin, args.loaded_executable)
        }
    }
}

impl Executable {
    /// # Safety
    /// `loaded` is a loaded executable of `plugin` that the caller gives up.
    unsafe fn new(plugin: Plugin, loaded: Handle) -> Result<Self> {
        let mut this = Self { plugin, loaded, compiled: Handle::default(), outputs: 0, devices: 0 };
        // SAFETY: both handles are alive until `this` is dropped.
        unsafe {
            let args = call!(
                plugin,
                PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: loaded }
            );
            this.compiled = args?.executable;
            let args = call!(plugin, PJRT_Executable_NumOutputs_Args { executable: this.compiled });
            this.outputs = args?.num_outputs;
            let args =
                call!(plugin, PJRT_LoadedExecutable_AddressableDevices_Args { executable: loaded });
            this.devices = args?.num_addressable_devices;
        }
        Ok(this)
    }

    /// Starts a run on all local devices, and returns its results without waiting for them.
    ///
    /// `arguments` holds those of the first device, then those of the second, and so on; so does
    /// the result. Arguments that the program updates in place are donated to it, except those at
    /// the positions in `keep`, which it copies first.
    pub fn execute<'a>(
        &self,
        arguments: impl IntoIterator<Item = &'a Buffer>,
        keep: &[i64],
    ) -> Result<Vec<Buffer>> {
        let plugin = self.plugin;
        let ours =
            |buffer: &Buffer| std::ptr::eq(buffer.plugin.api, plugin.api).then_some(buffer.handle);
        let arguments: Option<Vec<Handle>> = arguments.into_iter().map(ours).collect();
        let Some(arguments) = arguments.filter(|all| all.len().is_multiple_of(self.devices)) else {
            return Err(Error::Call("each device needs the same number of its own buffers".into()));
        };
        let num_args = arguments.len().checked_div(self.devices).unwrap_or(0);
        let mut outputs = vec![Handle::default(); self.devices * self.outputs];
        let rows = |table: *mut Handle, len| {
            (0..self.devices).map(move |row| table.wrapping_add(row * len))
        };
        let lists: Vec<*mut Handle> = rows(arguments.as_ptr().cast_mut(), num_args)
            .chain(rows(outputs.as_mut_ptr(), self.outputs))
            .collect();
        let mut options = sys::PJRT_ExecuteOptions {
            non_donatable_input_indices: keep.as_ptr(),
            num_non_donatable_input_indices: keep.len(),
            ..Default::default()
        };
        // SAFETY: there is one list of live buffers and one list with room for every output per
        // device. The plugin checks the number, sizes and devices of the arguments.
        unsafe {
            call!(
                plugin,
                PJRT_LoadedExecutable_Execute_Args {
                    executable: self.loaded,
                    options: &raw mut options,
                    argument_lists: lists.as_ptr().cast(),
                    num_devices: self.devices,
                    num_args,
                    output_lists: lists[self.devices..].as_ptr()
                }
            )?;
        }
        Ok(outputs.into_iter().map(|handle| Buffer { handle, plugin }).collect())
    }

    /// The compiled program as bytes, for [`Client::deserialize`].
    pub fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the bytes are copied before their owner is deleted.
        unsafe {
            let args =
                call!(self.plugin, PJRT_Executable_Serialize_Args { executable: self.compiled })?;
            let bytes = sys::slice(args.serialized_bytes, args.serialized_bytes_size).to_vec();
            if let Some(delete) = args.serialized_executable_deleter {
                delete(args.serialized_executable);
            }
            Ok(bytes)
        }
    }

    /// What the compiler planned for.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let executable = self.compiled;
        // SAFETY: the executable is alive.
        let stats = unsafe {
            call!(self.plugin, PJRT_Executable_GetCompiledMemoryStats_Args { executable })
        }?;
        Ok(MemoryUse {
            arguments: stats.argument_size_in_bytes as u64,
            results: (stats.output_size_in_bytes - stats.alias_size_in_bytes).max(0) as u64,
            temporaries: stats.temp_size_in_bytes as u64,
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: neither handle is used again, both calls accept null, and PJRT keeps the code
        // of runs that have not ended.
        unsafe {
            let _ = call!(self.plugin, PJRT_Executable_Destroy_Args { executable: self.compiled });
            let _ =
                call!(self.plugin, PJRT_LoadedExecutable_Destroy_Args { executable: self.loaded });
        }
    }
}
