//! The PTX inside a cubin built with `-lineinfo` or `-G`, with its source lines put back.
//!
//! The cubin keeps the text with NUL for each line break, and with a blank line for each `.loc`, `.file`, comment and
//! line of debug data. So the statements between two blank lines share one source line. Joining the two line tables
//! on the machine code gives that line, unless `ptxas` removed all of those statements; then they keep the line
//! before. Each `.loc` goes where one was blanked, so lines of PTX keep their numbers. Columns are not recorded.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use crate::cubin::Cubin;
use crate::error::Result;
use crate::lines::LineTable;
use crate::reader::Reader;

/// A linked cubin has one such section for each object, with a number after the name.
const TEXT_SECTION: &[u8] = b".nv_debug_ptx_txt";
/// The most inlined frames that are kept for one statement.
const MAX_FRAMES: usize = 64;
/// The longest path or function name that is kept.
const MAX_NAME_BYTES: usize = 1 << 14;

pub(crate) fn is_present(cubin: &Cubin) -> Result<bool> {
    Ok(!cubin.sections_from(TEXT_SECTION)?.is_empty())
}

pub(crate) fn texts(cubin: &Cubin) -> Result<Vec<String>> {
    // The PTX can be checked without source lines, so an unreadable table costs only those.
    let source = LineTable::read(cubin, ".debug_line").unwrap_or_default();
    let ptx = LineTable::read(cubin, ".nv_debug_line_sass").unwrap_or_default();
    let mut source_rows: HashMap<&[u8], HashMap<u32, usize>> = HashMap::new();
    for row in ptx.in_order() {
        if let Some(found) = source.find(row.place) {
            let section = row.file.map_or(TEXT_SECTION, |file| ptx.files[file].1);
            source_rows.entry(section).or_default().entry(row.line).or_insert(found);
        }
    }
    let names = cubin.section(b".debug_str");
    let restore = |(section, text)| {
        let mut writer = Writer { source: &source, names, files: BTreeMap::new(), labels: BTreeMap::new() };
        writer.restore(&String::from_utf8_lossy(text), &source_rows.remove(section).unwrap_or_default())
    };
    Ok(cubin.sections_from(TEXT_SECTION)?.into_iter().map(restore).collect())
}

struct Writer<'t, 'a> {
    source: &'t LineTable<'a>,
    names: &'a [u8],
    /// The number of each file that has been mentioned.
    files: BTreeMap<usize, usize>,
    /// The number of the label of each function name that has been mentioned.
    labels: BTreeMap<u64, usize>,
}

impl Writer<'_, '_> {
    fn restore(&mut self, text: &str, source_rows: &HashMap<u32, usize>) -> String {
        let lines: Vec<(u32, &str)> = (1..).zip(text.split('\0').map(str::trim_ascii)).collect();
        let mut out = String::with_capacity(text.len().saturating_mul(2));
        let (mut in_section, mut between_statements) = (false, false);
        let mut depth = 0_usize;
        // A run is some blank lines and the statements that follow them.
        for run in lines.chunk_by(|(_, line), (_, next)| line.is_empty() || !next.is_empty()) {
            // The lines that touch memory are the ones that findings name.
            let mapped = run.iter().filter_map(|(number, line)| Some((!line.contains('['), *source_rows.get(number)?)));
            if let Some((_, row)) = mapped.min_by_key(|&(plain, _)| plain).filter(|_| depth > 0 && between_statements) {
                self.locations(row, &mut out);
            }
            for &(_, line) in run {
                let code = line.split("//").next().unwrap_or_default().trim_ascii_end();
                // The debug sections have lost their contents, and `ptxas` refuses the `debug` option without them.
                in_section |= code.starts_with(".section");
                if in_section {
                    in_section = !code.ends_with('}');
                } else if code.starts_with(".target") {
                    out.push_str(&code.replace(", debug", ""));
                } else if !code.is_empty() {
                    out.push_str(line);
                    depth = depth.saturating_add(code.matches('{').count()).saturating_sub(code.matches('}').count());
                    between_statements = code.ends_with([';', '{', '}', ':']);
                }
                out.push('\n');
            }
        }
        self.tables(&mut out);
        out
    }

    /// Writes a `.loc` for each frame, outermost first, since `inlined_at` must name an earlier one.
    fn locations(&mut self, innermost: usize, out: &mut String) {
        let rows = &self.source.rows;
        let frames = std::iter::successors(Some(&rows[innermost]), |row| Some(&rows[row.caller?]));
        let frames: Vec<_> = frames.take(MAX_FRAMES).collect();
        let mut call = None;
        for row in frames.into_iter().rev() {
            let Some(file) = row.file else { continue };
            let file = number(&mut self.files, file);
            _ = write!(out, " .loc {file} {} 0", row.line);
            if let Some((file, line)) = call {
                let label = number(&mut self.labels, row.name);
                _ = write!(out, ", function_name $L__inlined{label}, inlined_at {file} {line} 0");
            }
            call = Some((file, row.line));
        }
    }

    fn tables(&self, out: &mut String) {
        for (&file, number) in &self.files {
            let (folder, name) = self.source.files[file];
            _ = writeln!(out, ".file {number} \"{}\"", escaped_path(folder, name));
        }
        if self.labels.is_empty() {
            return;
        }
        out.push_str(".section .debug_str\n{\n");
        for (&offset, label) in &self.labels {
            let rest = Reader::new(self.names, "name").at(offset).map_or(&[][..], |name| name.rest);
            _ = write!(out, "$L__inlined{label}:\n.b8 ");
            for byte in rest.iter().take(MAX_NAME_BYTES).take_while(|&&byte| byte != 0) {
                _ = write!(out, "{byte},");
            }
            out.push_str("0\n");
        }
        out.push_str("}\n");
    }
}

/// A path as a PTX string. `ptxas` leaves the compiler's octal escapes as they are, and then splits the path at its
/// last slash or backslash, which may be in the middle of an escaped character.
fn escaped_path(folder: &[u8], name: &[u8]) -> String {
    let separator: &[u8] = match (folder, name) {
        ([], _) | (_, [b'/', ..]) => return escaped(name.iter()),
        ([.., b'\\', b'2' | b'3', b'0'..=b'7', b'0'..=b'7'], [b'2', b'0'..=b'7', b'0'..=b'7', ..]) => b"\\",
        _ => b"/",
    };
    escaped(folder.iter().chain(separator).chain(name))
}

fn escaped<'a>(bytes: impl Iterator<Item = &'a u8>) -> String {
    let (mut text, mut bytes) = (String::new(), bytes.take(MAX_NAME_BYTES).peekable());
    while let Some(&byte) = bytes.next() {
        match byte {
            b'\\' if bytes.peek().is_some_and(|next| next.is_ascii_digit()) => text.push('\\'),
            b' '..=b'~' if !matches!(byte, b'"' | b'\\') => text.push(byte.into()),
            _ => _ = write!(text, "\\{byte:03o}"),
        }
    }
    text
}

/// Numbers keys from 1, in the order that they are first seen.
fn number<K: Ord>(numbers: &mut BTreeMap<K, usize>, key: K) -> usize {
    let next = numbers.len().saturating_add(1);
    *numbers.entry(key).or_insert(next)
}
