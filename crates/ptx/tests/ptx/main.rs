//! The parser and printer. `tests/test_ptx.py` compares the machine code of what they print with the original's.

mod effects;
mod hostile;
mod syntax;

use capsan_ptx::{Function, Instruction, Item, Module, Statement};

const ODDITIES: &str = include_str!("oddities.ptx");
const HEADER: &str = ".version 8.0\n.target sm_90\n.address_size 64\n";

/// A module whose one kernel has this body, starting on line 5.
fn kernel(body: &str) -> String {
    format!("{HEADER}.entry k() {{\n{body}\n}}")
}

fn last_function<'m, 'a>(module: &'m Module<'a>) -> &'m Function<'a> {
    module
        .items
        .iter()
        .rev()
        .find_map(|item| if let Item::Function(found) = item { Some(found) } else { None })
        .unwrap()
}

fn instructions<'f, 'a>(function: &'f Function<'a>) -> Vec<&'f Instruction<'a>> {
    let statements = function.statements().iter();
    statements.filter_map(|one| if let Statement::Instruction(found) = one { Some(found) } else { None }).collect()
}
