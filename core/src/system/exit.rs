//! Ends the process safely, while the plugin or the job may still be at work.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use gradlo_job::Job;

use crate::cache::lock;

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
/// thread's own values come before them all, so a thread that ends puts the handler in front once
/// more.
struct ThreadEnd;

thread_local!(static AT_THREAD_END: ThreadEnd = const { ThreadEnd });

/// Most threads end without ending the process, and each leaves its handler's few bytes behind.
const MAX_HANDLERS: usize = 1 << 14;

/// The plugin adds its destructors as a new program starts, and is given this long for it.
const SET_UP: Duration = Duration::from_millis(200);
static NEWEST_PROGRAM: Mutex<Option<Instant>> = Mutex::new(None);

pub(crate) fn note_new_program() {
    *lock(&NEWEST_PROGRAM) = Some(Instant::now());
}

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        static HANDLERS: AtomicUsize = AtomicUsize::new(0);
        // A destructor that is added in the instant after the handler would still run first.
        let newest = *lock(&NEWEST_PROGRAM);
        while is_at_work() && newest.is_some_and(|made| made.elapsed() < SET_UP) {
            std::thread::sleep(SET_UP / 200);
        }
        if is_at_work() && HANDLERS.fetch_add(1, Ordering::Relaxed) < MAX_HANDLERS {
            skip_destructors_while_at_work();
        }
    }
}

fn is_at_work() -> bool {
    AT_WORK.load(Ordering::Acquire) > 0
}

static JOB: OnceLock<&'static Job> = OnceLock::new();

/// Has the process tell its job how it ends, and then skip the destructors of the libraries that
/// hold its connections.
pub(crate) fn leave_at_exit(job: &'static Job) {
    JOB.get_or_init(|| job);
    skip_destructors_while_at_work();
}

/// Ends a process whose job has failed. It takes no lock, since any thread may be stuck with one.
pub(crate) fn end_with_the_job(cause: &str) {
    let line = format!("gradlo: the job has failed: {cause}\n");
    // SAFETY: the line is borrowed during the call, and the second takes no pointer.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        libc::_exit(gradlo_job::ENDED_BY_PEER.into());
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn end_at_once(status: i32) {
    // SAFETY: a null stream stands for all of C's; Rust has flushed its own.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status);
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
            match JOB.get() {
                Some(job) => end_at_once(job.leave(status)),
                None if is_at_work() => end_at_once(status),
                None => {}
            }
        }
        // SAFETY: the declaration is glibc's, and the handler is a static function without state.
        unsafe { on_exit(end, std::ptr::null_mut()) };
    }
}
