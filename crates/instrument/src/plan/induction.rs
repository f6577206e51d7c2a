//! The counter and the stepping pointers of a loop that is one block.

use capsan_ptx::{Operand, Type};

use crate::flow::{Block, Definition, Flow, Value};
use crate::routine::Analysis;

/// How many additions and moves are followed back.
const LONGEST_CHAIN: usize = 64;

/// A loop that goes round again while `counter + offset` stands in `relation` to `bound`.
pub(crate) struct Trips<'a> {
    /// A phi of the loop.
    pub counter: Value,
    pub offset: i64,
    /// What each iteration adds to the counter. It leads towards the bound.
    pub step: i64,
    /// `ne`, `lt`, `le`, `gt` or `ge`.
    pub relation: &'static str,
    /// It does not change in the loop.
    pub bound: &'a Operand<'a>,
    pub ty: Type,
}

impl<'a> Trips<'a> {
    pub fn of(routine: &Analysis<'a>, block: Block) -> Option<Self> {
        let flow = routine.flow;
        let (predicate, negated) = flow.guard(flow.graph.statements(block).last()?)?;
        let Definition::Instruction { at, kept: None, .. } = *flow.values.definition(predicate) else { return None };
        let test = flow.instruction(at).filter(|test| test.opcode == "setp" && flow.home(predicate) == block)?;
        let ([Operand::Reg(_), left, right], Some(ty)) = (&test.operands[..], test.ty()) else { return None };
        // Each relation, with its mirror image and the negations of both.
        const RELATIONS: [[&str; 4]; 6] = [
            ["ne", "ne", "eq", "eq"],
            ["eq", "eq", "ne", "ne"],
            ["lt", "gt", "ge", "le"],
            ["le", "ge", "gt", "lt"],
            ["gt", "lt", "le", "ge"],
            ["ge", "le", "lt", "gt"],
        ];
        let relations = RELATIONS
            .iter()
            .find(|row| test.has(row[0]))
            .filter(|_| ty.is_integer() && matches!(ty.bits(), 32 | 64))?;
        [(left, right), (right, left)].into_iter().enumerate().find_map(|(mirrored, (moving, bound))| {
            let (counter, offset) = chase(flow, flow.operand(at, moving)?, block);
            let &Operand::Int(step) = step_of(routine, counter, block)? else { return None };
            let relation = relations[mirrored + 2 * usize::from(negated)];
            let approaches = match relation {
                "ne" => step != 0,
                "lt" | "le" => step > 0,
                "gt" | "ge" => step < 0,
                _ => false,
            };
            let is_counted = approaches && step.unsigned_abs() < 1 << 24 && is_invariant(flow, at, bound, block);
            is_counted.then_some(Self { counter, offset, step, relation, bound, ty })
        })
    }
}

/// Follows a value back through one block's moves and additions of constants, and gives where that ends and the sum.
///
/// A value from outside is then one that the block reads, so its register still holds it at the top of the block.
pub(super) fn chase(flow: &Flow<'_>, mut value: Value, block: Block) -> (Value, i64) {
    let mut distance = 0_i64;
    for _ in 0..LONGEST_CHAIN {
        if flow.home(value) != block {
            break;
        }
        let Definition::Instruction { at, kept: None, .. } = *flow.values.definition(value) else { break };
        let Some(instruction) =
            flow.instruction(at).filter(|one| one.ty().is_some_and(Type::is_integer) && !one.has("sat"))
        else {
            break;
        };
        let (source, added) = match (instruction.opcode, &instruction.operands[..]) {
            ("mov", [Operand::Reg(_), source]) => (source, 0),
            ("add", [_, source, Operand::Int(added)]) if added.unsigned_abs() < 1 << 24 => (source, *added),
            _ => break,
        };
        let Some(source) = flow.operand(at, source) else { break };
        (value, distance) = (source, distance + added);
    }
    (value, distance)
}

/// What each iteration of a one-block loop adds to a value: a constant, or a register that the loop does not write.
pub(super) fn step_of<'a>(routine: &Analysis<'a>, value: Value, block: Block) -> Option<&'a Operand<'a>> {
    const STILL: &Operand<'_> = &Operand::Int(0);
    let flow = routine.flow;
    if flow.home(value) != block {
        return Some(STILL);
    }
    let Definition::Phi { inputs, .. } = flow.values.definition(value) else { return None };
    let mut next = inputs.iter().find(|(from, _)| *from == block)?.1;
    loop {
        let Definition::Instruction { at, kept: None, .. } = *flow.values.definition(next) else { return None };
        let instruction =
            flow.instruction(at).filter(|one| one.ty().is_some_and(Type::is_integer) && !one.has("sat"))?;
        match (instruction.opcode, &instruction.operands[..]) {
            ("mov", [Operand::Reg(_), source]) => next = flow.operand(at, source)?,
            ("add", [_, first, second]) => {
                let is_own = |operand| {
                    flow.operand(at, operand).is_some_and(|operand| chase(flow, operand, block) == (value, 0))
                };
                let step = [(first, second), (second, first)].into_iter().find(|&(own, _)| is_own(own))?.1;
                return is_invariant(flow, at, step, block).then_some(step);
            }
            _ => return None,
        }
    }
}

fn is_invariant(flow: &Flow<'_>, at: usize, operand: &Operand<'_>, block: Block) -> bool {
    matches!(operand, Operand::Int(_))
        || flow.operand(at, operand).is_some_and(|value| value != Value::UNDEFINED && flow.home(value) != block)
}
