//! What shows only in whole processes: the environment, the caches, memory, the exit, and jobs.

mod accelerators;
mod caches;
mod child;
#[allow(dead_code)]
#[path = "../api/common.rs"]
mod common;
mod endurance;
mod failures;
mod hosts;
#[path = "../support/hosts.rs"]
mod hosts_on_one_machine;
mod job;
#[allow(dead_code)]
#[path = "../api/panics.rs"]
mod panics;
mod plugin;
mod resources;
mod running;
mod settings;
mod sharding;
