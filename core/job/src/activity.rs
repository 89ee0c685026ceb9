//! What a process is doing, as its heartbeats report it.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Activity {
    /// It compiles, computes its part of a step, or has lifted the deadline.
    Busy,
    /// It waits for other processes.
    Blocked,
    /// An accelerator has a step, and does not tell whether it computes or waits.
    Running,
    /// None of those: it is in the user's code.
    Own,
}

#[derive(Default)]
pub(crate) struct Gauges {
    pub busy: AtomicI64,
    pub blocked: AtomicI64,
    pub running: AtomicI64,
    pub lifted: AtomicI64,
    /// Rises whenever something that involves other processes begins or ends.
    pub progress: AtomicU64,
}

impl Gauges {
    pub fn activity(&self) -> Activity {
        let gauges = [
            (&self.busy, Activity::Busy),
            (&self.blocked, Activity::Blocked),
            (&self.lifted, Activity::Busy),
            (&self.running, Activity::Running),
        ];
        gauges.iter().find(|(gauge, _)| gauge.load(Relaxed) > 0).map_or(Activity::Own, |at| at.1)
    }
}

/// Marks what the process is doing, until it is dropped.
#[must_use]
pub struct Guard(&'static AtomicI64, i64);

impl Guard {
    pub(crate) fn new(gauge: &'static AtomicI64, amount: i64) -> Self {
        gauge.fetch_add(amount, Relaxed);
        Self(gauge, amount)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
