//! The completion of asynchronous work.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::plugin::call;
use crate::sys::Handle;
use crate::{Plugin, Result};

/// Becomes ready when some work has ended, well or badly.
pub struct Event {
    plugin: Plugin,
    handle: Handle,
}

// SAFETY: the handle is owned, and PJRT does not tie it to a thread.
unsafe impl Send for Event {}

type Callback = (Plugin, Box<dyn FnOnce(Result<()>) + Send>);

impl Event {
    /// # Safety
    /// `handle` is an event of `plugin` that the caller gives up.
    pub(crate) unsafe fn new(plugin: Plugin, handle: Handle) -> Self {
        Self { plugin, handle }
    }

    /// Whether the work has ended.
    pub fn is_ready(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        Ok(unsafe { call!(self.plugin, PJRT_Event_IsReady_Args { event: self.handle }) }?.is_ready)
    }

    /// Blocks until the work has ended, and returns its outcome.
    pub fn wait(self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.plugin, PJRT_Event_Await_Args { event: self.handle }) }.map(drop)
    }

    /// Calls `callback` with the outcome, on any thread, once the work has ended.
    pub fn on_ready(self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        unsafe extern "C" fn run(error: Handle, state: *mut c_void) {
            // SAFETY: PJRT calls this once, with the box made below and an error that is ours.
            let (outcome, callback) = unsafe {
                let (plugin, callback) = *Box::from_raw(state.cast::<Callback>());
                (plugin.check(error), callback)
            };
            // The panic hook has reported a panic, which must not unwind into C++.
            let _ = catch_unwind(AssertUnwindSafe(|| callback(outcome)));
        }
        // If the call fails this leaks, as it must: the work may still use what the callback owns.
        let user_arg =
            Box::<Callback>::into_raw(Box::new((self.plugin, Box::new(callback)))).cast();
        let event = self.handle;
        // SAFETY: the event is alive, and the callback outlasts it if need be.
        unsafe {
            call!(self.plugin, PJRT_Event_OnReady_Args { event, callback: Some(run), user_arg })
        }
        .map(drop)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and not used again.
        let _ = unsafe { call!(self.plugin, PJRT_Event_Destroy_Args { event: self.handle }) };
    }
}
