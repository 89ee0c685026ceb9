//! Lends the buffers of several threads to the last of them that arrives.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::{Result, lock};

/// The inputs and outputs of one thread.
pub type Lent<'a> = (Vec<&'a [u8]>, Vec<&'a mut [u8]>);

pub struct Rendezvous {
    state: Mutex<State>,
    done: Condvar,
}

struct State {
    slots: Vec<Option<Lent<'static>>>,
    /// Whether a thread is at work on the buffers.
    is_working: bool,
    round: u64,
    /// Why some thread will never arrive.
    failure: Option<String>,
}

impl Rendezvous {
    pub fn new(threads: usize) -> Self {
        let slots = (0..threads).map(|_| None).collect();
        let state = State { slots, is_working: false, round: 0, failure: None };
        Self { state: Mutex::new(state), done: Condvar::new() }
    }

    /// Returns when each slot has been filled and one thread has done `work` on all, or when the
    /// rendezvous has been abandoned. If the work panics, the others never return.
    pub fn join(&self, slot: usize, lent: Lent, work: impl FnOnce(Vec<Lent>)) -> Result<()> {
        let mut state = lock(&self.state);
        assert!(state.slots[slot].is_none(), "a device is in two collectives at once");
        // SAFETY: only the lifetime changes. This thread stays here until it has taken the buffers
        // back, or the work on them has ended, and `work` cannot keep them.
        state.slots[slot] = Some(unsafe { std::mem::transmute::<Lent, Lent<'static>>(lent) });
        if state.slots.iter().any(Option::is_none) {
            let round = state.round;
            while state.round == round {
                if let Some(cause) = state.failure.clone().filter(|_| !state.is_working) {
                    state.slots[slot] = None;
                    return Err(cause);
                }
                state = self.done.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            return Ok(());
        }
        let all = state.slots.iter_mut().filter_map(Option::take).collect();
        state.is_working = true;
        drop(state);
        work(all);
        let mut state = lock(&self.state);
        (state.is_working, state.round) = (false, state.round + 1);
        drop(state);
        self.done.notify_all();
        Ok(())
    }

    /// Sends away those who wait, now and later.
    pub fn abandon(&self, cause: &str) {
        lock(&self.state).failure.get_or_insert_with(|| cause.into());
        self.done.notify_all();
    }
}
