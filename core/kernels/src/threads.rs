//! Shares a kernel's tasks with the threads of a pool that someone else owns.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The number of cores that this process may use.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Work for another thread. It ends soon after the kernels do, and may be run late or not at all.
pub type Task = Box<dyn FnOnce() + Send>;

/// The threads that a kernel may ask for help.
///
/// All kernels of the process share one budget: a helper joins only while fewer than `count`
/// threads are in kernels. So eight devices on two cores get no help, but the last of them does.
#[derive(Clone, Copy)]
pub struct Threads<'a> {
    count: usize,
    /// The most that work on one call, with the caller.
    limit: usize,
    start: &'a (dyn Fn(Task) + Sync),
}

/// The threads that are running tasks.
static BUSY: AtomicUsize = AtomicUsize::new(0);

/// The helpers that are looking for a job, and the jobs that they may join.
static LOOKING: AtomicUsize = AtomicUsize::new(0);
static OPEN: Mutex<Vec<Arc<Job>>> = Mutex::new(Vec::new());
/// Counts the jobs that have been opened, so that looking takes no lock.
static OPENED: AtomicUsize = AtomicUsize::new(0);

/// How long a helper looks before it returns to its pool. Waking it again can take as long as a
/// small kernel, and the system may then put it on the caller's own core.
const PATIENCE: Duration = Duration::from_micros(300);

fn open_jobs() -> MutexGuard<'static, Vec<Arc<Job>>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Values that one thread reads or writes in about the time that another takes to wake.
pub(crate) const VALUES_PER_TASK: usize = 1 << 15;

impl<'a> Threads<'a> {
    /// Only the calling thread.
    pub const ONE: Threads<'static> = Threads { count: 1, limit: 1, start: &drop };

    /// `start` hands a task to a thread with the caller's floating-point mode.
    pub fn new(count: usize, start: &'a (dyn Fn(Task) + Sync)) -> Self {
        Self { count, limit: count.max(1), start }
    }

    pub(crate) fn limit(self) -> usize {
        self.limit
    }

    /// How many could work on a call that starts now, with the caller.
    pub(crate) fn free(self) -> usize {
        self.count.saturating_sub(BUSY.load(Ordering::Relaxed)).clamp(1, self.limit)
    }

    pub(crate) fn at_most(self, limit: usize) -> Self {
        Self { limit: self.limit.min(limit).max(1), ..self }
    }

    /// Runs `task` once for each index below `count`, and passes a panic on.
    ///
    /// Each core starts on the same stretch of the indices in every call, so that it finds in its
    /// cache what it wrote in the last kernel. Then it takes from the ends of the other stretches.
    ///
    /// Kernels are too short to sleep until even a helper that found no work has woken. The caller
    /// waits, awake, only for tasks that have begun.
    pub fn for_each(self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let mut helpers = self.limit.min(count).saturating_sub(1);
        if helpers == 0 {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes. A raw pointer may dangle, and `work` says when it is
        // read.
        let task = unsafe {
            std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task)
        };
        let ((claimed, ended, panic), budget) = (Default::default(), self.count);
        let (seats, homes) = (helpers.into(), helpers + 1);
        let home = |at| Mutex::new(at * count / homes..(at + 1) * count / homes);
        let homes = (0..homes).map(home).collect();
        let job = Arc::new(Job { task, count, seats, homes, claimed, ended, panic });
        BUSY.fetch_add(1, Ordering::Relaxed);
        let mut looking = LOOKING.load(Ordering::Relaxed);
        open_jobs().push(job.clone());
        OPENED.fetch_add(1, Ordering::Release);
        job.work(|left| {
            // Those that were looking when the job opened may not have arrived yet.
            let coming = std::mem::take(&mut looking).max(LOOKING.load(Ordering::Relaxed));
            let idle = budget.saturating_sub(BUSY.load(Ordering::Relaxed)).min(left);
            for _ in
                0..idle.min(job.seats.load(Ordering::Relaxed)).saturating_sub(coming).min(helpers)
            {
                helpers -= 1;
                (self.start)(Box::new(move || help(budget)));
            }
        });
        open_jobs().retain(|other| !Arc::ptr_eq(other, &job));
        BUSY.fetch_sub(1, Ordering::Relaxed);
        while job.ended.load(Ordering::Acquire) < count {
            std::thread::yield_now();
        }
        if let Some(panic) = job.panic.lock().ok().and_then(|mut panic| panic.take()) {
            resume_unwind(panic);
        }
    }

