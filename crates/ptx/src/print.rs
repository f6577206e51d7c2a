//! Tree to text, in pieces that a rewriter can mix with its own. No piece but a module ends with a line break.
//!
//! Names are printed as they were declared, so a piece means the same only inside the scopes that it came from.

use std::fmt::{Display, Formatter, Result};

use crate::{
    Address, Attribute, Base, Function, Guard, Header, Initial, Instruction, Item, Label, Linkage, Location, Module,
    Operand, Parameter, Position, Prototype, Reg, RegisterGroup, Space, Statement, Symbol, Var, Variable,
};

/// A part of a function, which needs the function's names to be printed.
pub trait Show {
    /// Writes the part.
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result;
}

/// What [`Function::show`] gives.
pub struct Shown<'s, T: ?Sized>(&'s Function<'s>, &'s T);

impl<T: Show + ?Sized> Display for Shown<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.1.show(self.0, f)
    }
}

impl Function<'_> {
    /// The text of a register, variable name, label, symbol, guard, address, operand, instruction, statement or
    /// parameter of this function. A slice is separated by commas.
    pub fn show<'s, T: Show + ?Sized>(&'s self, part: &'s T) -> Shown<'s, T> {
        Shown(self, part)
    }
}

impl Display for Module<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        writeln!(f, "{}", self.header)?;
        self.items.iter().try_for_each(|item| writeln!(f, "{item}"))
    }
}

impl Display for Header {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (major, minor) = self.version;
        write!(f, ".version {major}.{minor}\n.target {}\n.address_size {}", self.targets.join(", "), self.address_size)
    }
}

impl Display for Item<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Function(function) => function.fmt(f),
            Self::Variable(variable) => write!(f, "{variable};"),
            Self::Alias { alias, target } => write!(f, ".alias {alias}, {target};"),
            Self::Section { name, body } => write!(f, ".section {name} {{{body}}}"),
            Self::File { text, .. } | Self::Other(text) => f.write_str(text),
        }
    }
}

/// The directive and a space, or nothing.
impl Display for Linkage {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(match self {
            Self::Internal => "",
            Self::Visible => ".visible ",
            Self::Extern => ".extern ",
            Self::Weak => ".weak ",
            Self::Common => ".common ",
        })
    }
}

impl Display for Function<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let leads = |attribute: &&Attribute<'_>| attribute.name == "attribute";
        write!(f, "{}{} ", self.linkage, if self.is_kernel { ".entry" } else { ".func" })?;
        self.attributes.iter().filter(leads).try_for_each(|attribute| write!(f, "{} ", attribute.text))?;
        if !self.results.is_empty() {
            write!(f, "({}) ", self.show(&self.results[..]))?;
        }
        write!(f, "{}({})", self.name, self.show(&self.parameters[..]))?;
        self.attributes.iter().filter(|one| !leads(one)).try_for_each(|attribute| write!(f, "\n{}", attribute.text))?;
        let Some(body) = &self.body else { return f.write_str(";") };
        f.write_str("\n{\n")?;
        for statement in body {
            f.write_str(if matches!(statement, Statement::Label(_)) { "" } else { "\t" })?;
            statement.show(self, f)?;
            f.write_str("\n")?;
        }
        f.write_str("}")
    }
}

/// The declaration without its semicolon, as it stands in a parameter list.
impl Display for Variable<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}{}", self.linkage, if self.space == Space::Generic { ".reg" } else { self.space.modifier() })?;
        if let Some(attribute) = self.attribute {
            write!(f, " .attribute({attribute})")?;
        }
        if let Some(align) = self.align {
            write!(f, " .align {align}")?;
        }
        if self.vector_len > 1 {
            write!(f, " .v{}", self.vector_len)?;
        }
        write!(f, " .{}", self.ty.name())?;
        if let Some(pointer) = self.pointer {
            write!(f, " {pointer}")?;
        }
        write!(f, " {}", self.name)?;
        for length in &self.dimensions {
            if *length == 0 { f.write_str("[]") } else { write!(f, "[{length}]") }?;
        }
        let Some(values) = &self.initializer else { return Ok(()) };
        f.write_str(" = ")?;
        rows(values, &self.shape(), f)
    }
}

/// Puts back the braces of a flattened initialiser.
fn rows(values: &[Initial<'_>], shape: &[u64], f: &mut Formatter<'_>) -> Result {
    let Some((_, inner)) = shape.split_first() else { return values.first().unwrap_or(&Initial::Int(0)).fmt(f) };
    let stride = inner.iter().fold(1_usize, |stride, &length| stride.saturating_mul(length as usize));
    f.write_str("{")?;
    commas(values.chunks(stride.max(1)), f, |row, f| rows(row, inner, f))?;
    f.write_str("}")
}

impl Display for Initial<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match *self {
            Self::Int(value) => write!(f, "{value}"),
            Self::F32(bits) => write!(f, "0f{bits:08X}"),
            Self::F64(bits) => write!(f, "0d{bits:016X}"),
            Self::Address { name, offset, generic, byte: Some(byte) } => {
                write!(f, "0xFF{}({})", "00".repeat(byte.into()), Self::Address { name, offset, generic, byte: None })
            }
            Self::Address { name, offset, generic: true, .. } => write!(f, "generic({name}){}", Plus(offset)),
            Self::Address { name, offset, .. } => write!(f, "{name}{}", Plus(offset)),
        }
    }
}

/// The declaration without its semicolon.
impl Display for RegisterGroup<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(".reg")?;
        if self.vector_len > 1 {
            write!(f, " .v{}", self.vector_len)?;
        }
        write!(f, " .{} {}", self.ty.name(), self.name)?;
        self.count.map_or(Ok(()), |count| write!(f, "<{count}>"))
    }
}

