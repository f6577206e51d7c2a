//! The names of inlined functions, which `.loc` gives as places in the `.debug_str` section.

use foldhash::HashMap;

use crate::Inlined;
use crate::parse::Scanner;

/// The bytes and labels of `.debug_str`.
#[derive(Clone, Debug, Default)]
pub struct DebugStrings {
    bytes: Vec<u8>,
    labels: HashMap<String, usize>,
}

impl DebugStrings {
    /// Reads the body of the section, up to the first thing that is neither a label nor `.b8` data.
    pub fn new(section_body: &str) -> Self {
        let mut strings = Self::default();
        strings.labels.insert(".debug_str".into(), 0);
        let mut scanner = Scanner::new(section_body, 0, 1);
        while !scanner.at_end() {
            if scanner.eat_directive("b8") || scanner.eat(b',') {
                let Ok(byte) = scanner.integer() else { break };
                strings.bytes.push(byte as u8);
            } else if let Ok(label) = scanner.name("a label")
                && scanner.eat(b':')
            {
                strings.labels.insert(label.into(), strings.bytes.len());
            } else {
                break;
            }
        }
        strings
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
