//! The one handler of XLA's foreign interface, and the kernels that it calls.
//!
//! A program names a kernel by a number that follows from its name and settings, so an executable
//! from the disk finds it again once the program has been lowered.

use std::any::TypeId;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, PoisonError, RwLock, Weak};

use gradlo_pjrt::ffi::{Call, Handler, panic_message};
use rustc_hash::FxHashMap;

use super::KernelCall;
use crate::cache::Key;
use crate::profile::{Kind, Timed};

/// A kernel with its settings. Its program holds it, and so does each run of that.
pub(crate) struct Entry {
    name: String,
    /// The type and the bytes of the settings.
    key: (TypeId, Box<[u8]>),
    is_blocking: bool,
    run: Box<dyn Fn(&mut KernelCall) + Send + Sync>,
}

static ENTRIES: LazyLock<RwLock<FxHashMap<u64, Weak<Entry>>>> = LazyLock::new(RwLock::default);

/// The number serves for as long as the entry lives.
pub(super) fn register<S: Hash + Send + Sync + 'static>(
    (name, is_blocking): (&str, bool),
    settings: S,
    run: fn(&S, &mut KernelCall),
) -> (u64, Arc<Entry>) {
    let mut bytes = Key::default();
    bytes.push(&(name, &settings));
    let mut id = xxhash_rust::xxh3::xxh3_64(bytes.as_bytes()) >> 2;
    let key = (TypeId::of::<S>(), bytes.as_bytes().into());
    let mut entries = ENTRIES.write().unwrap_or_else(PoisonError::into_inner);
    while let Some(other) = entries.get(&id).and_then(Weak::upgrade) {
        if other.key == key {
            return (id, other);
        }
        id += 1;
    }
    if entries.len() == entries.capacity() {
        entries.retain(|_, entry| entry.strong_count() > 0);
    }
    let run = Box::new(move |call: &mut KernelCall| run(&settings, call));
    let entry = Arc::new(Entry { name: name.into(), key, is_blocking, run });
    entries.insert(id, Arc::downgrade(&entry));
    (id, entry)
}

/// The one handler.
pub(crate) struct Door;

impl Handler for Door {
    const NAME: &'static str = "gradlo";

    fn run(call: Call<'_>) -> Result<(), String> {
        let (id, pool) = (call.attribute("id") as u64, call.pool());
        let entry =
            ENTRIES.read().unwrap_or_else(PoisonError::into_inner).get(&id).and_then(Weak::upgrade);
        let entry = entry.ok_or("a kernel has outlived its program")?;
        let start = |task| pool.start(task);
        let mut call =
            KernelCall::new(call, gradlo_kernels::Threads::new(gradlo_kernels::cores(), &start));
        let label = || format!("{}{}", entry.name, call.describe());
        let _timed = (!entry.is_blocking).then(|| Timed::start(Kind::Kernel, label));
        catch_unwind(AssertUnwindSafe(|| (entry.run)(&mut call))).map_err(|panic| {
            format!("the kernel {} panicked: {}", entry.name, panic_message(&*panic))
        })?;
        call.outcome()
    }
}
