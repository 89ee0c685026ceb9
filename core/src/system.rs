//! What gradlo asks of the C allocator, from which XLA takes the buffers of each run.

#![allow(unsafe_code)]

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
