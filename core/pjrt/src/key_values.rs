//! The callbacks through which the clients of several processes find each other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::sys::{self, Handle};

/// A store that all processes of a job share. Plugins call it from any thread, at any time.
pub trait KeyValues: Sync {
    /// Sets a key.
    fn put(&self, key: &[u8], value: &[u8]) -> Result<(), String>;

    /// The value of a key, or `None` if nobody sets it within `patience`.
    fn get(&self, key: &[u8], patience: Duration) -> Result<Option<Vec<u8>>, String>;
}

type Store = &'static dyn KeyValues;

pub(crate) fn callbacks(store: Store) -> sys::PJRT_Client_Create_Args {
    let store = Box::<Store>::into_raw(Box::new(store)).cast();
    sys::PJRT_Client_Create_Args {
        kv_get_callback: get as Handle,
        kv_get_user_arg: store,
        kv_put_callback: put as Handle,
        kv_put_user_arg: store,
        kv_try_get_callback: try_get as Handle,
        kv_try_get_user_arg: store,
        ..Default::default()
    }
}

/// Runs a callback's work, and turns its failure into an error of the plugin's.
///
/// # Safety
/// Both pointers come from the callback's arguments.
unsafe fn answer(
    store: Handle,
    make_error: *const sys::CallbackError,
    work: impl FnOnce(Store) -> Result<Option<()>, String>,
) -> Handle {
    // SAFETY: this is the box that `callbacks` leaked.
    let store = unsafe { *store.cast::<Store>() };
    let (code, message) = match catch_unwind(AssertUnwindSafe(|| work(store))) {
        Ok(Ok(Some(()))) => return Handle::default(),
        Ok(Ok(None)) => (sys::ERROR_NOT_FOUND, "no process has set the key".into()),
        Ok(Err(cause)) => (sys::ERROR_UNAVAILABLE, cause),
        Err(_) => (sys::ERROR_UNAVAILABLE, "the store panicked".into()),
    };
    // SAFETY: the plugin copies the message.
    unsafe { (*make_error)(code, message.as_ptr(), message.len()) }
}

macro_rules! getter {
    ($name:ident, $type:ident, |$args:ident| $patience:expr) => {
        unsafe extern "C" fn $name($args: &mut sys::$type) -> Handle {
            // SAFETY: the key is valid during the call. The copy has room for the value, and the
            // plugin frees it with the deleter.
            unsafe {
                answer($args.user_arg, $args.callback_error, |store| {
                    let found = store.get(sys::slice($args.key, $args.key_size), $patience)?;
                    let Some(value) = found else { return Ok(None) };
                    let copy = libc::malloc(value.len().max(1)).cast::<u8>();
                    assert!(!copy.is_null(), "out of memory");
                    copy.copy_from(value.as_ptr(), value.len());
                    ($args.value, $args.value_size) = (copy, value.len());
                    $args.value_deleter_callback = Some(delete);
                    Ok(Some(()))
                })
            }
        }
    };
}

// A timeout beyond 24 days overflows on its way here.
getter!(get, PJRT_KeyValueGetCallback_Args, |args| {
    u64::try_from(args.timeout_in_ms).map_or(Duration::MAX, Duration::from_millis)
});
getter!(try_get, PJRT_KeyValueTryGetCallback_Args, |args| Duration::ZERO);

unsafe extern "C" fn delete(value: *mut u8) {
    // SAFETY: a getter allocated it, and the plugin calls this once.
    unsafe { libc::free(value.cast()) }
}

unsafe extern "C" fn put(args: &mut sys::PJRT_KeyValuePutCallback_Args) -> Handle {
    // SAFETY: the key and the value are valid during the call.
    unsafe {
        let (key, value) =
            (sys::slice(args.key, args.key_size), sys::slice(args.value, args.value_size));
        answer(args.user_arg, args.callback_error, |store| store.put(key, value).map(Some))
    }
}
