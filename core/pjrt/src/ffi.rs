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

    /// Fills the outputs. A panic becomes an error of the run.
    fn run(call: Call<'_>);
}

/// One call of a [`Handler`]. Its methods panic if the program passed something else.
pub struct Call<'a> {
    inputs: &'a [&'a XLA_FFI_Buffer],
    outputs: std::slice::Iter<'a, &'a XLA_FFI_Buffer>,
    attributes: &'a XLA_FFI_Attrs,
}

impl<'a> Call<'a> {
    /// The shape and values of the operand at `index`.
    pub fn input<T: Element>(&self, index: usize) -> (&'a [usize], &'a [T]) {
        let (dims, values) = contents::<T>(self.inputs[index]);
        // SAFETY: XLA keeps operands unchanged during the call, and `output` refuses aliases.
        (dims, unsafe { sys::slice(values.cast(), values.len()) })
    }

    /// The values of the next result.
    pub fn output<T: Element>(&mut self) -> &'a mut [T] {
        let buffer = self.outputs.next().expect("the call has no more results");
        self.exclusive(buffer, contents(buffer).1)
    }

    /// The operand at `index`, of any type, as bytes.
    pub fn input_bytes(&self, index: usize) -> &'a [u8] {
        let bytes = bytes(self.inputs[index]);
        // SAFETY: as in `input`.
        unsafe { sys::slice(bytes.cast(), bytes.len()) }
    }

    /// The next result as bytes. Those of booleans must end up 0 or 1.
    pub fn output_bytes(&mut self) -> &'a mut [u8] {
        let buffer = self.outputs.next().expect("the call has no more results");
        self.exclusive(buffer, bytes(buffer))
    }

    fn exclusive<T>(&self, buffer: &XLA_FFI_Buffer, values: *mut [T]) -> &'a mut [T] {
        if values.is_empty() {
            return &mut [];
        }
        assert!(self.inputs.iter().all(|input| input.data != buffer.data), "aliased result");
        // SAFETY: XLA gives each result memory of its own, and each is handed out once.
        unsafe { &mut *values }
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

/// A type that a handler can read and write.
///
/// # Safety
/// It has the size of `TYPE`, and any bytes are a value of it.
pub unsafe trait Element: 'static {
    /// What XLA calls it.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($type:ty: $name:ident),*) => {$(
        // SAFETY: it is a number of that size.
        unsafe impl Element for $type {
            const TYPE: ElementType = ElementType::$name;
        }
    )*};
}
elements!(f32: F32, f64: F64, i32: S32, u32: U32);

fn contents<T: Element>(buffer: &XLA_FFI_Buffer) -> (&[usize], *mut [T]) {
    assert_eq!(buffer.dtype, T::TYPE as i32, "the buffer does not hold {:?}", T::TYPE);
    // SAFETY: a buffer has `rank` dimensions.
    let dims = unsafe { sys::slice(buffer.dims, buffer.rank) };
    (dims, std::ptr::slice_from_raw_parts_mut(buffer.data.cast(), dims.iter().product()))
}

fn bytes(buffer: &XLA_FFI_Buffer) -> *mut [u8] {
    use ElementType::*;
    let mut known = [Pred, S8, S16, S32, S64, U8, U16, U32, U64, F16, F32, F64].into_iter();
    let element = known.find(|&element| element as i32 == buffer.dtype);
    let element = element.or((buffer.dtype == BF16).then_some(Bf16)).expect("an unknown dtype");
    // SAFETY: a buffer has `rank` dimensions.
    let len: usize = unsafe { sys::slice(buffer.dims, buffer.rank) }.iter().product();
    std::ptr::slice_from_raw_parts_mut(buffer.data.cast(), len * element.size())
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
            outputs: sys::slice(frame.rets.buffers, frame.rets.size).iter(),
            attributes: &frame.attrs,
        };
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| H::run(call))) else {
            return Handle::default();
        };
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let message = CString::new(format!("the kernel {} panicked: {text}", H::NAME));
        let message = message.unwrap_or_default();
        ((*frame.api).error_create)(&mut XLA_FFI_Error_Create_Args {
            header: header::<XLA_FFI_Error_Create_Args>(),
            message: message.as_ptr(),
            errc: ERROR_INTERNAL,
        })
    }
}

fn header<T>() -> Header {
    Header { struct_size: size_of::<T>(), extension_start: std::ptr::null_mut() }
}
