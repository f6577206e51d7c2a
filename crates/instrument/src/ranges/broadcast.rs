//! The shuffles by which compilers and CUTLASS mark a warp's index as uniform, which change nothing.

use capsan_ptx::Instruction;
use rustc_hash::FxHashSet;

use super::Ranges;
use super::affine::Affine;
use crate::flow::{At, Value};
use crate::routine::Analysis;
use crate::taint::{Between, Taint};

/// The results of the shuffles that all lanes of a warp make together, and with the same operands.
pub(super) fn broadcasts(routine: &Analysis<'_>) -> FxHashSet<Value> {
    let flow = routine.flow;
    let shuffles = flow.instructions().filter(|(_, one)| one.opcode == "shfl" && one.has("idx"));
    let mut results: FxHashSet<Value> = shuffles.flat_map(|(at, _)| flow.values.writes(at)).collect();
    // A caller's branch, or a callee's exit or shuffle, would not be seen.
    if results.is_empty() || !flow.function.is_kernel || routine.program.reachable(routine.index).len() > 1 {
        return FxHashSet::default();
    }
    let taint = Taint::new(routine, Between::Lanes);
    results.retain(|&value| !taint.is_tainted(value) && flow.bits(value) == 32);
    results
}

impl<'a> Ranges<'a, '_> {
    /// What one of those gives, if it reads lane 0, which every warp has.
    pub(super) fn broadcast(&mut self, at: At, shuffle: &Instruction<'a>, facts: &[Affine]) -> Option<Affine> {
        let [_, source, lane, clamp, members] = &shuffle.operands[..] else { return None };
        let [lane, clamp, members] = [lane, clamp, members].map(|it| self.number(at, it)?.wrapped(32).as_constant());
        ([lane?, clamp?, members?] == [0, 31, -1]).then_some(())?;
        let width = self.special("%ntid.x")?;
        let ragged = self.arithmetic.divide(&width, 32, &[])?.1;
        self.arithmetic.holds(&[ragged.times(-1)], facts).then(|| self.number(at, source))?
    }
}
