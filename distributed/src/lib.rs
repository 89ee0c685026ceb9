//! Runs one function on many devices, each with its own part of the data.

mod pmap;
mod replicate;
mod shard_map;

pub use pmap::pmap;
pub use replicate::replicate;
pub use shard_map::{Spec, shard_map};
