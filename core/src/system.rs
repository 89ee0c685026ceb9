//! What gradlo asks of the allocator.

#![allow(unsafe_code)]

pub(crate) fn keep_freed_memory() {}
