//! The formats in which a report can be shown.

pub mod ctest;
pub mod html;
pub mod junit;
mod picture;
pub mod sarif;
pub mod text;

use std::fmt;

use crate::Frame;

/// Choices common to all formats.
#[derive(Clone, Default)]
pub struct Style {
    /// Whether text uses terminal colours.
    pub color: bool,
    /// Paths under this folder are shown relative to it.
    pub base: Option<String>,
}

impl Style {
    /// The same without colours.
    pub fn plain(&self) -> Self {
        Self { color: false, ..self.clone() }
    }

    /// `path`, relative to the base if it lies under it.
    pub fn relative<'a>(&self, path: &'a str) -> &'a str {
        self.base.as_ref().and_then(|base| path.strip_prefix(base)?.strip_prefix('/')).unwrap_or(path)
    }

    /// `function at file:line`.
    pub(crate) fn frame(&self, frame: &Frame) -> String {
        let place = frame.place();
        match &frame.function {
            Some(function) => format!("`{function}` at {}", self.relative(&place)),
            None => self.relative(&place).to_owned(),
        }
    }
}

/// Shows text as text in HTML, SVG or XML, in an element or a quoted attribute.
pub(crate) struct Markup<'a>(pub &'a str);

impl fmt::Display for Markup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '&' => f.write_str("&amp;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            // XML has no way to write the other control characters at all.
            '\0'..='\x08' | '\x0b'..='\x1f' | '\u{fffe}' | '\u{ffff}' => f.write_str("\u{fffd}"),
            _ => fmt::Write::write_char(f, c),
        })
    }
}

/// Text that cannot move a terminal's cursor or start a new line.
pub(crate) fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}
