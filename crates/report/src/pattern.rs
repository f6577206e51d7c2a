//! Patterns over names and paths, shared by suppressions and kernel options.

use regex_lite::Regex;

use crate::names;

/// A compiled pattern.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    /// Matches a whole name. `*` stands for any text, and every other character for itself.
    pub fn glob(text: &str) -> Result<Self, String> {
        Self::compile(text, &format!("(?s)^{}$", glob_to_regex(text)))
    }

    /// Like [`Pattern::glob`], but matches the last components of a path: `kernels/a.cu` matches `/src/kernels/a.cu`.
    pub fn path(text: &str) -> Result<Self, String> {
        let relative = text.trim_start_matches("./");
        Self::compile(text, &format!("(?s)(^|/){}$", glob_to_regex(relative)))
    }

    /// Matches anywhere in a name.
    pub fn regex(text: &str) -> Result<Self, String> {
        Self::compile(text, text)
    }

    /// The pattern as it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether it matches `text`.
    pub fn matches(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }

    /// Whether it matches a function's short name, with or without its template arguments and namespaces.
    pub fn matches_function(&self, name: &str) -> bool {
        self.matches(name) || self.matches(&names::without_templates(name)) || self.matches(&names::unqualified(name))
    }

    /// Whether it matches a kernel by its short or its mangled name.
    pub fn matches_kernel(&self, name: &str, symbol: &str) -> bool {
        self.matches_function(name) || self.matches(symbol)
    }

    fn compile(text: &str, regex: &str) -> Result<Self, String> {
        match Regex::new(regex) {
            Ok(regex) => Ok(Self { text: text.to_owned(), regex }),
            Err(error) => Err(format!("bad pattern `{text}`: {error}")),
        }
    }
}

fn glob_to_regex(glob: &str) -> String {
    glob.split('*').map(regex_lite::escape).collect::<Vec<_>>().join(".*")
}
