//! The threads that kernels share.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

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
pub(crate) fn for_each(count: usize, threads: usize, task: &(dyn Fn(usize) + Sync)) {
    let next = AtomicUsize::new(0);
    let work = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < count);
        std::iter::from_fn(claim).for_each(task);
    };
    let threads = threads.min(count);
    match (threads > 1).then(|| HELPERS.as_ref()).flatten() {
        None => work(),
        Some(helpers) => helpers.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| work()));
            work();
        }),
    }
}
