//! The `gradlo` command, on shell scripts and on the examples.

#[path = "../common/mod.rs"]
mod common;
mod doctor;
mod examples;
#[path = "../../../../tests/support/hosts.rs"]
mod hosts;
mod launch;
mod refusals;

use common::*;
