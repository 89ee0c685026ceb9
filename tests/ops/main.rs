//! Every operation, on one device of the platform that `GRADLO_PLATFORM` names.

mod check;
mod coverage;
#[path = "../api/panics.rs"]
mod panics;
mod table;
mod wrong_arguments;
