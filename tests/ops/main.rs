//! Every operation, on one device of whichever plugin `GRADLO_PLUGIN` names.

mod check;
mod coverage;
#[path = "../api/panics.rs"]
mod panics;
mod table;
mod wrong_arguments;
