//! What gradlo asks of the C library: of its allocator, from which XLA takes the buffers of each
//! run, and of the end of the process.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

/// Has glibc reuse freed buffers of up to 32 MiB. Left alone it hands them back to the system, and
/// faulting them in again can take several times as long as an operation on them.
///
/// A user who has tuned the allocator keeps their settings.
pub(crate) fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if ["MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"]
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        // SAFETY: the call takes no pointers and locks the allocator. It only moves two thresholds,
        // which `free` also moves while other threads allocate.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
        }
    }
}

static AT_WORK: AtomicUsize = AtomicUsize::new(0);

/// While one lives, the plugin may be compiling or running on some thread.
pub(crate) struct AtWork(());

impl AtWork {
    pub fn begin() -> Self {
        let _ = AT_THREAD_END.try_with(|_| ());
        AT_WORK.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for AtWork {
    fn drop(&mut self) {
        AT_WORK.fetch_sub(1, Ordering::Release);
    }
}

/// The plugin adds destructors as it works, and the latest runs first. Those of the exiting
/// thread's own values come before them all, so the main thread puts the handler in front once
/// more.
struct ThreadEnd;

thread_local!(static AT_THREAD_END: ThreadEnd = const { ThreadEnd });

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the calls take nothing and cannot fail.
        if unsafe { libc::gettid() == libc::getpid() } {
            skip_destructors_while_at_work();
        }
    }
}

/// Has a process that exits while the plugin is at work end at once, with its status. The plugin's
/// destructors would free what that work uses, and waiting for it might never end.
/// Call this after loading the plugin.
pub(crate) fn skip_destructors_while_at_work() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), state: *mut c_void) -> c_int;
        }
        extern "C" fn end(status: c_int, _: *mut c_void) {
            if AT_WORK.load(Ordering::Acquire) > 0 {
                // SAFETY: a null stream stands for all of C's; Rust has flushed its own.
                unsafe {
                    libc::fflush(std::ptr::null_mut());
                    libc::_exit(status);
                }
            }
        }
        // SAFETY: the declaration is glibc's, and the handler is a static function without state.
        unsafe { on_exit(end, std::ptr::null_mut()) };
    }
}
