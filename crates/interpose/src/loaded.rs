//! The executable and libraries that the dynamic linker has mapped.

use libc::{Elf64_Phdr, dl_phdr_info};
use memmap2::Mmap;
use object::NativeEndian;
use object::elf::{FileHeader64, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

/// One mapped file. It is valid while that file is being initialised, since nothing can unload it then.
pub struct Loaded(dl_phdr_info);

type Visit<'a> = &'a mut dyn FnMut(Loaded) -> bool;

impl Loaded {
    /// The first file that is wanted.
    pub fn find(mut wanted: impl FnMut(&Self) -> bool) -> Option<Self> {
        unsafe extern "C" fn each(file: *mut dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
            // SAFETY: the linker describes a file, and passes on what `find` gave it.
            unsafe { (*visit.cast::<Visit>())(Loaded(*file)) }.into()
        }
        let mut found = None;
        let mut visit: Visit = &mut |file| {
            found = Some(file).filter(&mut wanted);
            found.is_some()
        };
        // SAFETY: `each` gets back the pointer to `visit`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
        found
    }

    /// Its path, as it was opened.
    pub fn name(&self) -> &CStr {
        // SAFETY: the linker gives every file a C string for a name.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    /// Whether the last part of its path starts so.
    pub fn is_named(&self, start: &str) -> bool {
        self.name().to_bytes().rsplit(|&byte| byte == b'/').next().is_some_and(|it| it.starts_with(start.as_bytes()))
    }

    /// Whether it is the program itself.
    pub fn is_executable(&self) -> bool {
        self.name().is_empty()
    }

    /// Where an address in the file is in memory.
    pub fn address_of(&self, in_file: u64) -> usize {
        self.0.dlpi_addr.wrapping_add(in_file) as usize
    }

    /// Whether some bytes are among its instructions.
    pub fn holds_code(&self, address: usize, len: usize) -> bool {
        let is_code = |segment: &&Elf64_Phdr| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_X != 0;
        self.segments().iter().filter(is_code).any(|segment| {
            let offset = address.wrapping_sub(self.address_of(segment.p_vaddr));
            offset.saturating_add(len) <= segment.p_memsz as usize
        })
    }

    /// The whole file, with the symbol table that the linker does not map.
    pub fn contents(&self) -> Option<Mmap> {
        if !self.is_executable() {
            return self.map(self.name());
        }
        // Under `ld.so ./app` the process's executable is the linker.
        self.map(c"/proc/self/exe").or_else(|| {
            // SAFETY: the kernel gives every process this C string.
            self.map(unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const c_char) })
        })
    }

    /// Whether its symbol table has a function of each name, exported or not. A stripped file has none.
    pub fn defines<const N: usize>(&self, wanted: [&str; N]) -> [bool; N] {
        let search = |contents: &[u8]| {
            let sections = FileHeader64::<NativeEndian>::parse(contents).ok()?.sections(NativeEndian, contents).ok()?;
            let symbols = sections.symbols(NativeEndian, contents, SHT_SYMTAB).ok()?;
            let names = sections.section(symbols.string_section()).ok()?.data(NativeEndian, contents).ok()?;
            let mut found = [false; N];
            for symbol in symbols.iter().filter(|it| it.st_type() == STT_FUNC && !it.is_undefined(NativeEndian)) {
                // Mangled names are long, so none is read to its end.
                let name = names.get(symbol.st_name(NativeEndian) as usize..)?;
                for (found, wanted) in found.iter_mut().zip(wanted) {
                    *found |= name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.first() == Some(&0));
                }
            }
            Some(found)
        };
        self.contents().and_then(|contents| search(&contents)).unwrap_or([false; N])
    }

    /// Maps `path`, unless it has other segments and so is another file.
    fn map(&self, path: &CStr) -> Option<Mmap> {
        let file = File::open(OsStr::from_bytes(path.to_bytes())).ok()?;
        // SAFETY: the process already runs from a mapping of this file, and so relies on its staying as it is.
        let contents = unsafe { Mmap::map(&file) }.ok()?;
        let header = FileHeader64::<NativeEndian>::parse(&*contents).ok()?;
        let theirs = object::bytes_of_slice(header.program_headers(NativeEndian, &*contents).ok()?);
        // SAFETY: a program header is plain data with no padding.
        let ours = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr.cast::<u8>(), size_of_val(self.segments())) };
        (theirs == ours).then_some(contents)
    }

    pub(crate) fn segments(&self) -> &[Elf64_Phdr] {
        // SAFETY: the linker keeps that many headers there while the file is loaded.
        unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }
}
