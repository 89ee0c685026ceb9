//! What a training loop needs around its step: checkpoints, metrics, progress and a clean stop.

#![warn(missing_debug_implementations, clippy::return_self_not_must_use)]

#[cfg(feature = "buckets")]
mod bucket;
mod checkpoints;
mod events;
mod metrics;
mod pending;
mod progress;
mod stop;
mod storage;

pub use checkpoints::{Best, Checkpoints, Restored};
pub use events::Events;
pub use metrics::{Mean, Metrics};
pub use progress::Progress;
pub use stop::Stop;
pub use storage::{Folder, Storage};
