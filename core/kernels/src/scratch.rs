//! Working memory that each thread keeps from call to call, so that it stays in cache and costs no
//! page faults.

use std::cell::{Cell, OnceCell};
use std::ops::{Deref, DerefMut};

use memmap2::MmapRaw;

use crate::simd::MAX_LANES;

/// The floats that a thread keeps at most. Pages that are never touched cost nothing. A memory
/// checker sees the ends of a block only if that is an allocation of its own.
const CAPACITY: usize = if cfg!(memcheck) { 0 } else { 1 << 22 };

#[derive(Default)]
struct Stack {
    memory: OnceCell<Option<MmapRaw>>,
    top: Cell<usize>,
    borrowers: Cell<usize>,
}

thread_local!(static STACK: Stack = Stack::default());

/// Floats with arbitrary values. It is dropped by the kernel that made it.
pub(crate) enum Scratch {
    /// With the top of the stack before and after it.
    Kept(*mut [f32], [usize; 2]),
    Own(Vec<f32>),
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        STACK.with(|stack| {
            let ends = [stack.top.get(), stack.top.get() + len.next_multiple_of(MAX_LANES)];
            let Some(memory) =
                stack.memory.get_or_init(map).as_ref().filter(|_| ends[1] <= CAPACITY)
            else {
                // A panic fails the run, where a failed allocation would end the process.
                let own = bytemuck::try_zeroed_vec(len);
                return Self::Own(
                    own.unwrap_or_else(|()| panic!("out of memory for {len} floats")),
                );
            };
            stack.top.set(ends[1]);
            stack.borrowers.update(|count| count + 1);
            let start = memory.as_mut_ptr().cast::<f32>().wrapping_add(ends[0]);
            Self::Kept(std::ptr::slice_from_raw_parts_mut(start, len), ends)
        })
    }
}

fn map() -> Option<MmapRaw> {
    let memory = memmap2::MmapMut::map_anon(CAPACITY * size_of::<f32>()).ok()?;
    // On large pages, a block is spread evenly over the second-level cache. They are only a wish.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Some(memory.into())
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            // SAFETY: the stretch lies in this thread's map, and is not lent again until the drop.
            Self::Kept(values, _) => unsafe { &**values },
            Self::Own(values) => values,
        }
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        match self {
            // SAFETY: as above.
            Self::Kept(values, _) => unsafe { &mut **values },
            Self::Own(values) => values,
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let Self::Kept(_, [before, after]) = *self else { return };
        STACK.with(|stack| {
            stack.borrowers.update(|count| count - 1);
            match stack.borrowers.get() {
                0 => stack.top.set(0),
                _ if stack.top.get() == after => stack.top.set(before),
                _ => {}
            }
        });
    }
}
