//! Lets an access use the verdict of an earlier check of the same bytes, as in `x[i] += 1`.

use capsan_ptx::{Address, Base, Length, Operand, Threads};
use rustc_hash::FxHashMap;

use super::{Fate, Plan};
use crate::routine::Analysis;

/// Only checks in one block are shared, since a predicate that lives longer costs more than the check.
pub(crate) fn share_recurring<'a>(plan: &mut Plan<'a>, routine: &Analysis<'a>) {
    let flow = routine.flow;
    let mut earlier = FxHashMap::default();
    for (index, check) in plan.checks.iter_mut().enumerate().filter(|(_, check)| check.fate == Fate::Kept) {
        let operand = flow.instruction(check.at).map(|instruction| &instruction.operands[check.access.operand]);
        let Some(&Operand::Address(Address { base: Base::Reg(reg), offset })) = operand else { continue };
        if !matches!(check.access.length, Length::Fixed(_)) || check.access.threads != Threads::Each {
            continue;
        }
        // A firm root has every permission that the kernel needs of it, or none.
        let permission = check.firm.is_none().then_some((check.demand.needs, check.demand.word));
        let address = (flow.values.read(check.at, reg), offset, check.skip, check.access.space);
        let key =
            (flow.graph.block_of(check.at), address, check.demand.size, check.demand.align, check.firm, permission);
        let guard = flow.guard(check.at);
        match earlier.get(&(key, None)).or_else(|| earlier.get(&(key, guard))) {
            Some(&first) => check.fate = Fate::Recurring(first),
            None => drop(earlier.insert((key, guard), index)),
        }
    }
}
