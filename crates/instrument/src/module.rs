//! Puts a twin's text together: declarations, variables, helpers and the checked functions.

use std::fmt::Write;

use capsan_ptx::{Function, Linkage};

use crate::insert::helpers::{LAYOUTS, Linker};
use crate::insert::{BLOCK, CALLER_PARAMETER, Shared, caller_parameter};
use crate::program::Program;
use crate::{ENVIRONMENT, Options};

/// The driver's functions that the helpers call, with their declarations.
const HEAP_FUNCTIONS: [(&str, &str); 2] = [
    ("malloc", ".extern .func (.param .b64 result) malloc(.param .b64 size);"),
    ("free", ".extern .func free(.param .b64 block);"),
];

/// One checked function.
pub(crate) struct Written {
    pub body: String,
    /// The size of a kernel's appended parameter.
    pub appended_bytes: Option<usize>,
}

/// The text of a twin, given each of the program's routines.
pub(crate) fn text(program: &Program<'_>, twin: &Shared<'_>, written: &[Written]) -> Result<String, std::fmt::Error> {
    let mut text = String::with_capacity(written.iter().map(|one| one.body.len() + 1024).sum::<usize>() + 32 * 1024);
    writeln!(text, "{}\n", program.header)?;
    for external in &program.externals {
        writeln!(text, "{}", Function { linkage: Linkage::Extern, ..external.clone() })?;
    }
    for (name, declaration) in HEAP_FUNCTIONS {
        if twin.features.allocates && program.named(name).is_none() {
            writeln!(text, "{declaration}")?;
        }
    }
    for routine in program.routines.iter().filter(|routine| !routine.function.is_kernel) {
        writeln!(text, "{};", signature(&routine.function, None, twin.options))?;
    }
    for variable in program.variables.iter().filter(|variable| variable.import.is_none()) {
        writeln!(text, "{};", variable.declaration)?;
    }
    // The context, the imports, and the token of a kernel that has no room for it among its parameters.
    let words = program.imports.len() + 2;
    writeln!(text, ".visible {} .align 8 .b64 {ENVIRONMENT}[{words}];", twin.features.environment_space())?;
    if twin.features.tagged {
        let layouts: Vec<String> = twin.layouts.iter().map(u32::to_string).collect();
        writeln!(text, ".global .align 4 .u32 {LAYOUTS}[{}] = {{{}}};", layouts.len(), layouts.join(", "))?;
    }

    let (library, mut code) = (twin.features.library(), String::with_capacity(text.capacity()));
    let mut linker = Linker::new(&library);
    let is_debug = program.routines.iter().any(|routine| routine.debug);
    let inline = !is_debug && linker.can_inline(written.iter().map(|one| one.body.as_str()));
    linker.resolve(&mut code, twin.features.wrappers().lines(), false)?;
    for (routine, written) in program.routines.iter().zip(written) {
        writeln!(code, "\n{}\n{{", signature(&routine.function, written.appended_bytes, twin.options))?;
        linker.resolve(&mut code, written.body.lines(), inline)?;
        code.push_str("}\n");
    }
    text.extend([linker.definitions(), code]);
    Ok(text)
}

fn signature(function: &Function<'_>, appended_bytes: Option<usize>, options: &Options) -> String {
    let mut parameters: Vec<String> = function.parameters.iter().map(|one| function.show(one).to_string()).collect();
    parameters.extend(appended_bytes.map(|bytes| format!(".param .align 8 .b8 {BLOCK}[{bytes}]")));
    parameters.extend((!function.is_kernel).then(|| caller_parameter(CALLER_PARAMETER).to_string()));
    let opening = match &function.results[..] {
        _ if function.is_kernel => ".visible .entry".to_owned(),
        [] => ".func".to_owned(),
        results => format!(".func ({})", function.show(results)),
    };
    let mut lines = vec![format!("{opening} {}(\n\t{}\n)", function.name, parameters.join(",\n\t"))];
    lines.extend(function.attributes.iter().filter(|one| one.name != "attribute").map(|one| one.text.to_owned()));

    // Checks take registers, and a block that fitted must still fit. A limit of the original's own does the same.
    let is_limited =
        ["maxntid", "reqntid", "maxnreg", "blocksareclusters"].iter().any(|name| function.attribute(name).is_some());
    let threads = options.block.map(|block| block.iter().product()).or(options.max_threads);
    match (options.max_registers, threads) {
        _ if !function.is_kernel => {}
        (Some(registers), _) if function.attribute("maxnreg").is_none() => lines.push(format!(".maxnreg {registers}")),
        (_, Some(threads)) if !is_limited => lines.push(format!(".maxntid {threads}")),
        _ => {}
    }
    lines.join("\n")
}
