//! Where a function's parameters lie, and which of their words pass a capability along a call.

use std::ops::Range;

use capsan_ptx::{Function, Instruction, Operand, Parameter, Statement, Symbol};

use crate::program::{Named, Program};

/// The most argument words of one call that pass a capability. The callee looks up any others.
pub(crate) const ARGUMENT_SLOTS: usize = 12;
/// The same for the words of a result.
pub(crate) const RESULT_SLOTS: usize = 2;
/// A large structure must leave slots for the parameters after it.
const SLOTS_PER_PARAMETER: u64 = 4;

/// The words of a parameter list that pass a capability: for each slot, the parameter's index and the byte offset.
#[derive(Default)]
pub(crate) struct Slots(pub Vec<(usize, i64)>);

impl Slots {
    fn new(sizes: impl Iterator<Item = u64>, most: usize) -> Self {
        let words = |(index, size): (usize, u64)| {
            (0..(size / 8).min(SLOTS_PER_PARAMETER)).map(move |word| (index, 8 * word as i64))
        };
        Self(sizes.enumerate().flat_map(words).take(most).collect())
    }

    pub fn arguments(function: &Function<'_>) -> Self {
        Self::new(function.parameters.iter().map(|&one| size(function, one)), ARGUMENT_SLOTS)
    }

    pub fn results(function: &Function<'_>) -> Self {
        Self::new(function.results.iter().map(|&one| size(function, one)), RESULT_SLOTS)
    }

    /// The argument and result slots of a call in `caller`, if its signature is known.
    pub fn of_call(program: &Program<'_>, caller: &Function<'_>, instruction: &Instruction<'_>) -> Option<[Self; 2]> {
        let by_name = |name: &str| {
            let Named::Routine(index) = program.named(name)? else { return None };
            let callee = &program.routines[index].function;
            Some([Self::arguments(callee), Self::results(callee)])
        };
        let call = instruction.call()?;
        if let Operand::Symbol(Symbol::Module(name), _) = call.target {
            return by_name(name);
        }
        caller.statements().iter().find_map(|statement| match statement {
            Statement::Prototype(label, prototype) if call.signature == Some(*label) => Some([
                Self::new(prototype.parameters.iter().map(|one| one.size()), ARGUMENT_SLOTS),
                Self::new(prototype.results.iter().map(|one| one.size()), RESULT_SLOTS),
            ]),
            Statement::CallTargets(label, names) if call.signature == Some(*label) => by_name(names.first()?),
            _ => None,
        })
    }

    pub fn find(&self, parameter: usize, offset: i64) -> Option<usize> {
        self.0.iter().position(|&slot| slot == (parameter, offset))
    }
}

/// The bytes of each of a kernel's parameters in its argument buffer.
pub(crate) fn parameter_layout(kernel: &Function<'_>) -> Vec<Range<u32>> {
    let mut end = 0_u32;
    let place = |parameter: &Parameter| {
        let align = if let Parameter::Var(var) = *parameter { kernel.variable(var).alignment() } else { 1 };
        let start = end.checked_next_multiple_of(align.max(1)).unwrap_or(u32::MAX);
        end = start.saturating_add(size(kernel, *parameter).try_into().unwrap_or(u32::MAX));
        start..end
    };
    kernel.parameters.iter().map(place).collect()
}

fn size(function: &Function<'_>, parameter: Parameter) -> u64 {
    match parameter {
        Parameter::Var(var) => function.variable(var).size(),
        Parameter::Reg(reg) => function.group(reg).ty.bytes().into(),
    }
}