    /// As [`for_each`](Self::for_each), with a task for each item, which gets its index too.
    pub fn for_each_of<T: Send>(
        self,
        items: impl IntoIterator<Item = T>,
        task: &(dyn Fn(usize, T) + Sync),
    ) {
        let items: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
        self.for_each(items.len(), &|index| {
            let item = items[index].lock().ok().and_then(|mut item| item.take());
            task(index, item.expect("only this task takes it"));
        });
    }

    /// Shares out the rows of `out`, which are `width` long. A task gets the index of its first
    /// row.
    pub(crate) fn for_rows(
        self,
        out: &mut [f32],
        width: usize,
        cost: usize,
        task: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) {
        let rows = VALUES_PER_TASK.div_ceil(cost.max(1));
        let stretches = out.chunks_mut(rows * width.max(1));
        self.for_each_of(stretches, &|index, out| task(index * rows, out));
    }
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    /// How many more helpers may join.
    seats: AtomicUsize,
    /// The tasks that have not begun, in a stretch for each thread.
    homes: Vec<Mutex<Range<usize>>>,
    claimed: AtomicUsize,
    ended: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `task` stands for a shared reference to something `Sync`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

/// Joins open jobs while fewer than `budget` threads are busy, until there are no more.
fn help(budget: usize) {
    let (mut seen, mut since) = (None, Instant::now());
    let is_room = |busy: usize| (busy < budget).then_some(busy + 1);
    let mut is_wanted = LOOKING.fetch_add(1, Ordering::Relaxed) + 1 < budget;
    while is_wanted {
        let opened = Some(OPENED.load(Ordering::Acquire));
        if std::mem::replace(&mut seen, opened) == opened {
            std::thread::yield_now();
        } else if BUSY.fetch_update(Ordering::Relaxed, Ordering::Relaxed, is_room).is_ok() {
            let job = open_jobs().iter().find(|job| job.take_seat()).cloned();
            if let Some(job) = job {
                LOOKING.fetch_sub(1, Ordering::Relaxed);
                job.work(|_| ());
                LOOKING.fetch_add(1, Ordering::Relaxed);
                (seen, since) = (None, Instant::now());
            }
            BUSY.fetch_sub(1, Ordering::Relaxed);
        }
        is_wanted = since.elapsed() < PATIENCE && BUSY.load(Ordering::Relaxed) < budget;
    }
    LOOKING.fetch_sub(1, Ordering::Relaxed);
}

impl Job {
    fn take_seat(&self) -> bool {
        let take = |seats: usize| seats.checked_sub(1);
        self.claimed.load(Ordering::Relaxed) < self.count
            && self.seats.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok()
    }

    /// Before each task, `recruit` hears how many more there are.
    fn work(&self, mut recruit: impl FnMut(usize)) {
        let (mut step, own) = (0, rustix::thread::sched_getcpu());
        let claim = || {
            while step < self.homes.len() {
                let mut home = self.homes[(own + step) % self.homes.len()].lock().ok()?;
                match if step == 0 { home.next() } else { home.next_back() } {
                    Some(index) => return Some(index),
                    None => step += 1,
                }
            }
            None
        };
        for index in std::iter::from_fn(claim) {
            let left = self.count - 1 - self.claimed.fetch_add(1, Ordering::Relaxed);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                recruit(left);
                // SAFETY: `for_each` keeps the task borrowed until every index has ended, and this
                // one has not.
                unsafe { (*self.task)(index) }
            }));
            if let (Err(panic), Ok(mut slot)) = (outcome, self.panic.lock()) {
                *slot = Some(panic);
            }
            self.ended.fetch_add(1, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_and_helpers_share_one_budget_and_a_panic_reaches_the_caller() {
        let threads = Threads::new(3, &|task| drop(std::thread::spawn(task)));
        let (now, most) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let task = |_| {
            most.fetch_max(now.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(2));
            now.fetch_sub(1, Ordering::SeqCst);
        };
        // One caller is busy when the other starts, so there is room for one helper.
        BUSY.fetch_add(1, Ordering::Relaxed);
        threads.for_each(200, &task);
        BUSY.fetch_sub(1, Ordering::Relaxed);
        assert_eq!(most.load(Ordering::SeqCst), 2);

        let panics = || threads.for_each(100, &|index| assert!(index != 7, "task {index}"));
        let panic = catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
        assert_eq!(panic.downcast_ref::<String>().unwrap(), "task 7");
    }
}
