//! The function that is being built: its statements so far, and the registers and labels that they use.

use capsan_ptx::{
    Address, Base, Function, Guard, Instruction, Label, Operand, Reg, RegisterGroup, Statement, Symbol, Type, Var,
    Variable,
};
use rustc_hash::FxHashMap;
use typed_arena::Arena;

use crate::flow::{At, Block, Value};

/// Adds an instruction: `emit!(code, "add.s32", sum, first, 1)`. With `@guard;` before the mnemonic it is guarded.
macro_rules! emit {
    ($code:expr, @$guard:expr; $mnemonic:expr $(, $operand:expr)*) => {{
        let (guard, operands) = ($guard.into(), vec![$($crate::insert::code::Argument::operand(&$operand)),*]);
        $code.instruction(guard, AsRef::<str>::as_ref(&$mnemonic), operands)
    }};
    ($code:expr, $mnemonic:expr $(, $operand:expr)*) => { emit!($code, @None; $mnemonic $(, $operand)*) };
}

/// Adds an instruction that writes a new register of so many bits, and gives that register.
macro_rules! compute {
    ($code:expr, $bits:expr, $mnemonic:expr $(, $operand:expr)*) => {{
        let result = capsan_ptx::Operand::Reg($code.register($bits));
        emit!($code, $mnemonic, result $(, $operand)*);
        result
    }};
}

/// The same for a predicate.
macro_rules! decide {
    ($code:expr, $mnemonic:expr $(, $operand:expr)*) => {{
        let result = $code.predicate();
        emit!($code, $mnemonic, result $(, $operand)*);
        result
    }};
}
pub(super) use {compute, decide, emit};

/// Registers are declared so many at a time.
const GROUP: u32 = 64;

/// A place for code that is only later found to be needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Point {
    /// Before the first statement.
    Prologue,
    /// At the top of a block.
    Start(Block),
    /// Straight after a statement.
    Beside(At),
    /// After the statements that it is scheduled with, for code that has no branch.
    Ahead(At),
    /// After all such code of those statements.
    After(At),
    /// Where a pointer in a loop has turned out to be into another object than the last.
    Found(Value),
}

#[derive(Clone)]
pub(super) enum Piece<'a> {
    Statement(Statement<'a>),
    Point(Point),
}

pub(crate) struct Code<'a> {
    /// Without its body.
    pub function: Function<'a>,
    pub(super) pieces: Vec<Piece<'a>>,
    points: FxHashMap<Point, Vec<Piece<'a>>>,
    names: &'a Arena<String>,
    mnemonics: FxHashMap<&'a str, &'a str>,
    /// For each type, the registers that are declared and unused.
    spare: FxHashMap<(Type, u32), std::ops::Range<u32>>,
}

/// What can be an operand.
pub(super) trait Argument<'a> {
    fn operand(&self) -> Operand<'a>;
}

impl<'a> Argument<'a> for Operand<'a> {
    fn operand(&self) -> Operand<'a> {
        self.clone()
    }
}

impl<'a, T: Argument<'a>> Argument<'a> for &T {
    fn operand(&self) -> Operand<'a> {
        (*self).operand()
    }
}

macro_rules! arguments {
    ($($ty:ty => |$it:ident| $operand:expr,)*) => {$(
        impl<'a> Argument<'a> for $ty {
            fn operand(&self) -> Operand<'a> {
                let $it = *self;
                $operand
            }
        }
    )*};
}

arguments! {
    Reg => |it| Operand::Reg(it),
    Label => |it| Operand::Label(it),
    Var => |it| Operand::Symbol(Symbol::Var(it), 0),
    Guard => |it| if it.negated { Operand::Not(it.predicate) } else { Operand::Reg(it.predicate) },
    i32 => |it| Operand::Int(it.into()),
    u32 => |it| Operand::Int(it.into()),
    i64 => |it| Operand::Int(it),
    u64 => |it| Operand::Int(it.cast_signed()),
    usize => |it| Operand::Int(it as i64),
}

/// The memory operand at so many bytes from a register or a variable.
pub(super) fn memory<'a>(base: impl Argument<'a>, offset: usize) -> Operand<'a> {
    let start = Address::of(&base.operand()).unwrap_or(Address { base: Base::Absolute, offset: 0 });
    Operand::Address(Address { offset: start.offset + offset as i64, ..start })
}

