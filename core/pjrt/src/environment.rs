//! Shows a plugin other environment variables than the program's, while it starts.
//!
//! XLA takes its log level and a few process-wide flags from the environment only. `setenv` may
//! free the table under a thread that is reading it, and plugins start in programs that have
//! threads, such as tests. So this swaps the whole table for another, and frees neither.

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Runs `body` with the given variables set, and then restores the environment.
pub(crate) fn with<T>(variables: &[(&str, &str)], body: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `environ` is an aligned pointer that lives as long as the process. Whoever writes it
    // through `setenv` has promised that no other thread is using the environment.
    let table = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let before = table.load(Ordering::Acquire);

    let set = |(name, value): &(&str, &str)| CString::new(format!("{name}={value}")).ok();
    let ours: Vec<_> = variables.iter().filter_map(set).map(CString::into_raw).collect();
    let is_replaced = |entry: &*mut c_char| {
        // SAFETY: entries of the environment are C strings.
        let name = unsafe { CStr::from_ptr(*entry) }.to_bytes().split(|&byte| byte == b'=').next();
        variables.iter().any(|(ours, _)| Some(ours.as_bytes()) == name)
    };
    let (hidden, kept): (Vec<_>, Vec<_>) = entries(before).into_iter().partition(is_replaced);
    publish(table, [&kept[..], &ours].concat());
    let result = body();

    // The plugin may have set variables of its own meanwhile. Those stay.
    let mut after = entries(table.load(Ordering::Acquire));
    after.retain(|entry| !is_replaced(entry));
    publish(table, [after, hidden].concat());
    result
}

fn entries(table: *mut *mut c_char) -> Vec<*mut c_char> {
    // SAFETY: a table that is not null ends with a null entry, and reading stops there.
    let entry = |index| (!table.is_null()).then(|| unsafe { *table.add(index) });
    (0..).map_while(entry).take_while(|entry| !entry.is_null()).collect()
}

fn publish(table: &AtomicPtr<*mut c_char>, mut entries: Vec<*mut c_char>) {
    entries.push(std::ptr::null_mut());
    table.store(entries.leak().as_mut_ptr(), Ordering::Release);
}

#[cfg(test)]
mod tests {
    #[test]
    fn variables_are_set_and_then_restored() {
        let read = || ["PATH", "GRADLO_ONLY_INSIDE"].map(|name| std::env::var(name).ok());
        let before = read();
        let path = format!("{}:/extra", before[0].as_ref().unwrap());
        let inside = super::with(&[("PATH", &path), ("GRADLO_ONLY_INSIDE", "1")], read);
        assert_eq!(inside, [Some(path), Some("1".into())]);
        assert_eq!(read(), before);
    }
}
