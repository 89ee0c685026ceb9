//! The processes of a job, below all tensors: who they are, how they meet, how they notice a
//! failure, and the collectives between their CPUs.
//!
//! [`detect`] reads a process's [`Seat`] from its environment, and [`Job::join`] takes it. Errors
//! are messages that name their cause.

mod activity;
mod detect;
mod job;
pub mod mpi;
mod nodes;
pub mod replay;
mod secret;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use activity::Guard;
pub use detect::{FREE_PORTS, Given, Seat, address, detect};
pub use job::{ENDED_BY_PEER, Job, Terms};
pub use secret::Secret;

/// A result whose error is a message.
pub type Result<T> = std::result::Result<T, String>;

/// Locks a mutex whose data a panic cannot leave half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(format!("gradlo-{name}")).spawn(body);
    thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}

/// Names some processes, such as `processes 1, 2 and 5`.
fn processes(names: impl IntoIterator<Item: ToString>) -> String {
    const LISTED: usize = 8;
    let mut names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    let more = names.split_off(names.len().min(LISTED)).len();
    names.extend((more > 0).then(|| format!("{more} more")));
    match &names[..] {
        [first @ .., last] if !first.is_empty() => {
            format!("processes {} and {last}", first.join(", "))
        }
        _ => format!("process {}", names.concat()),
    }
}
