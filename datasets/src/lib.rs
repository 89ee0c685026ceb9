//! Datasets, and the loader that turns them into batches on the devices.

mod dataset;
mod idx;
mod loader;
mod mnist;
mod order;
mod prefetch;

pub use dataset::Dataset;
pub use idx::Idx;
pub use loader::{Loader, Padded};
pub use mnist::{Batch, Mnist};
pub use prefetch::Epoch;
