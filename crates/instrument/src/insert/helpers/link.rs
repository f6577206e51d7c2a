//! Resolves each call of a helper: with a copy of its body, or else with a definition.
//!
//! `ptxas` spills what is live across a call, however cold, so helpers are inlined for as long as the twin stays quick
//! to compile.

use capsan_ptx::{Function, Instruction, Item, Operand, Parameter, Reg, Space, Statement, Symbol};
use rustc_hash::FxHashMap;
use typed_arena::Arena;

use super::PREFIX;
use super::save::Saves;
use crate::Error;
use crate::insert::bytes;
use crate::insert::code::{Argument, Code, emit, memory, vector};

/// The most instructions that inlining may add to a twin.
const MOST_INLINED: usize = 12_000;
/// Smaller helpers need few registers, and may be on the usual path.
const LEAST_TO_SAVE_FOR: usize = 100;
/// A function may have only one result, so two come back as an array.
const PAIR: &str = "__capsan_pair";

pub(crate) struct Linker<'a> {
    names: &'a Arena<String>,
    library: FxHashMap<&'a str, Function<'a>>,
    /// Whether to keep live values on the stack round the large helpers.
    saves: bool,
    /// How many more instructions may be inlined.
    room: usize,
    /// The functions of the library that are called.
    pub definitions: Vec<Function<'a>>,
}

impl<'a> Linker<'a> {
    pub fn new(library: &'a str, names: &'a Arena<String>, inlines: bool, saves: bool) -> Result<Self, Error> {
        let function = |item| if let Item::Function(function) = item { Some((function.name, function)) } else { None };
        let library = capsan_ptx::parse(library)?.items.into_iter().filter_map(function).collect();
        Ok(Self { names, library, saves, room: if inlines { MOST_INLINED } else { 0 }, definitions: Vec::new() })
    }

