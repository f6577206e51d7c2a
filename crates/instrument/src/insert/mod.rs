//! Builds the checked form of one function.
//!
//! A kernel whose precondition covers some accesses through its arguments gets two bodies. The blocks that the host has
//! proved run the first, which lacks those checks.

mod calls;
mod code;
mod compare;
mod early;
mod fields;
pub(crate) mod frequency;
pub(crate) mod helpers;
mod lookup;
mod operands;
mod rare;
mod regions;
mod stop;
mod tensor;
mod usage;
mod verify;

use std::ops::Range;

use capsan_ptx::{Function, Guard, Instruction, Operand, Parameter, Reg, Space, Statement, Type, Var, Variable};
use code::{Code, Piece, Point, compute, decide, emit, memory, named};
use early::Early;
use fields::Fields;
use helpers::{Features, frame, log};
use rustc_hash::FxHashMap;
use typed_arena::Arena;
use usage::Marks;
use verify::Tested;

use crate::flow::At;
use crate::kernel::head;
use crate::objects::Objects;
use crate::plan::{self, ArgumentRoots, Body, Fate, Plan};
use crate::provenance::{Root, Static};
use crate::routine::Analysis;
use crate::sites::Sites;
use crate::twin::NOTE_BITS;
use crate::{ENVIRONMENT, Error, Options};

/// What the functions of one twin share while they are built.
pub(crate) struct Shared<'a> {
    pub options: &'a Options,
    pub names: &'a Arena<String>,
    pub features: Features,
    pub sites: Sites,
    pub objects: Objects<'a>,
    /// The words of [`helpers::LAYOUTS`].
    pub layouts: Vec<u32>,
}

/// One function, ready to be built.
pub(crate) struct Job<'a, 'j> {
    pub routine: &'j Analysis<'a>,
    pub plan: &'j Plan<'a>,
    /// The site of the plan's first check. The others follow in order.
    pub first_site: u32,
    /// The sites of its calls and narrowings.
    pub other_sites: FxHashMap<At, u32>,
    pub arguments: &'j mut ArgumentRoots,
    /// Whether a kernel has an appended parameter.
    pub appends: bool,
    pub tagged_frame: Option<Var>,
}

struct Writer<'a, 'w> {
    twin: &'w mut Shared<'a>,
    routine: &'w Analysis<'a>,
    plan: &'w Plan<'a>,
    first_site: u32,
    other_sites: FxHashMap<At, u32>,
    arguments: &'w mut ArgumentRoots,
    code: Code<'a>,
    /// A kernel's bounds, or the address of a device function's caller's record.
    appended: Option<Var>,
    /// That address, and that of the innermost record: the function's own, if it has one.
    caller: Reg,
    frame: Reg,
    /// The stack variable whose address carries an epoch, and the register with that address.
    tagged_frame: Option<(Var, Reg)>,
    /// Where a region lists the accesses that need a second look.
    log: Var,
    /// The stack variables that have been added.
    locals: Vec<Var>,
    body: Body,
    fields: Fields<'a>,
    early: Early,
    /// It is there while rare code is being emitted.
    rare: Option<rare::Rare<'a>>,
    marks: Marks,
    /// The verdict on the next tensor copy, if the check of its side in shared memory has already asked for it.
    judged: Option<tensor::TensorVerdict<'a>>,
    /// The code that runs only when a test fails, which goes after the rest.
    cold: Vec<Piece<'a>>,
    /// How many scopes are open. Code that is in one cannot be moved out.
    depth: u32,
    tested: Tested,
}

