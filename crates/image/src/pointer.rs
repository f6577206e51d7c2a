//! An image from a bare pointer. The driver's loading calls take no length, so it comes from the image's own header.

use std::ffi::{CStr, c_void};
use std::slice;

use object::LittleEndian as Le;
use object::read::elf::{FileHeader, SectionHeader};

use crate::error::{Error, Result};
use crate::{Format, Image, cubin, fatbin};

const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
/// The wrapper's version when its code was linked from separately compiled objects.
pub(crate) const LINKED_VERSION: u32 = 2;
const ELF_HEADER_BYTES: u64 = 64;
/// No real image is this long, so a header that says so is damaged.
const MAX_IMAGE_BYTES: u64 = 1 << 36;

/// `__fatBinC_Wrapper_t` of `fatbinary_section.h`.
#[repr(C)]
pub(crate) struct Wrapper {
    magic: u32,
    version: u32,
    fatbin: *const u8,
    /// In a linked wrapper, the objects' fatbins, ended by a null pointer.
    objects: *const *const u8,
}

impl<'a> Image<'a> {
    /// The fatbin wrapper, fatbin, cubin or NUL-terminated PTX that a program passes to the driver.
    ///
    /// # Safety
    /// `pointer` is null, or points to one of those. It is readable for the length that its header gives, and stays
    /// unchanged for `'a`.
    pub unsafe fn at(pointer: *const c_void) -> Result<Self> {
        let pointer = pointer.cast::<u8>();
        // SAFETY: each read lies in the image, or in what its wrapper points to, and the caller vouches for those.
        unsafe {
            if magic(pointer)? != WRAPPER_MAGIC {
                return bytes_at(pointer).map(Self::new);
            }
            let wrapper = pointer.cast::<Wrapper>().read_unaligned();
            let mut objects = Vec::new();
            let mut next = wrapper.objects;
            while wrapper.version == LINKED_VERSION && !next.is_null() && !next.read().is_null() {
                objects.push(bytes_at(next.read())?);
                next = next.add(1);
            }
            Ok(Self { bytes: bytes_at(wrapper.fatbin)?, objects })
        }
    }
}

/// The first four bytes, or fewer if a NUL ends a text before that.
unsafe fn magic(pointer: *const u8) -> Result<[u8; 4]> {
    if pointer.is_null() {
        return Err(Error::malformed("image", "its address is null"));
    }
    let mut magic = [0; 4];
    for (index, byte) in magic.iter_mut().enumerate() {
        // SAFETY: no image ends before its first NUL.
        *byte = unsafe { pointer.add(index).read() };
        if *byte == 0 {
            break;
        }
    }
    Ok(magic)
}

unsafe fn bytes_at<'a>(pointer: *const u8) -> Result<&'a [u8]> {
    let first = |length: u64| {
        if length > MAX_IMAGE_BYTES {
            return Err(Error::malformed("image", format_args!("its header gives a length of {length} bytes")));
        }
        // SAFETY: each length is that of a header, or comes from one, and the caller vouches for the headers.
        Ok(unsafe { slice::from_raw_parts(pointer, length as usize) })
    };
    // SAFETY: the caller vouches that this is an image.
    match Format::of(&unsafe { magic(pointer) }?) {
        Format::Fatbin => first(fatbin::length(first(fatbin::HEADER_BYTES as u64)?)?),
        Format::Cubin => {
            let mut bytes = first(cubin::length(first(ELF_HEADER_BYTES)?)?)?;
            // A count of sections too large for the header is kept in the first section, and sections may come last.
            let header = object::elf::FileHeader64::<Le>::parse(bytes)?;
            let table = (header.shnum(Le, bytes)? as u64).saturating_mul(header.e_shentsize(Le).into());
            bytes = first(header.e_shoff(Le).saturating_add(table).max(bytes.len() as u64))?;
            let ranges = header.section_headers(Le, bytes)?.iter().filter_map(|section| section.file_range(Le));
            first(ranges.map(|(offset, size)| offset.saturating_add(size)).fold(bytes.len() as u64, u64::max))
        }
        // SAFETY: the driver's calls require PTX to end with a NUL.
        Format::Ptx => Ok(unsafe { CStr::from_ptr(pointer.cast()) }.to_bytes()),
    }
}
