//! Runs one function on many devices, each with its own part of a batch.

mod pmap;
mod replicate;

pub use pmap::pmap;
pub use replicate::replicate;
