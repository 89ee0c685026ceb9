//! Opens a plugin's shared library.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::sys::PJRT_Api;

/// Loads the library for good and returns its API. The error is the cause, in words.
pub(crate) fn open(path: &Path) -> Result<&'static PJRT_Api, String> {
    #[cfg(target_os = "linux")]
    check_whole(path)?;
    // SAFETY: loading runs the library's initializers. A plugin is trusted like the program.
    let library = unsafe { libloading::Library::new(path) }
        .map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())?;
    let library = Box::leak(Box::new(library));
    // SAFETY: this is the signature that PJRT gives the symbol.
    let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const PJRT_Api>("GetPjrtApi") };
    let entry = entry.map_err(|_| "it is a library, but has no GetPjrtApi function")?;
    // SAFETY: the function takes nothing, and its result lives as long as the leaked library.
    unsafe { entry().as_ref() }.ok_or_else(|| "its GetPjrtApi returned nothing".into())
}

/// The dynamic loader maps a truncated file and then dies of SIGBUS, so refuse one first. Linkers
/// put the table of sections at the end of an ELF file.
#[cfg(target_os = "linux")]
fn check_whole(path: &Path) -> Result<(), String> {
    let mut file = File::open(path).map_err(|error| error.to_string())?;
    let mut header = [0; 64];
    if file.read_exact(&mut header).is_err() || !header.starts_with(b"\x7fELF\x02\x01") {
        return Err("it is not a 64-bit shared library".into());
    }
    let field = |at: usize, len| header[at..][..len].iter().rfold(0, |n, &b| n << 8 | u64::from(b));
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
    if field(18, 2) != u64::from(machine) {
        return Err(format!("it was built for another processor than {}", std::env::consts::ARCH));
    }
    let end = field(40, 8).saturating_add(field(58, 2) * field(60, 2));
    match file.metadata().map_err(|error| error.to_string())?.len() {
        len if len < end => Err(format!("the file is cut short, at {len} of {end} bytes")),
        _ => Ok(()),
    }
}
