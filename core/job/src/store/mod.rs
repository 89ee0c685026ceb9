//! The store on process 0: keys, meetings and heartbeats, over one connection from each process.

mod connect;
pub(crate) mod server;
mod watch;
pub(crate) mod wire;

pub(crate) use connect::connect;
