//! A bounded map from byte strings, shared by the caches of traces and of executables.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Everything that was hashed into it, verbatim, so that equal keys mean equal inputs.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Key(SmallVec<[u8; 256]>);

impl Key {
    pub fn push(&mut self, value: &(impl Hash + ?Sized)) {
        value.hash(self);
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Write for Key {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.extend_from_slice(text.as_bytes());
        Ok(())
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, self.as_bytes())
    }
}

/// Forgets the entry that has gone unused longest. No lock is held while a value is being made.
pub(crate) struct Cache<V> {
    capacity: usize,
    state: Mutex<State<V>>,
}

struct State<V> {
    clock: u64,
    entries: FxHashMap<Box<[u8]>, (u64, V)>,
}

impl<V: Clone> Cache<V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::new(State { clock: 0, entries: FxHashMap::default() }) }
    }

    pub fn get(&self, key: &[u8]) -> Option<V> {
        let State { clock, entries } = &mut *lock(&self.state);
        let (used, value) = entries.get_mut(key)?;
        *clock += 1;
        *used = *clock;
        Some(value.clone())
    }

    pub fn insert(&self, key: &[u8], value: V) {
        let State { clock, entries } = &mut *lock(&self.state);
        *clock += 1;
        entries.insert(key.into(), (*clock, value));
        if entries.len() > self.capacity {
            let oldest = entries.values().map(|(used, _)| *used).min();
            entries.retain(|_, (used, _)| Some(*used) != oldest);
        }
    }

    /// The value at `key`, made now if it is absent. A failure leaves nothing behind.
    pub fn get_or_make<E>(&self, key: &[u8], make: impl FnOnce() -> Result<V, E>) -> Result<V, E> {
        match self.get(key) {
            Some(value) => Ok(value),
            None => make().inspect(|value| self.insert(key, value.clone())),
        }
    }
}

/// Locks a mutex whose data a panic cannot leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::Cache;

    #[test]
    fn forgets_the_least_recently_used_and_keeps_no_failure() {
        let cache = Cache::new(2);
        cache.insert(b"a", 1);
        cache.insert(b"b", 2);
        cache.get(b"a");
        assert_eq!(cache.get_or_make(b"c", || Err("failed")), Err("failed"));
        assert_eq!(cache.get_or_make::<()>(b"c", || Ok(3)), Ok(3));
        assert_eq!([b"a", b"b", b"c"].map(|key| cache.get(key)), [Some(1), None, Some(3)]);
    }
}
