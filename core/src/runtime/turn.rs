//! The order in which runs on several devices start.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use gradlo_pjrt::Event;

use crate::Mesh;
use crate::cache::lock;

/// The ends of the latest runs on several CPU devices, and whether gradlo carries out their
/// collectives.
static IN_FLIGHT: Mutex<VecDeque<(Vec<Event>, bool)>> = Mutex::new(VecDeque::new());
/// Newer plugins deadlock when many queue up.
const MAX_IN_FLIGHT: usize = 2;

/// Runs must reach all their devices in the same order, so each starts while it has the turn.
pub(super) struct Turn(MutexGuard<'static, VecDeque<(Vec<Event>, bool)>>);

impl Turn {
    pub fn take() -> Self {
        Self(lock(&IN_FLIGHT))
    }

    /// A run whose collectives gradlo carries out blocks the threads of the plugin while it waits
    /// in them, so it overlaps with no other.
    pub fn wait_for_room(&mut self, is_bridged: bool) {
        let is_alone = is_bridged || self.0.iter().any(|run| run.1);
        while self.0.len() >= if is_alone { 1 } else { MAX_IN_FLIGHT } {
            // A failure is for those who read the results.
            self.0.pop_front().into_iter().flat_map(|run| run.0).for_each(|end| _ = end.wait());
        }
    }

    pub fn note(&mut self, mesh: &Mesh, is_bridged: bool, ends: impl Iterator<Item = Event>) {
        if mesh.is_on_cpu() {
            self.0.push_back((ends.collect(), is_bridged));
        }
    }
}
