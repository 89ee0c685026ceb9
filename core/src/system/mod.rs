//! What gradlo asks of the C library.

#![allow(unsafe_code)]

mod exit;

pub(crate) use exit::{
    AtWork, end_with_the_job, leave_at_exit, note_new_program, skip_destructors_while_at_work,
};

/// Maps a file for reading.
pub(crate) fn map(file: &std::fs::File) -> std::io::Result<memmap2::Mmap> {
    // SAFETY: this is sound while nobody changes the file in place, which the docs ask of each file
    // that stays mapped. gradlo's own writers replace a file by renaming another over it.
    unsafe { memmap2::Mmap::map(file) }
}
