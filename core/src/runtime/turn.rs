//! The order in which runs on several devices start.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use gradlo_pjrt::Event;

use crate::Mesh;
use crate::cache::lock;

/// The ends of the latest runs on several CPU devices, and whether each involves other processes.
static IN_FLIGHT: Mutex<VecDeque<(Vec<Event>, bool)>> = Mutex::new(VecDeque::new());
/// Newer plugins deadlock when many queue up.
const MAX_IN_FLIGHT: usize = 2;

/// Runs must reach all their devices in the same order, so each starts while it has the turn.
pub(super) struct Turn(MutexGuard<'static, VecDeque<(Vec<Event>, bool)>>);

impl Turn {
    pub fn take() -> Self {
        Self(lock(&IN_FLIGHT))
    }

    /// A run that involves other processes blocks the threads of the plugin while it waits for
    /// them, so it overlaps with no other.
    pub fn wait_for_room(&mut self, mesh: &Mesh) {
        let is_alone = mesh.spans_processes() || self.0.iter().any(|run| run.1);
        while self.0.len() >= if is_alone { 1 } else { MAX_IN_FLIGHT } {
            // A failure is for those who read the results.
            self.0.pop_front().into_iter().flat_map(|run| run.0).for_each(|end| _ = end.wait());
        }
    }

    pub fn note(&mut self, mesh: &Mesh, ends: impl Iterator<Item = Event>) {
        if mesh.is_on_cpu() {
            let wanted = if mesh.spans_processes() { usize::MAX } else { 1 };
            self.0.push_back((ends.take(wanted).collect(), mesh.spans_processes()));
        }
    }
}
