//! Lends the buffers of several threads to the last of them that arrives.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::lock;

pub struct Rendezvous {
    state: Mutex<State>,
    done: Condvar,
}

struct State {
    slots: Vec<Option<(*const [u8], *mut [u8])>>,
    arrived: usize,
    round: u64,
}

// SAFETY: the pointers stand for `&[u8]` and `&mut [u8]`, which are `Send`.
unsafe impl Send for State {}

impl Rendezvous {
    pub fn new(threads: usize) -> Self {
        let state = State { slots: vec![None; threads], arrived: 0, round: 0 };
        Self { state: Mutex::new(state), done: Condvar::new() }
    }

    /// Returns when each slot has been filled and one thread has done `work` on all. If that
    /// panics, the others never return.
    pub fn join(
        &self,
        slot: usize,
        input: &[u8],
        output: &mut [u8],
        work: impl FnOnce(&[&[u8]], &mut [&mut [u8]]),
    ) {
        let mut state = lock(&self.state);
        assert!(state.slots[slot].is_none(), "a device is in two collectives at once");
        state.slots[slot] = Some((input, output));
        state.arrived += 1;
        if state.arrived < state.slots.len() {
            let round = state.round;
            while state.round == round {
                state = self.done.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            return;
        }
        // SAFETY: each pair was lent by a thread that stays in this function, and leaves it alone,
        // until the round ends below. No slot can be filled again before that.
        let lent = |&(input, output): &(*const [u8], *mut [u8])| unsafe { (&*input, &mut *output) };
        let (inputs, mut outputs): (Vec<_>, Vec<_>) =
            state.slots.iter().flatten().map(lent).unzip();
        drop(state);
        work(&inputs, &mut outputs);
        let mut state = lock(&self.state);
        state.slots.fill(None);
        (state.arrived, state.round) = (0, state.round + 1);
        drop(state);
        self.done.notify_all();
    }
}
