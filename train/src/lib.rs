//! What a training loop needs around its step: checkpoints, metrics, progress and a clean stop.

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
