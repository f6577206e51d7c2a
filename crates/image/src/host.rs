//! The images in a program, library or object file, found without running it.

use std::collections::{HashMap, HashSet};

use object::LittleEndian as Le;
use object::read::elf::{Rela, SectionHeader};

use crate::cubin::{self, Sections};
use crate::error::Result;
use crate::pointer::{LINKED_VERSION, Wrapper};
use crate::reader::Reader;
use crate::{Format, Image, fatbin};

impl<'a> Image<'a> {
    /// Each image in a file. A host ELF file has any number; a fatbin, a cubin or PTX text is one.
    pub fn all_in(file: &'a [u8]) -> Result<Vec<Self>> {
        if Format::of(file) != Format::Cubin || cubin::is_cubin(file)? {
            return Ok(vec![Self::new(file)]);
        }
        let host = Host { file, sections: cubin::sections(file)? };
        let linked = host.linked_fatbins()?;
        let mut objects: Vec<_> = host.fatbins("__nv_relfatbin")?.into_iter().map(|(_, bytes)| bytes).collect();
        let mut images = Vec::new();
        for (address, bytes) in host.fatbins(".nv_fatbin")? {
            // Which objects went into which link is known only at run time, and a file seldom has two.
            let objects = if linked.contains(&address) { std::mem::take(&mut objects) } else { Vec::new() };
            images.push(Self { bytes, objects });
        }
        images.extend(objects.into_iter().map(Self::new));
        Ok(images)
    }
}

struct Host<'a> {
    file: &'a [u8],
    sections: Sections<'a>,
}

impl<'a> Host<'a> {
    /// The address and contents of a section, or nothing.
    fn section(&self, name: &str) -> Result<(u64, &'a [u8])> {
        let Some((_, section)) = self.sections.section_by_name(Le, name.as_bytes()) else { return Ok((0, &[])) };
        Ok((section.sh_addr(Le), section.data(Le, self.file)?))
    }

    /// The address and bytes of each fatbin in a section. Zeros pad between them.
    fn fatbins(&self, section: &str) -> Result<Vec<(u64, &'a [u8])>> {
        let (start, contents) = self.section(section)?;
        let (mut rest, mut found) = (Reader::new(contents, "fatbin"), Vec::new());
        while let Some(padding) = rest.rest.windows(fatbin::MAGIC.len()).position(|word| word == fatbin::MAGIC) {
            rest.take(padding as u64)?;
            let address = start.wrapping_add(contents.len().wrapping_sub(rest.rest.len()) as u64);
            found.push((address, rest.take(fatbin::length(rest.rest)?)?.rest));
        }
        Ok(found)
    }

    /// The addresses of the fatbins that were linked from separately compiled objects.
    fn linked_fatbins(&self) -> Result<HashSet<u64>> {
        let (start, wrappers) = self.section(".nvFatBinSegment")?;
        let mut pointers = HashMap::new();
        for (offset, wrapper) in (0..).step_by(size_of::<Wrapper>()).zip(wrappers.chunks_exact(size_of::<Wrapper>())) {
            let mut fields = Reader::new(wrapper, "fatbin wrapper").at(4)?;
            if fields.u32()? == LINKED_VERSION {
                pointers.insert(start.wrapping_add(offset).wrapping_add(8), fields.u64()?);
            }
        }
        // Some linkers keep a pointer's value only in its relocation.
        if let Some((_, table)) = self.sections.section_by_name(Le, b".rela.dyn").filter(|_| !pointers.is_empty()) {
            for relocation in table.rela(Le, self.file)?.map_or(&[][..], |(list, _)| list) {
                if let Some(pointer @ 0) = pointers.get_mut(&relocation.r_offset(Le)) {
                    *pointer = relocation.r_addend(Le).cast_unsigned();
                }
            }
        }
        Ok(pointers.into_values().collect())
    }
}
