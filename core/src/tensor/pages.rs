//! Memory for large host tensors. It is aligned as XLA likes, and recycled, since getting new
//! pages from the system costs several times as much as filling them with a batch.

use std::collections::VecDeque;
use std::sync::Mutex;

use memmap2::MmapMut;

use crate::cache::lock;

/// The most blocks that are kept for reuse, and the largest.
const SPARE_BLOCKS: usize = 4;
const SPARE_UP_TO: usize = 1 << 27;

static SPARE: Mutex<VecDeque<MmapMut>> = Mutex::new(VecDeque::new());

/// It is `None` only while it is dropped.
pub(super) struct Pages(Option<MmapMut>);

impl Pages {
    pub fn zeroed(len: usize) -> std::io::Result<Self> {
        let mut spare = lock(&SPARE);
        let used =
            spare.iter().position(|block| block.len() == len).and_then(|at| spare.remove(at));
        drop(spare);
        if let Some(mut block) = used {
            block.fill(0);
            return Ok(Self(Some(block)));
        }
        let block = MmapMut::map_anon(len)?;
        // Large pages spare most page faults. They are only a wish.
        #[cfg(target_os = "linux")]
        let _ = block.advise(memmap2::Advice::HugePage);
        Ok(Self(Some(block)))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut spare = lock(&SPARE);
        spare.extend(self.0.take().filter(|block| block.len() <= SPARE_UP_TO));
        if spare.len() > SPARE_BLOCKS {
            spare.pop_front();
        }
    }
}