pub(super) fn vector<'a>(parts: &[&dyn Argument<'a>]) -> Operand<'a> {
    Operand::Vector(parts.iter().map(|part| part.operand()).collect())
}

pub(super) fn named(name: &str) -> Operand<'_> {
    Operand::Symbol(Symbol::Module(name), 0)
}

pub(super) fn not(guard: Guard) -> Guard {
    Guard { negated: !guard.negated, ..guard }
}

impl<'a> Code<'a> {
    /// Starts a function with the declarations of another. `names` holds the names that are made up.
    pub fn new(like: &Function<'a>, names: &'a Arena<String>) -> Self {
        let Function { linkage, is_kernel, name, line, .. } = *like;
        let function = Function {
            linkage,
            is_kernel,
            name,
            results: like.results.clone(),
            parameters: like.parameters.clone(),
            attributes: like.attributes.clone(),
            variables: like.variables.clone(),
            registers: like.registers.clone(),
            labels: like.labels.clone(),
            body: None,
            line,
        };
        let (pieces, points, mnemonics, spare) = Default::default();
        Self { function, pieces, points, names, mnemonics, spare }
    }

    pub fn name(&self, text: String) -> &'a str {
        self.names.alloc(text)
    }

    pub(super) fn predicate(&mut self) -> Guard {
        Guard { predicate: self.typed(Type::Pred, 1), negated: false }
    }

    /// A register of 32 or 64 bits.
    pub(super) fn register(&mut self, bits: u32) -> Reg {
        self.typed(if bits == 64 { Type::B64 } else { Type::B32 }, 1)
    }

    /// A register of the same type as another.
    pub(super) fn like(&mut self, other: Reg) -> Reg {
        let group = self.function.group(other);
        self.typed(group.ty, group.vector_len)
    }

    pub(super) fn typed(&mut self, ty: Type, vector_len: u32) -> Reg {
        if let Some(number) = self.spare.get_mut(&(ty, vector_len)).and_then(Iterator::next) {
            return Reg(number);
        }
        let first = Reg(self.function.register_count());
        let name = self.name(format!("%__{}_{}_", ty.name(), self.function.registers.len()));
        self.function.registers.push(RegisterGroup { name, ty, vector_len, first, count: Some(GROUP) });
        self.spare.insert((ty, vector_len), first.0 + 1..first.0 + GROUP);
        first
    }

    pub(super) fn label(&mut self) -> Label {
        let number = self.function.labels.len();
        self.function.labels.push(self.name(format!("__capsan_{number}")));
        Label(number as u32)
    }

    /// Adds a variable, which something must yet declare.
    pub fn variable(&mut self, variable: Variable<'a>) -> Var {
        self.function.variables.push(variable);
        Var(self.function.variables.len() as u32 - 1)
    }

    pub(super) fn push(&mut self, statement: Statement<'a>) {
        self.pieces.push(Piece::Statement(statement));
    }

    pub(super) fn place(&mut self, label: Label) {
        self.push(Statement::Label(label));
    }

    /// Says that the block which starts here seldom runs.
    pub(super) fn seldom(&mut self) {
        self.push(Statement::Other(super::frequency::RARE));
    }

    /// The opcode and the modifiers of a mnemonic.
    pub(super) fn mnemonic(&mut self, text: &str) -> (&'a str, &'a str) {
        let kept = self.mnemonics.get(text).copied().unwrap_or_else(|| {
            let kept = self.name(text.to_owned());
            *self.mnemonics.entry(kept).or_insert(kept)
        });
        kept.split_at(kept.find('.').unwrap_or(kept.len()))
    }

    pub(super) fn instruction(&mut self, guard: Option<Guard>, mnemonic: &str, operands: Vec<Operand<'a>>) {
        let (opcode, modifiers) = self.mnemonic(mnemonic);
        self.push(Statement::Instruction(Instruction { guard, opcode, modifiers, operands, line: 0 }));
    }

    /// Adds a call of one of the helpers.
    pub(super) fn call(&mut self, helper: &str, results: &[&dyn Argument<'a>], arguments: &[&dyn Argument<'a>]) {
        let list = |parts: &[&dyn Argument<'a>]| Operand::List(parts.iter().map(|part| part.operand()).collect());
        let target = named(self.mnemonic(&format!("{}{helper}", super::helpers::PREFIX)).0);
        let results = (!results.is_empty()).then(|| list(results));
        self.instruction(None, "call", results.into_iter().chain([target, list(arguments)]).collect());
    }

    /// Marks where the code of a point goes.
    pub(super) fn mark(&mut self, point: Point) {
        self.pieces.push(Piece::Point(point));
    }

    pub(super) fn append(&mut self, point: Point, pieces: Vec<Piece<'a>>) {
        self.points.entry(point).or_default().extend(pieces);
    }

    /// Takes the statements so far, with the code of each point in its place.
    pub(super) fn take(&mut self) -> Vec<Statement<'a>> {
        let (pieces, points, mut statements) =
            (std::mem::take(&mut self.pieces), std::mem::take(&mut self.points), Vec::new());
        self.expand(pieces, &points, &mut statements);
        statements
    }

    /// The finished function, with declarations for its groups of registers from `first` on.
    pub(super) fn declared(mut self, first: usize) -> Function<'a> {
        let body = (first..self.function.registers.len()).map(Statement::Registers).chain(self.take()).collect();
        Function { body: Some(body), ..self.function }
    }

    /// Gives the labels that some statements define new names, so that they can be used once more.
    pub(super) fn relabel(&mut self, statements: &mut [Statement<'a>]) {
        let mut renamed = FxHashMap::default();
        for statement in &mut *statements {
            if let Statement::Label(label)
            | Statement::Prototype(label, _)
            | Statement::BranchTargets(label, _)
            | Statement::CallTargets(label, _) = statement
            {
                *label = *renamed.entry(*label).or_insert(self.label());
            }
        }
        let rename = |label: &mut Label| *label = renamed.get(label).copied().unwrap_or(*label);
        for statement in statements.iter_mut().filter(|_| !renamed.is_empty()) {
            match statement {
                Statement::BranchTargets(_, targets) => targets.iter_mut().for_each(rename),
                Statement::Instruction(Instruction { operands, .. }) => {
                    if let Some(Operand::Label(label)) = operands.last_mut() {
                        rename(label);
                    }
                }
                _ => {}
            }
        }
    }

    fn expand(
        &mut self,
        pieces: Vec<Piece<'a>>,
        points: &FxHashMap<Point, Vec<Piece<'a>>>,
        statements: &mut Vec<Statement<'a>>,
    ) {
        for piece in pieces {
            match piece {
                Piece::Statement(statement) => statements.push(statement),
                Piece::Point(point) => {
                    let (Some(pieces), start) = (points.get(&point), statements.len()) else { continue };
                    self.expand(pieces.clone(), points, statements);
                    self.relabel(&mut statements[start..]);
                }
            }
        }
    }

    /// The conjunction of a predicate and perhaps another.
    pub(super) fn both(&mut self, first: Guard, second: Option<Guard>) -> Guard {
        second.map_or(first, |second| decide!(self, "and.pred", self.plain(first), self.plain(second)))
    }

    /// The disjunction of some predicates, if there are any.
    pub(super) fn any(&mut self, predicates: Vec<Guard>) -> Option<Guard> {
        predicates.into_iter().reduce(|one, other| decide!(self, "or.pred", self.plain(one), self.plain(other)))
    }

    /// A predicate that is not negated.
    pub(super) fn plain(&mut self, guard: Guard) -> Guard {
        if guard.negated { decide!(self, "not.pred", guard.predicate) } else { guard }
    }

    /// An unsigned number in another width.
    pub(super) fn resize(&mut self, value: Operand<'a>, from: u32, to: u32) -> Operand<'a> {
        if from == to { value } else { compute!(self, to, format!("cvt.u{to}.u{from}"), value) }
    }

    /// A zero that `ptxas` cannot see. `%smid` is volatile, so each is worked out where it stands.
    pub(super) fn unseen_zero(&mut self) -> Operand<'a> {
        compute!(self, 32, "shr.u32", compute!(self, 32, "mov.u32", Operand::Special("%smid")), 24)
    }

    pub(super) fn plus(&mut self, value: Operand<'a>, offset: i64, bits: u32) -> Operand<'a> {
        if offset == 0 { value } else { compute!(self, bits, format!("add.s{bits}"), value, offset) }
    }
}
