//! A recursive-descent parser that takes time and memory in proportion to its text.

mod constant;
mod declaration;
mod function;
mod operand;
mod scanner;
mod scopes;

pub(crate) use declaration::Detail;
pub(crate) use scanner::Scanner;

use crate::{Header, Item, MAX_TEXT_BYTES, Module, ParseError, Space};

/// The error is boxed to keep the usual result small.
pub(crate) type Result<T> = std::result::Result<T, Box<ParseError>>;

/// Parses a whole module.
pub fn parse(text: &str) -> std::result::Result<Module<'_>, ParseError> {
    let read = || -> Result<Module<'_>> {
        let (mut scanner, header) = Scanner::module(text)?;
        let mut items = Vec::new();
        while !scanner.at_end() {
            scanner.item(Detail::Full, &mut items)?;
        }
        Ok(Module { header, items })
    };
    read().map_err(|error| *error)
}

impl Header {
    /// Reads only the opening directives of a module.
    pub fn parse(text: &str) -> std::result::Result<Self, ParseError> {
        Scanner::module(text).map(|(_, header)| header).map_err(|error| *error)
    }
}

impl<'a> Scanner<'a> {
    /// Reads the header, and stops at the first item.
    pub fn module(text: &'a str) -> Result<(Self, Header)> {
        if text.len() > MAX_TEXT_BYTES {
            let cause = format!("the text has {} bytes, and the limit is {MAX_TEXT_BYTES}", text.len());
            return Err(Box::new(ParseError { line: 1, column: 1, cause }));
        }
        let text = text.trim_end_matches('\0');
        let mut scanner = Self::new(text, text.len() - text.trim_start_matches('\u{feff}').len(), 1);
        let header = scanner.header()?;
        Ok((scanner, header))
    }

    /// Reads one directive of the module. It gives several items if it declares several variables.
    pub fn item(&mut self, detail: Detail, items: &mut Vec<Item<'a>>) -> Result<()> {
        if self.eat(b';') {
            return Ok(());
        }
        if self.eat_directive("nv_intermediate_source_section") {
            return self.skip_intermediate_sources();
        }
        let start = self.at;
        let linkage = self.linkage();
        let item = if matches!(self.peek_directive(), "entry" | "func") {
            Item::Function(self.function(linkage, detail)?)
        } else if self.eat_directive("file") {
            self.file(start)?
        } else if self.eat_directive("section") {
            Item::Section { name: self.section_or_label()?, body: self.skim(b'{', b'}')? }
        } else if self.eat_directive("alias") {
            let [alias, target] = self.names("a function name")?[..] else {
                return Err(self.error("`.alias` takes two names".into()));
            };
            self.expect(b';')?;
            Item::Alias { alias, target }
        } else if self.eat_directive("pragma") {
            self.pragma()?;
            Item::Other(self.since(start))
        } else if self.eat_directive("target") {
            self.names("a target")?;
            Item::Other(self.since(start))
        } else {
            let specifiers = self.specifiers(linkage)?;
            if specifiers.space == Space::Generic {
                return Err(self.error("registers must be declared inside a function".into()));
            }
            items.extend(self.variables(&specifiers, detail)?.into_iter().map(Item::Variable));
            return Ok(());
        };
        items.push(item);
        Ok(())
    }

    /// The text of a compiler's intermediate forms is only for profilers, and is not kept.
    fn skip_intermediate_sources(&mut self) -> Result<()> {
        self.expect(b'{')?;
        while self.eat_directive("code_block") {
            self.skip_past(".source_end")?;
            self.expect(b'}')?;
        }
        self.expect(b'}')
    }

    fn header(&mut self) -> Result<Header> {
        if !self.eat_directive("version") {
            return Err(self.expected("`.version`, which begins every PTX module"));
        }
        let number = self.number();
        let version =
            number.split_once('.').and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        let version = version.ok_or_else(|| self.error_in(number, "expected a version such as 8.0".into()))?;
        if !self.eat_directive("target") {
            return Err(self.expected("`.target`"));
        }
        let targets = self.names("a target")?.into_iter().map(String::from).collect();
        let address_size = if self.eat_directive("address_size") { self.count()? } else { 32 };
        Ok(Header { version, targets, address_size })
    }

    /// One or more names, separated by commas.
    fn names(&mut self, what: &str) -> Result<Vec<&'a str>> {
        let mut names = vec![self.name(what)?];
        while self.eat(b',') {
            names.push(self.name(what)?);
        }
        Ok(names)
    }

    pub fn section_or_label(&mut self) -> Result<&'a str> {
        let start = self.at;
        if self.directive().is_empty() {
            self.name("a section or label")?;
        }
        Ok(self.since(start))
    }

    fn file(&mut self, start: usize) -> Result<Item<'a>> {
        let index = self.count()?;
        let mut path = unescape(self.string()?);
        // Older versions of LLVM give the folder and the name apart.
        if self.peek() == b'"' {
            path = format!("{path}/{}", unescape(self.string()?));
        }
        // The timestamp and size are optional.
        while self.eat(b',') {
            self.integer()?;
        }
        Ok(Item::File { index, path, text: self.since(start) })
    }
}

/// Undoes C escapes. Compilers write each byte outside ASCII in octal.
fn unescape(text: &str) -> String {
    let mut plain = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let (byte, length) = match *rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\\' | b'"'), ..] => (quoted, 2),
            _ => (rest[0], 1),
        };
        plain.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8_lossy(&plain).into_owned()
}
