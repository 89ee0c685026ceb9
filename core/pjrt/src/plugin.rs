//! A loaded plugin, and the one place through which its functions are called.

use std::path::Path;

use crate::sys::{self, Call, Handle};
use crate::{Client, Error, KeyValues, Result, environment, library};

/// The value of a client option or a compiler flag.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    String(String),
    Bool(bool),
    Int(i64),
    /// A compiler flag takes it as text, with commas.
    Ints(Vec<i64>),
    Float(f32),
}

/// A PJRT plugin. It stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Plugin {
    pub(crate) api: &'static sys::PJRT_Api,
    functions: &'static [Option<sys::Function>],
}

// SAFETY: the table never changes, and PJRT's functions may be called from any thread.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

impl Plugin {
    /// Loads the plugin at `path` and creates a client with the given options.
    ///
    /// The plugin is native code, and is trusted like the program itself. It sees `variables` in
    /// the environment while it starts; XLA reads `XLA_FLAGS` and its log level only then. The
    /// clients of several processes find each other through `store`.
    pub fn start(
        path: &Path,
        variables: &[(&str, &str)],
        options: &[(&str, Value)],
        store: Option<&'static dyn KeyValues>,
    ) -> Result<Client> {
        let start = || {
            let plugin = Self::load(path)?;
            Client::new(plugin, options, store).map_err(|error| format!("it cannot start: {error}"))
        };
        let failed = |reason| Error::Load { path: path.into(), reason };
        environment::with(variables, start).map_err(failed)
    }

    fn load(path: &Path) -> std::result::Result<Self, String> {
        // The loader would look for a bare file name on the library path.
        let api = library::open(&std::path::absolute(path).map_err(|error| error.to_string())?)?;
        let (major, minor) =
            (api.pjrt_api_version.major_version, api.pjrt_api_version.minor_version);
        let (our_major, our_minor) = sys::API_VERSION;
        if major != our_major || minor < our_minor {
            return Err(format!(
                "it has PJRT API {major}.{minor}, and gradlo needs {our_major}.{our_minor} or a \
                 later {our_major}.x"
            ));
        }
        let count = api.struct_size.saturating_sub(size_of_val(api)) / size_of::<sys::Function>();
        // SAFETY: function pointers fill the rest of the struct, whose size the plugin states.
        let functions = unsafe { sys::slice(std::ptr::from_ref(api).add(1).cast(), count) };
        let plugin = Self { api, functions };
        // SAFETY: the call has no arguments.
        let initialized = unsafe { plugin.call(sys::PJRT_Plugin_Initialize_Args::default()) };
        initialized.map(|_| plugin).map_err(|error| format!("it cannot start: {error}"))
    }

    /// Has the CPU plugin reuse the large buffers that it frees, so that a steady step costs no
    /// page faults. It needs glibc, and does nothing elsewhere.
    pub fn recycle_memory(&self) {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        crate::recycle::install(std::ptr::from_ref(self.api).addr());
    }

    /// Calls the function that takes `args`, and returns them with their outputs filled in.
    ///
    /// # Safety
    /// The pointers in `args` are what the header asks for.
    pub(crate) unsafe fn call<A: Call>(&self, mut args: A) -> Result<A> {
        let Some(&Some(function)) = self.functions.get(A::SLOT) else {
            return Err(Error::Call(format!("the plugin lacks {}", std::any::type_name::<A>())));
        };
        // SAFETY: the caller's promise; the function returns null or an error that we then own.
        unsafe { self.check(function((&raw mut args).cast())) }.map(|()| args)
    }

    /// Turns what a function returned into a `Result`.
    ///
    /// # Safety
    /// `error` is null, or an error of this plugin that the caller gives up.
    pub(crate) unsafe fn check(&self, error: Handle) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        let mut message = sys::PJRT_Error_Message_Args { error, ..Default::default() };
        let mut destroy = sys::PJRT_Error_Destroy_Args { error, ..Default::default() };
        // SAFETY: the error is alive until it is destroyed, after its message has been copied.
        unsafe {
            self.call_void(&mut message);
            let message = sys::string(message.message, message.message_size);
            self.call_void(&mut destroy);
            Err(Error::Call(message))
        }
    }

    /// # Safety
    /// As for `call`, for a function that returns nothing.
    unsafe fn call_void<A: Call>(&self, args: &mut A) {
        if let Some(&Some(function)) = self.functions.get(A::SLOT) {
            // SAFETY: this is the function's real signature, and the caller vouches for `args`.
            unsafe {
                std::mem::transmute::<sys::Function, unsafe extern "C" fn(*mut A)>(function)(args)
            }
        }
    }
}

/// Calls a function of the API with the given fields set and the rest zero. Needs `unsafe`.
macro_rules! call {
    ($plugin:expr, $args:ident { $($fields:tt)* }) => {
        $plugin.call($crate::sys::$args { $($fields)*, ..Default::default() })
    };
}
pub(crate) use call;
