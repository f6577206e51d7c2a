//! Puts a twin's module together: declarations, variables, helpers and the checked functions.

use capsan_ptx::{Attribute, Function, Initial, Item, Linkage, Module, Space, Type, Variable};

use crate::insert::helpers::{LAYOUTS, Linker};
use crate::insert::{Shared, bytes, declaration, frequency};
use crate::program::Program;
use crate::{ENVIRONMENT, Error, SUPPRESSED};

/// The driver's functions that the helpers call, with their declarations.
const HEAP_FUNCTIONS: [(&str, &str); 2] = [
    ("malloc", ".extern .func (.param .b64 result) malloc(.param .b64 size);"),
    ("free", ".extern .func free(.param .b64 block);"),
];

/// The module of a twin, given the checked form of each of the program's routines.
pub(crate) fn assemble<'a>(
    program: &Program<'a>,
    twin: &Shared<'a>,
    functions: Vec<Function<'a>>,
) -> Result<Module<'a>, Error> {
    let external = |function: &Function<'a>| Item::Function(Function { linkage: Linkage::Extern, ..function.clone() });
    let mut items: Vec<_> = program.externals.iter().map(external).collect();
    let missing = HEAP_FUNCTIONS.iter().filter(|(name, _)| twin.features.allocates && program.named(name).is_none());
    items.extend(missing.map(|(_, declaration)| Item::Other(declaration)));

    let inlines = !program.routines.iter().any(|routine| routine.debug);
    let weighs = inlines && program.header.version >= frequency::FIRST_VERSION;
    let library = twin.names.alloc(twin.features.library(&program.header));
    let mut linker = Linker::new(library, twin.names, inlines, inlines && !weighs)?;
    let finish = |function| limited(frequency::weigh(linker.link(function), weighs, twin.names), twin);
    let functions: Vec<_> = functions.into_iter().map(finish).collect();
    items.extend(functions.iter().filter(|one| !one.is_kernel).map(|one| Item::Function(declaration(one, twin.names))));

    let own = program.variables.iter().filter(|variable| variable.import.is_none());
    let visible =
        |space, name, align, length| Variable { linkage: Linkage::Visible, ..bytes(space, name, align, length) };
    let layouts = twin.features.tagged.then(|| Variable {
        ty: Type::U32,
        initializer: Some(twin.layouts.iter().map(|&word| Initial::Int(word.into())).collect()),
        ..bytes(Space::Global, LAYOUTS, 4, twin.layouts.len())
    });
    // The context, the imports, and the token of a kernel that has no room for it among its parameters.
    let environment = visible(twin.features.environment_space(), ENVIRONMENT, 8, 8 * (program.imports.len() + 2));
    let suppressed = visible(Space::Global, SUPPRESSED, 1, twin.sites.list.len().max(1));
    let variables = own.map(|variable| variable.declaration.clone()).chain([environment, suppressed]).chain(layouts);
    items.extend(variables.map(Item::Variable));
    items.extend(linker.definitions.into_iter().chain(functions).map(Item::Function));
    Ok(Module { header: program.header.clone(), items })
}

/// Checks take registers, and as many blocks must fit as did. A limit of the original's own does the same.
fn limited<'a>(mut function: Function<'a>, twin: &Shared<'a>) -> Function<'a> {
    function.attributes.retain(|attribute| attribute.name != "attribute");
    let is_limited =
        ["maxntid", "reqntid", "maxnreg", "blocksareclusters"].iter().any(|name| function.attribute(name).is_some());
    let limit = match (twin.options.max_registers, twin.options.max_threads) {
        _ if !function.is_kernel => None,
        (Some(registers), _) if function.attribute("maxnreg").is_none() => Some(("maxnreg", registers)),
        (_, Some(threads)) if !is_limited => Some(("maxntid", threads)),
        _ => None,
    };
    let attribute =
        |(name, value)| Attribute { name, values: vec![value], text: twin.names.alloc(format!(".{name} {value}")) };
    function.attributes.extend(limit.map(attribute));
    Function { linkage: if function.is_kernel { Linkage::Visible } else { Linkage::Internal }, ..function }
}
