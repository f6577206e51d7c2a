//! Tells `ptxas` which blocks are rare, so that it spills there and not in the loops round them.

use capsan_ptx::{Address, Base, Function, Instruction, Operand, Space, Statement, Symbol};
use typed_arena::Arena;

use super::code::{Code, compute, emit};
use crate::flow::{Graph, Loops};

/// The first ISA with `.pragma "frequency"`.
pub(crate) const FIRST_VERSION: (u32, u32) = (9, 0);
/// It stands at the top of a rare block. Every block that such a one dominates is rare too.
pub(super) const RARE: &str = ".pragma \"frequency 1\";";
/// For the other blocks, by how many loops they are in.
const USUAL: [&str; 4] = [
    ".pragma \"frequency 32\";",
    ".pragma \"frequency 1000\";",
    ".pragma \"frequency 10000\";",
    ".pragma \"frequency 100000\";",
];

/// Gives each block of a linked function its frequency, or for an older ISA takes the marks of rare blocks out.
pub(crate) fn weigh<'a>(mut function: Function<'a>, is_understood: bool, names: &'a Arena<String>) -> Function<'a> {
    let is_mark = |statement: &Statement<'_>| *statement == Statement::Other(RARE);
    if !is_understood || !function.statements().iter().any(is_mark) {
        function.body.iter_mut().for_each(|body| body.retain(|statement| !is_mark(statement)));
        return function;
    }
    let (graph, mut code) = (Graph::new(&function), Code::new(&function, names));
    let (loops, mut is_rare) = (Loops::new(&graph), vec![false; graph.len()]);
    let depth = |block| loops.as_ref().map_or(graph.is_in_loop(block).into(), |loops| loops.depth(block));
    for &block in &graph.order {
        is_rare[block.index()] = function.statements()[graph.statements(block)].iter().any(is_mark)
            || graph.dominators.parent(block).is_some_and(|above| is_rare[above.index()]);
    }
    let has_usual_loop = graph.order.iter().any(|&block| !is_rare[block.index()] && depth(block) > 0);
    let mut weighed = None;
    for (at, mut statement) in function.body.into_iter().flatten().enumerate().filter(|(_, one)| !is_mark(one)) {
        if let Statement::Instruction(instruction) = &mut statement {
            let block = graph.block_of(at);
            if weighed.replace(block) != Some(block) {
                code.push(Statement::Other(if is_rare[block.index()] {
                    RARE
                } else {
                    USUAL[depth(block).min(USUAL.len() - 1)]
                }));
            }
            if has_usual_loop && is_rare[block.index()] && instruction.line == 0 {
                pin(&mut code, instruction);
            }
        }
        code.push(statement);
    }
    code.declared(function.registers.len())
}

/// Keeps a load of a constant in its rare block. `ptxas` would make it ahead of the branch, to save space.
fn pin<'a>(code: &mut Code<'a>, load: &mut Instruction<'a>) {
    let (opcode, space) = (load.opcode, load.space());
    let Some(Operand::Address(Address { base: base @ Base::Symbol(_), .. })) = load.operands.get_mut(1) else { return };
    let Base::Symbol(symbol) = *base else { return };
    let is_constant = match symbol {
        Symbol::Var(var) => {
            code.function.is_kernel && code.function.parameters.contains(&capsan_ptx::Parameter::Var(var))
        }
        Symbol::Module(_) => space == Space::Const,
    };
    if opcode == "ld" && is_constant {
        let start = compute!(code, 64, "mov.u64", Operand::Symbol(symbol, 0));
        if let Operand::Reg(place) = compute!(code, 64, "mad.wide.u32", code.unseen_zero(), 1, start) {
            *base = Base::Reg(place);
        }
    }
}
