//! What shows only in a whole process: the environment, the caches, stderr, memory and the exit.

mod caches;
mod child;
mod plugin;
mod running;
mod settings;
