//! Rust functions that a compiled program calls on the CPU, through XLA's foreign interface.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sys::ffi::*;
use crate::sys::{self, Handle};
use crate::{ElementType, Error, Plugin, Result};

/// The target of a `stablehlo.custom_call` with `api_version = 4`.
pub trait Handler {
    /// The name that programs call.
    const NAME: &'static str;

    /// Fills the outputs. An error or a panic becomes an error of the run.
    fn run(call: Call<'_>) -> std::result::Result<(), String>;
}

/// One call of a [`Handler`]. Its methods panic if the program passed something else.
pub struct Call<'a> {
    inputs: &'a [&'a XLA_FFI_Buffer],
    results: &'a [&'a XLA_FFI_Buffer],
    taken: usize,
    attributes: &'a XLA_FFI_Attrs,
    pool: Pool<'a>,
}

/// An operand or a result, in row-major order.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Array<'a, Bytes> {
    pub element: ElementType,
    pub shape: &'a [usize],
    pub bytes: Bytes,
}

impl<'a> Call<'a> {
    /// The operands. One that lies in the memory of a result is only that result's index.
    pub fn inputs(&self) -> impl Iterator<Item = std::result::Result<Array<'a, &'a [u8]>, usize>> {
        let filled = self
            .results
            .iter()
            .enumerate()
            .filter(|(_, result)| !contents(result).bytes.is_empty());
        let mut places: Vec<_> = filled.map(|(index, result)| (result.data, index)).collect();
        places.sort_unstable();
        self.inputs.iter().map(move |&buffer| {
            let Array { element, shape, bytes } = contents(buffer);
            match places.binary_search_by_key(&buffer.data, |place| place.0) {
                Ok(at) if !bytes.is_empty() => Err(places[at].1),
                _ => Ok(Array {
                    element,
                    shape,
                    // SAFETY: XLA keeps an operand unchanged during the call, unless it is a result
                    // too.
                    bytes: unsafe { sys::slice(bytes.cast(), bytes.len()) },
                }),
            }
        })
    }

    /// The next result. The bytes of booleans must end up 0 or 1.
    pub fn output(&mut self) -> Option<Array<'a, &'a mut [u8]>> {
        let Array { element, shape, bytes } = contents(self.results.get(self.taken)?);
        self.taken += 1;
        // SAFETY: XLA gives each result memory of its own, each is handed out once, and `inputs`
        // hands out none of them.
        let bytes = if bytes.is_empty() { &mut [] } else { unsafe { &mut *bytes } };
        Some(Array { element, shape, bytes })
    }

    /// The threads on which XLA shares out its own loops.
    pub fn pool(&self) -> Pool<'a> {
        self.pool
    }

    /// The `i64` attribute `name` of the call's `backend_config`.
    pub fn attribute(&self, name: &str) -> i64 {
        let XLA_FFI_Attrs { size, types, names, attrs, .. } = *self.attributes;
        // SAFETY: the three arrays have `size` entries, and each value is read as its stated type.
        unsafe {
            let is_it = |&&found: &&*const XLA_FFI_ByteSpan| {
                sys::slice((*found).ptr, (*found).len) == name.as_bytes()
            };
            let index = sys::slice(names, size).iter().position(|found| is_it(&found));
            let index = index.unwrap_or_else(|| panic!("the call has no attribute {name}"));
            assert_eq!(*types.add(index), ATTRIBUTE_SCALAR, "{name} is not a number");
            let scalar = &*(*attrs.add(index)).cast::<XLA_FFI_Scalar>();
            assert_eq!(scalar.dtype, ElementType::S64 as i32, "{name} is not an i64");
            *scalar.value.cast()
        }
    }
}

/// XLA's threads, for as long as a call lasts. They flush subnormals, as the caller's does.
#[derive(Clone, Copy)]
pub struct Pool<'a> {
    api: &'a XLA_FFI_Api,
    context: Handle,
}

// SAFETY: the context is only read, to find the pool, which is thread-safe.
unsafe impl Sync for Pool<'_> {}

