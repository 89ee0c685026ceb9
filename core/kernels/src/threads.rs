//! The threads that kernels share.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// The number of cores that this process may use.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Not rayon's global pool: its threads may be a user's, blocked on the result being computed.
///
/// The first kernel call starts these threads, so they inherit its floating-point mode (XLA
/// flushes subnormals) and a task gives the same bits on any thread.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().num_threads((cores() - 1).max(1));
    builder.thread_name(|index| format!("gradlo-kernel-{index}")).build().ok()
});

/// Runs `task` once for each index below `count`, on at most `threads` threads with the caller's.
///
/// Kernels are too short for a scope, which sleeps until even a helper that found no work has
/// woken. The caller waits, awake, only for tasks that have begun.
pub(crate) fn for_each(count: usize, threads: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = threads.min(count);
    let Some(helpers) = (threads > 1).then(|| HELPERS.as_ref()).flatten() else {
        return (0..count).for_each(task);
    };
    // SAFETY: only the lifetime changes. A raw pointer may dangle, and `work` says when it is read.
    let task = unsafe {
        std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task)
    };
    let job = Arc::new(Job {
        task,
        count,
        claimed: AtomicUsize::new(0),
        ended: AtomicUsize::new(0),
        panic: Mutex::new(None),
    });
    for job in std::iter::repeat_n(job.clone(), threads - 1) {
        helpers.spawn(move || job.work());
    }
    job.work();
    while job.ended.load(Ordering::Acquire) < count {
        std::thread::yield_now();
    }
    if let Some(panic) = job.panic.lock().ok().and_then(|mut panic| panic.take()) {
        resume_unwind(panic);
    }
}

/// As [`for_each`], with a task for each stretch of `len` values of `out`.
pub(crate) fn for_each_chunk<T: Send>(
    out: &mut [T],
    len: usize,
    threads: usize,
    task: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let chunks: Vec<_> = out.chunks_mut(len).map(Mutex::new).collect();
    for_each(chunks.len(), threads, &|index| {
        task(index, &mut chunks[index].lock().expect("only this task has the lock"));
    });
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    claimed: AtomicUsize,
    ended: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `task` stands for a shared reference to something `Sync`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        let claim = || {
            Some(self.claimed.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < self.count)
        };
        for index in std::iter::from_fn(claim) {
            // SAFETY: `for_each` keeps the task borrowed until every index has ended, and this one
            // has not.
            let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) }));
            if let (Err(panic), Ok(mut slot)) = (outcome, self.panic.lock()) {
                *slot = Some(panic);
            }
            self.ended.fetch_add(1, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "task 7")]
    fn a_panic_reaches_the_caller() {
        super::for_each(100, 3, &|index| assert!(index != 7, "task {index}"));
    }
}
