//! Short, readable names for C++ symbols. A Thrust kernel's full name runs to thousands of characters.

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// Template arguments are dropped, innermost first, until a name is no longer than this.
const COMFORTABLE_LENGTH: usize = 60;
/// Above the nesting of real CUB and CUTLASS names.
const RECURSION_LIMIT: u32 = 256;

/// The name of a function or variable, without parameters, return type or ABI namespaces.
pub fn short(symbol: &str) -> String {
    // Debug information spells out the names of functions that have no symbol of their own.
    let full = without_abi_namespaces(demangle(symbol).as_deref().unwrap_or(symbol));
    (2..=3)
        .rev()
        .map(|depth| elide_templates(&full, depth))
        .find(|name| name.len() <= COMFORTABLE_LENGTH)
        .unwrap_or_else(|| elide_templates(&full, 1))
}

/// The name of a variable as its declaration has it. One declared in a function is mangled with that function.
pub fn variable(symbol: &str) -> String {
    let name = short(symbol);
    if symbol.starts_with("_ZZ") { name.rsplit("::").next().unwrap_or(&name).to_owned() } else { name }
}

/// The name that all instances of a template share.
pub fn without_templates(name: &str) -> String {
    elide_templates(name, 1).replace("<...>", "")
}

/// The name without its namespaces or template arguments.
pub fn unqualified(name: &str) -> String {
    let plain = without_templates(name);
    plain.rsplit("::").next().unwrap_or(&plain).to_owned()
}

fn demangle(symbol: &str) -> Option<String> {
    // Anything else is a C name, which the demangler might take for a type: `f` is not `float`.
    let mangled = symbol.starts_with("_Z").then_some(symbol)?;
    // Compilers append `.constprop.0`, `$local` and the like.
    let mangled = mangled.split(['.', '$']).next()?;
    let parsed = Symbol::new_with_options(mangled, &ParseOptions::default().recursion_limit(RECURSION_LIMIT)).ok()?;
    let options =
        DemangleOptions::new().no_params().no_return_type().hide_expression_literal_types().recursion_limit(512);
    parsed.demangle_with_options(&options).ok()
}

/// Removes namespaces that only encode a version or a translation unit, such as `THRUST_300001_SM_900_NS`.
fn without_abi_namespaces(name: &str) -> String {
    let mut kept = String::with_capacity(name.len());
    for part in name.replace("(anonymous namespace)::", "").split_inclusive("::") {
        let path = part.strip_suffix("::").unwrap_or("");
        let before = path.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let word = &path[before.len()..];
        let is_abi = word.starts_with("_INTERNAL_")
            || word.starts_with("_GLOBAL__N")
            || word == "__cxx11"
            || word.contains("_SM_") && ["THRUST_", "CUB_", "_V_"].iter().any(|start| word.starts_with(start))
            || word.strip_prefix("__").is_some_and(|rest| rest.parse::<u32>().is_ok());
        kept.push_str(if is_abi { before } else { part });
    }
    kept
}

/// Replaces template arguments nested `depth` or more deep with `...`.
fn elide_templates(name: &str, depth: usize) -> String {
    let mut kept = String::new();
    let mut level = 0_usize;
    for (at, c) in name.char_indices() {
        let in_operator = || name[..at].trim_end_matches(['<', '>', '-', '=']).ends_with("operator");
        match c {
            '<' if !in_operator() => {
                level += 1;
                if level <= depth {
                    kept.push_str(if level == depth { "<..." } else { "<" });
                }
            }
            '>' if level > 0 && !in_operator() => {
                if level <= depth {
                    kept.truncate(kept.trim_end().len());
                    kept.push('>');
                }
                level -= 1;
            }
            _ if level < depth => kept.push(c),
            _ => {}
        }
    }
    kept
}