impl Pool<'_> {
    /// Queues a task, which may run after the call has ended. If XLA has no pool it is dropped.
    pub fn start(&self, task: Box<dyn FnOnce() + Send>) {
        type Task = Box<dyn FnOnce() + Send>;
        unsafe extern "C" fn run(data: *mut std::ffi::c_void) {
            // SAFETY: XLA calls this once, with the box made below.
            let task = unsafe { Box::from_raw(data.cast::<Task>()) };
            // The panic hook has reported a panic, which must not unwind into C++.
            let _ = catch_unwind(AssertUnwindSafe(task));
        }
        let (data, ctx) = (Box::<Task>::into_raw(Box::new(task)), self.context);
        let header = header::<XLA_FFI_ThreadPool_Schedule_Args>();
        let mut args =
            XLA_FFI_ThreadPool_Schedule_Args { header, ctx, task: run, data: data.cast() };
        // SAFETY: the context is alive. After an error, which is then ours, the task never runs.
        unsafe {
            let error = (self.api.thread_pool_schedule)(&mut args);
            if !error.is_null() {
                let header = self::header::<XLA_FFI_Error_Destroy_Args>();
                (self.api.error_destroy)(&mut XLA_FFI_Error_Destroy_Args { header, error });
                drop(Box::from_raw(data));
            }
        }
    }
}

fn contents(buffer: &XLA_FFI_Buffer) -> Array<'_, *mut [u8]> {
    use ElementType::*;
    let mut known = [F32, Pred, S8, S16, S32, S64, U8, U16, U32, U64, F16, F64].into_iter();
    let element = known.find(|&element| element as i32 == buffer.dtype);
    let element = element.or((buffer.dtype == BF16).then_some(Bf16)).expect("an unknown dtype");
    // SAFETY: a buffer has `rank` dimensions.
    let shape = unsafe { sys::slice(buffer.dims, buffer.rank) };
    let len = shape.iter().product::<usize>() * element.size();
    Array { element, shape, bytes: std::ptr::slice_from_raw_parts_mut(buffer.data.cast(), len) }
}

impl Plugin {
    /// Makes `H` callable from programs on the CPU. Fails if the plugin has no FFI extension.
    pub fn register<H: Handler>(&self) -> Result<()> {
        // SAFETY: the extensions are a list of static structs that ends with null.
        let next = |link: *mut sys::PJRT_Extension_Base| unsafe { link.as_ref() };
        let extension =
            std::iter::successors(next(self.api.extension_start), |base| next(base.next))
                .find(|base| base.type_ == sys::EXTENSION_FFI)
                .filter(|base| base.struct_size >= size_of::<PJRT_FFI_Extension>())
                .ok_or_else(|| Error::Call("the plugin cannot register FFI handlers".into()))?;
        let platform = "Host";
        let mut args = PJRT_FFI_Register_Handler_Args {
            struct_size: size_of::<PJRT_FFI_Register_Handler_Args>(),
            target_name: H::NAME.as_ptr(),
            target_name_size: H::NAME.len(),
            handler: enter::<H>,
            platform_name: platform.as_ptr(),
            platform_name_size: platform.len(),
            traits: 0,
        };
        // SAFETY: the extension has that type and size, and the handler is a static function.
        unsafe {
            let extension = &*std::ptr::from_ref(extension).cast::<PJRT_FFI_Extension>();
            self.check((extension.register_handler)(&raw mut args))
        }
    }
}

/// What XLA calls: once to ask for the FFI version, and then for each run.
unsafe extern "C" fn enter<H: Handler>(frame: *mut XLA_FFI_CallFrame) -> Handle {
    // SAFETY: the frame and all it points to are valid during the call, and an extension is the
    // struct that its type names.
    unsafe {
        let frame = &*frame;
        let extension = frame.header.extension_start;
        if extension.as_ref().is_some_and(|base| base.type_ == EXTENSION_METADATA) {
            let metadata = &mut *(*extension.cast::<XLA_FFI_Metadata_Extension>()).metadata;
            metadata.api_version = XLA_FFI_Api_Version {
                header: header::<XLA_FFI_Api_Version>(),
                major_version: VERSION.0,
                minor_version: VERSION.1,
            };
            metadata.traits = 0;
            return Handle::default();
        }
        if frame.stage != STAGE_EXECUTE {
            return Handle::default();
        }
        let call = Call {
            inputs: sys::slice(frame.args.buffers, frame.args.size),
            results: sys::slice(frame.rets.buffers, frame.rets.size),
            taken: 0,
            attributes: &frame.attrs,
            pool: Pool { api: &*frame.api, context: frame.ctx },
        };
        let message = match catch_unwind(AssertUnwindSafe(|| H::run(call))) {
            Ok(Ok(())) => return Handle::default(),
            Ok(Err(cause)) => cause,
            Err(panic) => format!("{} panicked: {}", H::NAME, panic_message(&*panic)),
        };
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        ((*frame.api).error_create)(&mut XLA_FFI_Error_Create_Args {
            header: header::<XLA_FFI_Error_Create_Args>(),
            message: message.as_ptr(),
            errc: ERROR_INTERNAL,
        })
    }
}

/// What a panic said.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

fn header<T>() -> Header {
    Header { struct_size: size_of::<T>(), extension_start: std::ptr::null_mut() }
}
