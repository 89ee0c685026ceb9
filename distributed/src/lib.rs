//! Runs one function on many devices, each with its own part of the data.

mod pmap;
mod replicate;
mod shard_map;

pub use pmap::pmap;
pub use replicate::{fully_shard, replicate};
pub use shard_map::shard_map;
