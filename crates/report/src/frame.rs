//! A place in the program, and the source text round it.

use serde::{Deserialize, Serialize};

use crate::Address;

/// A place in the program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// The function's short name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// The source file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The source line, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// The source column in bytes, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    /// The line in the module's PTX.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ptx_line: Option<u32>,
    /// The executable or shared library of a host frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The address within that module.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<Address>,
    /// Whether the source belongs to a toolkit or installed package rather than to the user.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub library: bool,
    /// The text round `line`, so that a saved report renders on a machine without the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Excerpt>,
}

/// Consecutive lines of a source file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Excerpt {
    /// The number of `lines[0]`.
    pub first_line: u32,
    /// The lines, without their endings.
    pub lines: Vec<String>,
}

impl Frame {
    /// The index of the frame that best stands for a stack: the innermost in the user's source.
    pub fn shown_index(stack: &[Frame]) -> Option<usize> {
        let first = |wanted: fn(&Frame) -> bool| stack.iter().position(wanted);
        first(Frame::is_users).or_else(|| first(|frame| frame.line.is_some())).or_else(|| first(|_| true))
    }

    /// The frame at [`Frame::shown_index`].
    pub fn shown(stack: &[Frame]) -> Option<&Frame> {
        Self::shown_index(stack).map(|index| &stack[index])
    }

    /// Whether it names a line of the user's own source.
    pub fn is_users(&self) -> bool {
        self.line.is_some() && !self.library
    }

    /// The text of this frame's own line.
    pub fn source_line(&self) -> Option<&str> {
        let source = self.source.as_ref()?;
        source.lines.get(self.line?.checked_sub(source.first_line)? as usize).map(String::as_str)
    }

    /// `file:line:column`, or else the PTX line, or else `module+offset`.
    pub fn place(&self) -> String {
        match self {
            Frame { file: Some(file), line: Some(line), column: Some(column), .. } => format!("{file}:{line}:{column}"),
            Frame { file: Some(file), line: Some(line), .. } => format!("{file}:{line}"),
            Frame { ptx_line: Some(line), .. } => format!("PTX line {line}"),
            Frame { module: Some(module), offset: Some(offset), .. } => format!("{module}+{offset}"),
            _ => self.file.clone().or_else(|| self.module.clone()).unwrap_or_else(|| "an unknown place".to_owned()),
        }
    }
}