/// The checked form of a function.
pub(crate) fn function<'a>(twin: &mut Shared<'a>, job: Job<'a, '_>) -> Result<Function<'a>, Error> {
    let Job { routine, plan, first_site, other_sites, arguments, appends, tagged_frame } = job;
    let original = routine.flow.function;
    let mut code = Code::new(original, twin.names);
    let appended = match original.is_kernel {
        true => appends.then(|| bytes(Space::Param, "__capsan_block", 8, 0)),
        false => Some(caller_parameter("__capsan_caller")),
    };
    let mut writer = Writer {
        appended: appended.map(|variable| code.variable(variable)),
        caller: code.register(32),
        frame: code.register(32),
        tagged_frame: tagged_frame.map(|var| (var, code.register(64))),
        log: code.variable(bytes(Space::Local, "__capsan_log", 16, log::ENTRIES)),
        twin,
        routine,
        plan,
        first_site,
        other_sites,
        arguments,
        code,
        locals: Vec::new(),
        body: Body::Full,
        fields: Fields::default(),
        early: Early::new(routine.flow),
        rare: None,
        marks: Marks::default(),
        judged: None,
        cold: Vec::new(),
        depth: 0,
        tested: Tested::default(),
    };
    if writer.twin.features.framed {
        writer.open_records();
    }
    let mut statements = Vec::new();
    if plan.has_two_bodies {
        let full = writer.choose_body();
        statements.extend(writer.code.take());
        statements.extend(writer.body(Body::Proved));
        writer.code.place(full);
    }
    statements.extend(writer.code.take());
    statements.extend(writer.body(Body::Full));
    let (tested, audits) = (std::mem::take(&mut writer.tested), writer.twin.options.audit);
    let function = writer.finish(statements);
    if cfg!(debug_assertions) || audits {
        verify::verify(&function, routine, plan, &tested).map_err(Error::Unverified)?;
    }
    Ok(function)
}