/// From `.callprototype` to the semicolon.
impl Display for Prototype<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(".callprototype (")?;
        commas(&self.results, f, Display::fmt)?;
        f.write_str(") _ (")?;
        commas(&self.parameters, f, Display::fmt)?;
        f.write_str(")")?;
        self.attributes.iter().try_for_each(|attribute| write!(f, " {}", attribute.text))?;
        f.write_str(";")
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{} {} {}", self.file, self.line, self.column)
    }
}

impl Display for Location<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, ".loc {}", self.position)?;
        let Some(inlined) = self.inlined else { return Ok(()) };
        let offset = Plus(inlined.name_offset.into());
        write!(f, ", function_name {}{offset}, inlined_at {}", inlined.name_label, inlined.at)
    }
}

impl<T: Show> Show for [T] {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        commas(self, f, |part, f| part.show(function, f))
    }
}

impl<T: Show + ?Sized> Show for &T {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        (**self).show(function, f)
    }
}

impl Show for Reg {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        let group = function.group(*self);
        f.write_str(group.name)?;
        if group.count.is_some() { write!(f, "{}", self.0 - group.first.0) } else { Ok(()) }
    }
}

impl Show for Var {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        f.write_str(function.variable(*self).name)
    }
}

impl Show for Label {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        f.write_str(function.labels[self.0 as usize])
    }
}

impl Show for Symbol<'_> {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Var(var) => var.show(function, f),
            Self::Module(name) => f.write_str(name),
        }
    }
}

impl Show for Parameter {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        match *self {
            Self::Var(var) => function.variable(var).fmt(f),
            Self::Reg(reg) => function.group(reg).fmt(f),
        }
    }
}

impl Show for Guard {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        f.write_str(if self.negated { "@!" } else { "@" })?;
        self.predicate.show(function, f)
    }
}

impl Show for Address<'_> {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        match &self.base {
            // nvcc writes `+0` after the frame pointer, and under `-G` that assembles to an addition.
            Base::Reg(reg) if function.group(*reg).name == "%SP" => {
                write!(f, "[{}+{}]", function.show(reg), self.offset)
            }
            Base::Reg(reg) => write!(f, "[{}{}]", function.show(reg), Plus(self.offset)),
            Base::Symbol(symbol) => write!(f, "[{}{}]", function.show(symbol), Plus(self.offset)),
            Base::Absolute => write!(f, "[{}]", self.offset),
        }
    }
}

impl Show for Operand<'_> {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Reg(reg) => reg.show(function, f),
            Self::Not(reg) => write!(f, "!{}", function.show(reg)),
            Self::Negated(inner) => write!(f, "-{}", function.show(&**inner)),
            Self::Displaced(reg, offset) => write!(f, "{}+{offset}", function.show(reg)),
            Self::Part(reg, selector) => write!(f, "{}.{selector}", function.show(reg)),
            Self::Pair(pair) => write!(f, "{}|{}", function.show(&pair[0]), function.show(&pair[1])),
            Self::Special(name) => f.write_str(name),
            Self::Int(value) => Initial::Int(*value).fmt(f),
            Self::F32(bits) => Initial::F32(*bits).fmt(f),
            Self::F64(bits) => Initial::F64(*bits).fmt(f),
            Self::Symbol(symbol, offset) => write!(f, "{}{}", function.show(symbol), Plus(*offset)),
            Self::Label(label) => label.show(function, f),
            Self::Sink => f.write_str("_"),
            Self::Vector(parts) => write!(f, "{{{}}}", function.show(&parts[..])),
            Self::List(parts) => write!(f, "({})", function.show(&parts[..])),
            Self::Address(address) => address.show(function, f),
            Self::Indexed(parts) => write!(f, "[{}]", function.show(&parts[..])),
        }
    }
}

impl Show for Instruction<'_> {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        if let Some(guard) = &self.guard {
            write!(f, "{} ", function.show(guard))?;
        }
        f.write_str(self.opcode)?;
        f.write_str(self.modifiers)?;
        if !self.operands.is_empty() {
            f.write_str(" ")?;
            self.operands.show(function, f)?;
        }
        f.write_str(";")
    }
}

impl Show for Statement<'_> {
    fn show(&self, function: &Function<'_>, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Instruction(instruction) => instruction.show(function, f),
            Self::Label(label) => write!(f, "{}:", function.show(label)),
            Self::Location(location) => location.fmt(f),
            Self::Registers(group) => write!(f, "{};", function.registers[*group]),
            Self::Variable(var) => write!(f, "{};", function.variable(*var)),
            Self::Open => f.write_str("{"),
            Self::Close => f.write_str("}"),
            Self::Prototype(label, prototype) => write!(f, "{}: {prototype}", function.show(label)),
            Self::BranchTargets(label, targets) => {
                write!(f, "{}: .branchtargets {};", function.show(label), function.show(&targets[..]))
            }
            Self::CallTargets(label, names) => {
                write!(f, "{}: .calltargets {};", function.show(label), names.join(", "))
            }
            Self::Other(text) => f.write_str(text),
        }
    }
}

/// An offset after a name. A negative one is written `+-4`.
struct Plus(i64);

impl Display for Plus {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if self.0 == 0 { Ok(()) } else { write!(f, "+{}", self.0) }
    }
}

fn commas<T>(
    parts: impl IntoIterator<Item = T>,
    f: &mut Formatter<'_>,
    write: impl Fn(T, &mut Formatter<'_>) -> Result,
) -> Result {
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            f.write_str(", ")?;
        }
        write(part, f)?;
    }
    Ok(())
}
