//! The contents of debug sections, which PTX writes as labels and lists of numbers.

use foldhash::HashMap;

use crate::Inlined;
use crate::parse::Scanner;

/// A section as an assembler would lay it out.
#[derive(Default)]
pub(crate) struct Assembled<'a> {
    pub bytes: Vec<u8>,
    /// The offset of each label that the section defines.
    pub labels: Vec<(&'a str, usize)>,
    /// The label that is added to the number at an offset.
    pub references: HashMap<usize, &'a str>,
}

impl<'a> Assembled<'a> {
    /// Reads the text between a section's braces, up to the first thing that makes no sense.
    pub fn new(body: &'a str) -> Self {
        let (mut section, mut scanner) = (Self::default(), Scanner::new(body, 0, 1));
        while section.read_line(&mut scanner).is_some() {}
        section
    }

    fn read_line(&mut self, scanner: &mut Scanner<'a>) -> Option<()> {
        if scanner.at_name() {
            self.labels.push((scanner.name("a label").ok()?, self.bytes.len()));
            return scanner.eat(b':').then_some(());
        }
        let width =
            ["b8", "b16", "b32", "b64"].iter().position(|name| scanner.eat_directive(name)).map(|log| 1 << log)?;
        loop {
            let value = if scanner.at_name() || scanner.peek() == b'.' {
                self.references.insert(self.bytes.len(), scanner.section_or_label().ok()?);
                scanner.offset()
            } else {
                scanner.integer()
            };
            self.bytes.extend(&value.ok()?.to_le_bytes()[..width]);
            if !scanner.eat(b',') {
                return Some(());
            }
        }
    }
}

/// The names of inlined functions, which `.loc` gives as places in the `.debug_str` section.
#[derive(Clone, Debug, Default)]
pub struct DebugStrings {
    bytes: Vec<u8>,
    labels: HashMap<String, usize>,
}

impl DebugStrings {
    /// Reads the body of the section.
    pub fn new(section_body: &str) -> Self {
        let Assembled { bytes, labels, .. } = Assembled::new(section_body);
        let labels = labels.into_iter().chain([(".debug_str", 0)]).map(|(label, at)| (label.into(), at)).collect();
        Self { bytes, labels }
    }

    /// The string that starts `offset` bytes after a label.
    pub fn get(&self, label: &str, offset: u32) -> Option<&str> {
        let rest = self.bytes.get(self.labels.get(label)? + offset as usize..)?;
        std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()
    }

    /// The name of an inlined function, mangled if it is C++.
    pub fn name(&self, inlined: &Inlined<'_>) -> Option<&str> {
        self.get(inlined.name_label, inlined.name_offset)
    }
}
