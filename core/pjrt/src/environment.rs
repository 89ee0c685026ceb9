//! Sets environment variables for a native library, in a program that may have threads.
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

/// Runs `body` with the given variables set, and then gives them their old values back. Those that
/// `body` sets stay.
pub fn with<T>(variables: &[(&str, &str)], body: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let hidden = replace(variables, spelled(variables));
    let result = body();
    replace(variables, hidden);
    result
}

/// Sets variables for good, for a library that reads them long after its start.
pub fn set(variables: &[(&str, &str)]) {
    replace(variables, spelled(variables));
}

fn spelled(variables: &[(&str, &str)]) -> Vec<*mut c_char> {
    let entry = |(name, value): &(&str, &str)| CString::new(format!("{name}={value}")).ok();
    variables.iter().filter_map(entry).map(CString::into_raw).collect()
}

/// Puts `new` in the place of the entries with the names of `variables`, and returns those.
fn replace(variables: &[(&str, &str)], new: Vec<*mut c_char>) -> Vec<*mut c_char> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `environ` is an aligned pointer that lives as long as the process. Whoever writes it
    // through `setenv` has promised that no other thread is using the environment.
    let table = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let is_replaced = |entry: &*mut c_char| {
        // SAFETY: entries of the environment are C strings.
        let name = unsafe { CStr::from_ptr(*entry) }.to_bytes().split(|&byte| byte == b'=').next();
        variables.iter().any(|(ours, _)| Some(ours.as_bytes()) == name)
    };
    let (old, kept): (Vec<_>, Vec<_>) =
        entries(table.load(Ordering::Acquire)).into_iter().partition(is_replaced);
    publish(table, [kept, new].concat());
    old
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
        let read = || ["PATH", "SET_ONLY_INSIDE"].map(|name| std::env::var(name).ok());
        let before = read();
        let path = format!("{}:/extra", before[0].as_ref().unwrap());
        let inside = super::with(&[("PATH", &path), ("SET_ONLY_INSIDE", "1")], read);
        assert_eq!(inside, [Some(path), Some("1".into())]);
        assert_eq!(read(), before);
    }
}