impl<'a> Writer<'a, '_> {
    /// Emits the jump that blocks which are not proved take.
    fn choose_body(&mut self) -> capsan_ptx::Label {
        let (proved, full) = (self.code.label(), self.code.label());
        let extent = compute!(self.code, 32, "ld.param.u32", self.appended(head::PROVED));
        // With no other check to make, a launch that is proved whole runs the original.
        if self.plan.checks.iter().any(|check| check.fate == Fate::Kept) {
            let is_all = decide!(self.code, "setp.eq.u32", extent, head::ALL_BLOCKS);
            self.tested.note_dispatch(is_all);
            emit!(self.code, @is_all; "bra.uni", proved);
        }
        let is_none = decide!(self.code, "setp.eq.u32", extent, head::NO_BLOCKS);
        emit!(self.code, @is_none; "bra.uni", full);
        let mut outside = Vec::new();
        for (axis, name) in ["%ctaid.x", "%ctaid.y", "%ctaid.z"].into_iter().enumerate() {
            let [first, count] = [0, 4]
                .map(|field| compute!(self.code, 32, "ld.param.u32", self.appended(head::BLOCKS + 8 * axis + field)));
            let block = compute!(self.code, 32, "mov.u32", Operand::Special(name));
            outside.push(decide!(self.code, "setp.ge.u32", compute!(self.code, 32, "sub.s32", block, first), count));
        }
        let outside = self.code.any(outside);
        outside.into_iter().for_each(|outside| self.tested.note_dispatch(outside));
        emit!(self.code, @outside; "bra.uni", full);
        self.code.place(proved);
        full
    }

    fn body(&mut self, body: Body) -> Vec<Statement<'a>> {
        (self.body, self.fields) = (body, Fields::default());
        self.early.forget_copies();
        self.code.push(Statement::Open);
        self.code.mark(Point::Prologue);
        self.plan_marks();
        for part in plan::schedule(self.plan, self.routine, body, self.twin.features.framed) {
            self.part(&part);
        }
        self.store_marks(None);
        emit!(self.code, "ret");
        self.code.pieces.append(&mut self.cold);
        self.code.push(Statement::Close);
        let mut statements = self.code.take();
        self.code.relabel(&mut statements);
        statements
    }

    /// Emits statements that are in no region, with the points round them.
    fn plain(&mut self, statements: &[At]) {
        let graph = &self.routine.flow.graph;
        for &at in statements {
            self.statement(at, &[]);
            // A block with phis starts with its label.
            if graph.statements(graph.block_of(at)).start == at {
                self.code.mark(Point::Start(graph.block_of(at)));
            }
        }
        self.follow(statements);
    }

    /// Marks the points that come after some statements.
    fn follow(&mut self, statements: &[At]) {
        statements.iter().for_each(|&at| self.code.mark(Point::Ahead(at)));
        statements.iter().for_each(|&at| self.code.mark(Point::After(at)));
    }

    /// Emits a statement, given the verdicts of those checks that have not been seen to pass.
    fn statement(&mut self, at: At, verdicts: &[stop::Verdict]) {
        let (flow, function) = (self.routine.flow, self.routine.flow.function);
        match &function.statements()[at] {
            Statement::Instruction(_) if !flow.graph.is_reachable(at) => {}
            Statement::Instruction(instruction) if instruction.opcode == "call" => self.call(at),
            // Meeting the other threads at the end would cost each of them a reconvergence.
            Statement::Instruction(jump) if !self.twin.options.observed && self.leaves_unmarked(at) => {
                emit!(self.code, @jump.guard; "ret");
            }
            Statement::Instruction(instruction) => {
                if self.twin.features.framed {
                    self.follow_stores(at);
                    if instruction.opcode == "ret" {
                        self.return_registers(at);
                    }
                }
                if matches!(instruction.opcode, "ret" | "exit") {
                    self.store_marks(instruction.guard);
                }
                self.access(at, verdicts);
                if instruction.opcode == "stackrestore" {
                    self.end_allocas(at);
                }
                // An attempt to widen is reported even if the result is never used.
                for value in flow.values.writes(at).filter(|&value| self.routine.provenance.is_narrowed(value)) {
                    self.capability(&Root::Value(value));
                }
            }
            Statement::Prototype(label, prototype) => {
                let mut prototype = prototype.clone();
                prototype.parameters.push(caller_parameter("_"));
                self.code.push(Statement::Prototype(*label, prototype));
            }
            // These are declared at the top of the function or of the module.
            Statement::Location(_) | Statement::Registers(_) => {}
            Statement::Label(label) if !flow.graph.is_target(*label) => {}
            Statement::Variable(var) if function.variable(*var).space != Space::Param => {}
            Statement::Open | Statement::Close if !self.plan.has_parameters_in_scope(at) => {}
            other => {
                self.depth = self.depth + u32::from(*other == Statement::Open) - u32::from(*other == Statement::Close);
                self.code.push(other.clone());
            }
        }
        self.code.mark(Point::Beside(at));
    }

    /// Adds the appended parameter and the declarations. Registers leave their scopes, so that code can be copied.
    fn finish(mut self, statements: Vec<Statement<'a>>) -> Function<'a> {
        let (original, mut depth, mut body) = (self.routine.flow.function, 0, Vec::new());
        for statement in original.statements() {
            depth += i32::from(*statement == Statement::Open) - i32::from(*statement == Statement::Close);
            if let Statement::Registers(index) = *statement {
                if depth > 0 {
                    self.code.function.registers[index].name = self.code.name(format!("%__scoped_{index}_"));
                }
                body.push(Statement::Registers(index));
            }
        }
        let mut function = self.code.function;
        body.extend((original.registers.len()..function.registers.len()).map(Statement::Registers));
        let own =
            (0..).map(Var).zip(&original.variables).filter(|(_, one)| one.space == Space::Local).map(|(var, _)| var);
        body.extend(own.chain(self.locals).map(Statement::Variable));
        if let Some(appended) = self.appended {
            function.parameters.push(Parameter::Var(appended));
            function.variables[appended.0 as usize].dimensions.fill(self.arguments.bytes() as u64);
        }
        body.extend(statements);
        Function { body: Some(body), ..function }
    }

    /// Gives the code that `build` emits, instead of adding it.
    fn aside(&mut self, build: impl FnOnce(&mut Self)) -> Vec<Piece<'a>> {
        let outer = std::mem::take(&mut self.code.pieces);
        build(self);
        std::mem::replace(&mut self.code.pieces, outer)
    }

    /// Has `build` emit its code at a point.
    fn at_point<T>(&mut self, point: Point, build: impl FnOnce(&mut Self) -> T) -> T {
        let (outer, rare) = (std::mem::take(&mut self.code.pieces), self.rare.take());
        let result = build(self);
        self.rare = rare;
        let pieces = std::mem::replace(&mut self.code.pieces, outer);
        self.code.append(point, pieces);
        result
    }

    fn instruction(&self, at: At) -> &'a Instruction<'a> {
        static NOTHING: Instruction<'_> =
            Instruction { guard: None, opcode: "", modifiers: "", operands: Vec::new(), line: 0 };
        self.routine.flow.instruction(at).unwrap_or(&NOTHING)
    }

    fn operand(&self, at: At, index: usize) -> Operand<'a> {
        self.instruction(at).operands.get(index).cloned().unwrap_or(Operand::Int(0))
    }

    fn checks_at(&self, at: At) -> Range<usize> {
        self.plan.checks_at(at)
    }

    fn object_number(&mut self, object: Static<'a>) -> u32 {
        self.twin.objects.number(self.routine, object)
    }

    fn site_code(&self, at: At) -> u32 {
        self.other_sites.get(&at).map_or(0, |site| site << NOTE_BITS)
    }

    /// The place of so many bytes into the appended parameter.
    fn appended(&self, offset: usize) -> Operand<'a> {
        self.appended.map_or(Operand::Sink, |appended| memory(appended, offset))
    }

    /// Emits the first two arguments of every helper that may record a fault: the token, unless the thread's record
    /// has it, and the innermost record. A kernel with no records has only its log.
    fn reporter(&mut self) -> [Operand<'a>; 2] {
        if self.twin.features.framed {
            return [Operand::Int(0), Operand::Reg(self.frame)];
        }
        [self.token(), self.log_with(0)]
    }

    /// Emits the address of the log, which has room for so many entries.
    fn log_with(&mut self, entries: usize) -> Operand<'a> {
        let bytes = &mut self.code.function.variables[self.log.0 as usize].dimensions[0];
        *bytes = (*bytes).max((log::ENTRIES + log::ENTRY_BYTES * entries) as u64);
        self.locals.extend((!self.locals.contains(&self.log)).then_some(self.log));
        compute!(self.code, 32, "mov.u32", self.log)
    }

    /// Emits the launch's token.
    fn token(&mut self) -> Operand<'a> {
        if !self.routine.flow.function.is_kernel {
            let owner = compute!(self.code, 32, "ld.local.u32", memory(self.frame, frame::THREAD));
            compute!(self.code, 64, "ld.local.u64", memory(owner, helpers::thread::TOKEN))
        } else if self.appended.is_some() {
            compute!(self.code, 64, "ld.param.u64", self.appended(head::TOKEN))
        } else {
            self.environment_word(self.routine.program.imports.len() + 1)
        }
    }

    /// Emits one word of the twin's environment: the context, then each import, then the token of a full kernel.
    fn environment_word(&mut self, index: usize) -> Operand<'a> {
        let load = format!("ld{}.u64", self.twin.features.environment_space().modifier());
        compute!(self.code, 64, load, memory(named(ENVIRONMENT), 8 * index))
    }

    fn jump_unless(&mut self, condition: Guard) -> capsan_ptx::Label {
        let label = self.code.label();
        emit!(self.code, @code::not(condition); "bra", label);
        label
    }
}

/// A function without its body.
pub(crate) fn declaration<'a>(function: &Function<'a>, names: &'a Arena<String>) -> Function<'a> {
    Code::new(function, names).function
}

/// The declaration of an array of bytes.
pub(crate) fn bytes(space: Space, name: &str, align: u32, length: usize) -> Variable<'_> {
    Variable { space, ty: Type::B8, align: Some(align), dimensions: vec![length as u64], ..caller_parameter(name) }
}

/// The declaration of the parameter that is appended to a device function.
fn caller_parameter(name: &str) -> Variable<'_> {
    Variable {
        linkage: capsan_ptx::Linkage::Internal,
        space: Space::Param,
        name,
        ty: Type::B32,
        vector_len: 1,
        align: None,
        dimensions: Vec::new(),
        attribute: None,
        pointer: None,
        initializer: None,
    }
}
