//! Keeps the large buffers that the CPU plugin frees, and hands them out again.
//!
//! The plugin allocates the temporaries and results of each run anew, and has no option for an
//! allocator. glibc gives large blocks back to the system, and faulting them in again took a fifth
//! of a transformer's step. So the plugin's own calls of `posix_memalign` and `free` are pointed at
//! this cache, which leaves the rest of the process alone. Every block still comes from the C
//! library, so it does no harm if one is allocated or freed by another way.

mod imports;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PAGE: usize = 1 << 12;
const LARGE_PAGE: usize = 1 << 21;
/// The C library reuses smaller blocks well.
const KEPT_FROM: usize = 1 << 16;
/// How far blocks in use and spare ones may together exceed the most that were ever in use.
const SLACK: usize = 1 << 24;
const MAX_SPARE: usize = 1 << 12;
/// A block that goes unused this long is given back.
const PATIENCE: Duration = Duration::from_secs(2);

struct Cache {
    /// The address and size of each, and when it was freed. The latest is last.
    spare: Vec<(usize, usize, Instant)>,
    /// The size of each block in use, by its address.
    lent: BTreeMap<usize, usize>,
    in_use: usize,
    most_in_use: usize,
    is_watched: bool,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache {
        spare: Vec::new(),
        lent: BTreeMap::new(),
        in_use: 0,
        most_in_use: 0,
        is_watched: false,
    });
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For the loaded library that holds `address`.
pub(crate) fn install(address: usize) {
    let hooks = [(c"posix_memalign", allocate as *const c_void), (c"free", free as *const c_void)];
    // SAFETY: each has the signature and keeps the contract of the function that it stands for.
    unsafe { imports::redirect(address, &hooks) };
}

impl Cache {
    /// Gives the oldest `count` blocks back.
    fn release(&mut self, count: usize) {
        for (address, ..) in self.spare.drain(..count) {
            // SAFETY: the block is the C library's, and nobody else has it.
            unsafe { libc::free(std::ptr::with_exposed_provenance_mut(address)) };
        }
    }

    fn lend(&mut self, address: usize, size: usize) {
        self.in_use = self.in_use + size - self.lent.insert(address, size).unwrap_or(0);
        self.most_in_use = self.most_in_use.max(self.in_use);
    }

    fn take(&mut self, size: usize) -> Option<usize> {
        let at =
            self.spare.iter().rposition(|block| (size..=size + size / 8).contains(&block.1))?;
        let (address, size, _) = self.spare.remove(at);
        self.lend(address, size);
        Some(address)
    }

    /// Gives back what would raise the peak, if a new block of `size` were added.
    fn make_room(&mut self, size: usize) {
        let needed = self.in_use.saturating_add(size);
        let mut room = self.most_in_use.saturating_sub(needed) + SLACK;
        let fits = |block: &&(usize, usize, _)| {
            room.checked_sub(block.1).map(|left| room = left).is_some()
        };
        let kept = self.spare.iter().rev().take(MAX_SPARE).take_while(fits).count();
        self.release(self.spare.len() - kept);
    }
}

unsafe extern "C" fn allocate(out: *mut *mut c_void, alignment: usize, size: usize) -> c_int {
    // SAFETY: `out` can be written, as `posix_memalign` asks. The advice covers only the new block.
    unsafe {
        if size < KEPT_FROM || alignment > PAGE {
            return libc::posix_memalign(out, alignment, size);
        }
        let mut cache = cache();
        if let Some(address) = cache.take(size) {
            *out = std::ptr::with_exposed_provenance_mut(address);
        } else {
            cache.make_room(size);
            let alignment = if size >= LARGE_PAGE { LARGE_PAGE } else { PAGE };
            if libc::posix_memalign(out, alignment, size) != 0 {
                let count = cache.spare.len();
                cache.release(count);
                if let error @ 1.. = libc::posix_memalign(out, PAGE, size) {
                    return error;
                }
            }
            // Large pages spare most faults, and the misses of the address cache. They are a wish.
            libc::madvise(*out, size - size % LARGE_PAGE, libc::MADV_HUGEPAGE);
            cache.lend((*out).addr(), size);
        }
        0
    }
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the block is null or the C library's, and the caller gives it up.
    unsafe {
        if !block.addr().is_multiple_of(PAGE) || block.is_null() {
            return libc::free(block);
        }
        let mut cache = cache();
        let size = cache.lent.remove(&block.addr()).unwrap_or(0);
        cache.in_use -= size;
        // A block that was freed by another way leaves its entry to the next at that address.
        if size == 0 || size > libc::malloc_usable_size(block) {
            return libc::free(block);
        }
        cache.spare.push((block.expose_provenance(), size, Instant::now()));
        if !cache.is_watched {
            cache.is_watched =
                std::thread::Builder::new().name("gradlo-memory".into()).spawn(watch).is_ok();
        }
    }
}

/// Gives idle blocks back, until there are none.
fn watch() {
    loop {
        std::thread::sleep(PATIENCE / 2);
        let mut cache = cache();
        let idle = cache.spare.partition_point(|block| block.2.elapsed() >= PATIENCE);
        if idle > 0 {
            cache.release(idle);
            cache.most_in_use =
                cache.in_use + cache.spare.iter().map(|block| block.1).sum::<usize>();
        }
        if cache.spare.is_empty() && idle > 0 {
            cache.is_watched = false;
            drop(cache);
            return crate::return_freed_memory();
        }
    }
}