    pub fn link(&mut self, function: Function<'a>) -> Function<'a> {
        let mut code = Code::new(&function, self.names);
        let is_large =
            |name: &str| name.strip_prefix(PREFIX).is_some_and(|helper| self.size(helper) >= LEAST_TO_SAVE_FOR);
        let calls = function.statements().iter().enumerate().filter(|_| self.saves);
        let calls: Vec<_> = calls.filter_map(|(at, one)| is_large(callee(one)?.1).then_some(at)).collect();
        let saves = Saves::new(&function, &calls);
        let area = saves.declare(&mut code);
        for (at, statement) in function.body.into_iter().flatten().enumerate() {
            let Some((call, name)) = callee(&statement) else {
                code.push(statement);
                continue;
            };
            match name.strip_prefix(PREFIX) {
                Some(helper) if let Some(left) = self.room.checked_sub(self.size(helper)) => {
                    self.room = left;
                    saves.around(&mut code, area.as_ref(), at, |code| self.inline(code, call, helper));
                }
                Some(helper) => saves.around(&mut code, area.as_ref(), at, |code| self.call(code, call, name, helper)),
                None => {
                    // Those that stand in for the driver's functions have names of their own.
                    if let Some(wrapper) = name.starts_with("__capsan_").then(|| self.library.remove(name)).flatten() {
                        let mut code = Code::new(&wrapper, self.names);
                        wrapper.statements().iter().for_each(|statement| self.copy(&mut code, statement.clone()));
                        self.definitions.push(code.declared(wrapper.registers.len()));
                    }
                    code.push(statement);
                }
            }
        }
        code.declared(function.registers.len())
    }

    fn size(&self, helper: &str) -> usize {
        let inner = |statement| {
            callee(statement).filter(|(_, name)| self.library.contains_key(name)).map_or(1, |(_, name)| self.size(name))
        };
        self.library[helper].statements().iter().map(inner).sum()
    }

    /// Adds a statement of the library, with any helper that it calls inlined.
    fn copy(&self, code: &mut Code<'a>, statement: Statement<'a>) {
        match callee(&statement).filter(|(_, name)| self.library.contains_key(name)) {
            Some((call, name)) => self.inline(code, call, name),
            None => code.push(statement),
        }
    }

    fn inline(&self, code: &mut Code<'a>, call: &Instruction<'a>, helper: &str) {
        let (helper, Some(parts)) = (&self.library[helper], call.call()) else { return };
        let registers: Vec<Reg> =
            (0..helper.register_count()).map(|reg| code.typed(helper.group(Reg(reg)).ty, 1)).collect();
        let (labels, end): (Vec<_>, _) = (helper.labels.iter().map(|_| code.label()).collect(), code.label());
        let own = |parameter: &Parameter| {
            let Parameter::Reg(reg) = *parameter else { return None };
            Some((format!("mov.b{}", helper.group(reg).ty.bits()), registers[reg.0 as usize]))
        };
        for ((mnemonic, parameter), argument) in helper.parameters.iter().filter_map(own).zip(parts.arguments) {
            emit!(code, mnemonic, parameter, argument);
        }
        for statement in helper.statements() {
            match statement.clone() {
                Statement::Label(label) => code.place(labels[label.0 as usize]),
                Statement::Instruction(mut instruction) => {
                    instruction.line = 0;
                    instruction
                        .guard
                        .iter_mut()
                        .for_each(|guard| guard.predicate = registers[guard.predicate.0 as usize]);
                    for operand in &mut instruction.operands {
                        operand.rename(&mut |reg| registers[reg.0 as usize]);
                        if let Operand::Label(label) = operand {
                            *label = labels[label.0 as usize];
                        }
                    }
                    match instruction.opcode {
                        "ret" => emit!(code, @instruction.guard; "bra", end),
                        _ => self.copy(code, Statement::Instruction(instruction)),
                    }
                }
                _ => {}
            }
        }
        code.place(end);
        for ((mnemonic, result), target) in helper.results.iter().filter_map(own).zip(parts.results) {
            emit!(code, mnemonic, target, result);
        }
    }

    fn call(&mut self, code: &mut Code<'a>, call: &Instruction<'a>, name: &'a str, helper: &str) {
        if !self.definitions.iter().any(|defined| defined.name == name) {
            self.definitions.push(self.define(name, helper));
        }
        let mut call = call.clone();
        let Some(Operand::List(results)) =
            call.operands.first_mut().filter(|it| matches!(it, Operand::List(list) if list.len() == 2))
        else {
            return code.push(Statement::Instruction(call));
        };
        let pair = code.variable(bytes(Space::Param, PAIR, 16, 16));
        let targets = Operand::Vector(std::mem::replace(results, vec![pair.operand()]));
        [Statement::Open, Statement::Variable(pair), Statement::Instruction(call)]
            .into_iter()
            .for_each(|statement| code.push(statement));
        emit!(code, "ld.param.v2.b64", targets, memory(pair, 0));
        code.push(Statement::Close);
    }

    fn define(&self, name: &'a str, helper: &str) -> Function<'a> {
        let like = &self.library[helper];
        let mut code = Code::new(like, self.names);
        let list = |parameters: &[Parameter]| -> Vec<Operand<'a>> {
            parameters
                .iter()
                .filter_map(|one| if let Parameter::Reg(reg) = *one { Some(Operand::Reg(reg)) } else { None })
                .collect()
        };
        let mut results = list(&like.results);
        if results.len() == 2 {
            results.fill_with(|| Operand::Reg(code.register(64)));
        }
        let operands = vec![Operand::List(results.clone()), Operand::Sink, Operand::List(list(&like.parameters))];
        self.inline(&mut code, &Instruction { guard: None, opcode: "call", modifiers: "", operands, line: 0 }, helper);
        if let [first, second] = &results[..] {
            let pair = code.variable(bytes(Space::Param, PAIR, 16, 16));
            emit!(code, "st.param.v2.b64", memory(pair, 0), vector(&[first, second]));
            code.function.results = vec![Parameter::Var(pair)];
        }
        emit!(code, "ret");
        Function { name, ..code.declared(like.registers.len()) }
    }
}

fn callee<'s, 'a>(statement: &'s Statement<'a>) -> Option<(&'s Instruction<'a>, &'a str)> {
    let Statement::Instruction(instruction) = statement else { return None };
    if let Operand::Symbol(Symbol::Module(name), _) = *instruction.call()?.target {
        Some((instruction, name))
    } else {
        None
    }
}
