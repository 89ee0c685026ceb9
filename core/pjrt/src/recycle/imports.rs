//! Points a loaded ELF library's calls of C functions at others.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym};

/// Tags of the dynamic section, from the System V ABI.
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_JMPREL: usize = 23;

/// The base address and the segments of the library that holds `address`.
fn library(address: usize) -> Option<(usize, Vec<Elf64_Phdr>)> {
    type Search = (usize, Option<(usize, Vec<Elf64_Phdr>)>);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes a library, and passes on the search of the call below.
        let (base, segments, (address, found)) = unsafe {
            let segments = crate::sys::slice((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr as usize, segments, &mut *search.cast::<Search>())
        };
        if segments
            .iter()
            .any(|own| own.p_type == libc::PT_LOAD && extent(base, own).contains(address))
        {
            *found = Some((base, segments.to_vec()));
        }
        0
    }
    let mut search: Search = (address, None);
    // SAFETY: the search outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

fn extent(base: usize, segment: &Elf64_Phdr) -> std::ops::Range<usize> {
    base + segment.p_vaddr as usize..base + (segment.p_vaddr + segment.p_memsz) as usize
}

/// Rewrites the slots of the procedure linkage table. A function that has none is left alone.
///
/// # Safety
/// The library stays loaded, and each replacement can be called in the place of its function.
pub(super) unsafe fn redirect(
    address: usize,
    replacements: &[(&CStr, *const c_void)],
) -> Option<()> {
    let (base, segments) = library(address)?;
    let segment =
        |kind| segments.iter().find(|own| own.p_type == kind).map(|own| extent(base, own));
    let (dynamic, sealed) =
        (segment(libc::PT_DYNAMIC)?, segment(libc::PT_GNU_RELRO).unwrap_or(0..0));
    let at = std::ptr::with_exposed_provenance_mut::<c_void>;
    // SAFETY: the loader has used the same tables, so they are whole and in memory. A slot is an
    // aligned pointer, which calls on other threads read at once.
    unsafe {
        let entries: &[[usize; 2]] =
            crate::sys::slice(at(dynamic.start).cast(), dynamic.len() / 16);
        let entry = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // The loader has added the base already, unless the section cannot be written.
        let table =
            |tag| entry(tag).map(|start| at(if start < base { base + start } else { start }));
        let (names, symbols) = (table(DT_STRTAB)?, table(DT_SYMTAB)?.cast::<Elf64_Sym>());
        let count = entry(DT_PLTRELSZ)? / size_of::<Elf64_Rela>();
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        for relocation in crate::sys::slice(table(DT_JMPREL)?.cast::<Elf64_Rela>(), count) {
            let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
            let name = CStr::from_ptr(names.add(symbol.st_name as usize).cast());
            let Some(&(_, replacement)) = replacements.iter().find(|own| own.0 == name) else {
                continue;
            };
            let slot = base + relocation.r_offset as usize;
            // The loader makes the whole pages of that segment read-only.
            let is_sealed = (sealed.start / page..sealed.end / page).contains(&(slot / page));
            let allow =
                |access| !is_sealed || libc::mprotect(at(slot - slot % page), page, access) == 0;
            if allow(libc::PROT_READ | libc::PROT_WRITE) {
                AtomicPtr::from_ptr(at(slot).cast())
                    .store(replacement.cast_mut(), Ordering::Release);
                allow(libc::PROT_READ);
            }
        }
    }
    Some(())
}
