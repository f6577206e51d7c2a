//! Runs an access only if it is not stopped, and stands in for one that is, so that the kernel goes on.

use capsan_ptx::{Guard, Instruction, Length, Operand, Reg, Space, Statement, Threads, Type};

use super::Writer;
use super::code::{compute, decide, emit, memory, not, vector};
use crate::flow::{At, Definition};

/// What came of one exact check.
pub(super) struct Verdict {
    /// Its index in the plan.
    pub check: usize,
    pub stopped: Guard,
    /// Whether the access is anywhere but in its root's object, if it is to mark that as used.
    pub astray: Option<Guard>,
}

impl<'a> Writer<'a, '_> {
    /// Emits an instruction. Its line in the twin is one more than its place in the original.
    pub(super) fn access(&mut self, at: At, verdicts: &[Verdict]) {
        let mut instruction = Instruction { line: at as u32 + 1, ..self.instruction(at).clone() };
        if !self.checks_at(at).is_empty() {
            self.unshare(at, &mut instruction);
        }
        let guard = instruction.guard;
        for index in self.checks_at(at) {
            let astray = verdicts.iter().find(|verdict| verdict.check == index).and_then(|verdict| verdict.astray);
            let used = astray.map(|astray| self.code.both(not(astray), guard)).or(guard);
            self.mark_access(index, used);
        }
        let (bad_tensor, owed) =
            self.judged.take().or_else(|| self.check_tensor(at)).map(|it| (it.bad, it.bytes)).unzip();
        let bad_texture = self.check_texture(at);
        self.adapt(at, &mut instruction);
        if instruction.opcode == "wgmma" {
            verdicts.iter().for_each(|verdict| self.defuse_descriptor(verdict, &mut instruction));
            return self.code.push(Statement::Instruction(instruction));
        }
        let either = verdicts
            .iter()
            .map(|verdict| verdict.stopped)
            .chain(bad_tensor.flatten())
            .filter(|_| instruction.can_be_left_out())
            .chain(bad_texture);
        let Some(mut bad) = self.code.any(either.collect()) else {
            return self.push_noting_edit(at, instruction);
        };
        // A load that was left out without paying its barrier would hang the kernel.
        if let Some(owed) = owed.as_ref().filter(|_| instruction.completion_barrier().is_some()) {
            bad = decide!(self.code, "setp.ne.and.u32", owed, 0, self.code.plain(bad));
        }
        if verdicts.iter().any(|verdict| matches!(self.plan.checks[verdict.check].access.threads, Threads::Warp(_))) {
            let any = decide!(self.code, "mov.pred", bad);
            emit!(self.code, @guard; "vote.sync.any.pred", any, bad, -1);
            bad = any;
        }

        let late = self.clear_results(at, bad);
        instruction.guard = Some(self.code.both(not(bad), guard));
        self.push_noting_edit(at, instruction.clone());
        late.into_iter().for_each(|reg| self.clear(Some(bad), reg));
        self.stand_in(&instruction, verdicts, bad, owed);
    }

    /// Gives the destinations the value of a stopped access beforehand, which keeps their live ranges short. Those that
    /// the instruction also reads must wait, and are returned.
    fn clear_results(&mut self, at: At, bad: Guard) -> Vec<Reg> {
        let (values, mut late) = (&self.routine.flow.values, Vec::new());
        for value in values.writes(at).filter(|&value| values.is_used(value)) {
            let Definition::Instruction { reg, kept, .. } = *values.definition(value) else { continue };
            if values.read(at, reg).is_some() { late.push(reg) } else { self.clear(kept.map(|_| bad), reg) }
        }
        late
    }

    fn clear(&mut self, guard: Option<Guard>, reg: Reg) {
        let group = self.code.function.group(reg);
        match (group.ty, group.ty.bits(), group.vector_len) {
            // A wait on a bad barrier ends at once.
            (Type::Pred, ..) => emit!(self.code, @guard; "mov.pred", reg, 1),
            (_, 8, 1) => emit!(self.code, @guard; "cvt.u8.u16", reg, 0),
            // No move takes a vector of bytes.
            (_, 8, count) => {
                ["x", "y", "z", "w"]
                    .into_iter()
                    .take(count as usize)
                    .for_each(|part| emit!(self.code, @guard; "cvt.u8.u16", Operand::Part(reg, part), 0));
            }
            (_, 128, _) => {
                let zero = compute!(self.code, 64, "mov.b64", 0);
                emit!(self.code, @guard; "mov.b128", reg, vector(&[&zero, &zero]));
            }
            (_, bits, 1) => emit!(self.code, @guard; format!("mov.b{bits}"), reg, 0),
            (_, bits, count) => emit!(self.code, @guard; format!("mov.v{count}.b{bits}"), reg, zeros(count)),
        }
    }

    /// Four warps cannot be stopped together, so a bad tile is read from the start of its object instead.
    fn defuse_descriptor(&mut self, verdict: &Verdict, instruction: &mut Instruction<'a>) {
        let check = &self.plan.checks[verdict.check];
        let start = compute!(self.code, 32, "shr.u32", self.descriptor_origin(check), 4);
        let descriptor = &mut instruction.operands[check.access.operand];
        *descriptor =
            compute!(self.code, 64, "selp.b64", self.code.resize(start, 32, 64), *descriptor, verdict.stopped);
    }

    /// Does what other threads expect of a stopped asynchronous copy. `owed` is the size of a tensor copy's box.
    fn stand_in(&mut self, instruction: &Instruction<'a>, verdicts: &[Verdict], bad: Guard, owed: Option<Operand<'a>>) {
        let target = instruction.completion_barrier().unwrap_or(0);
        let own = verdicts.iter().find(|verdict| self.plan.checks[verdict.check].access.operand == target);
        let only_target_stops = owed.is_none() && verdicts.len() == usize::from(own.is_some());
        if instruction.opcode != "cp" && target == 0 || only_target_stops {
            return;
        }
        let stands_in = self.code.both(bad, own.map(|verdict| not(verdict.stopped)));
        let touches = instruction.touches(|operand| matches!(*operand, Operand::Reg(reg) | Operand::Not(reg) if self.code.function.group(reg).ty == Type::Pred));
        let Some(written) = touches.accesses().first() else { return };
        let bytes = owed.unwrap_or_else(|| match written.length {
            Length::Fixed(bytes) => Operand::Int(bytes.into()),
            _ => instruction.operands[2].clone(),
        });
        if target != 0 {
            self.complete_barrier(instruction, target, written.space, &bytes, stands_in);
        } else if let (false, Length::Fixed(bytes)) = (instruction.has("bulk"), written.length) {
            let (shape, data) = if bytes > 4 {
                (format!(".v{}", bytes / 4), zeros(bytes / 4))
            } else {
                (String::new(), Operand::Int(0))
            };
            emit!(self.code, @stands_in; format!("st.shared{shape}.b32"), instruction.operands[0], data);
        }
    }

    /// Reports the bytes of a stopped copy to its barrier, in each block that it was sent to.
    fn complete_barrier(
        &mut self,
        instruction: &Instruction<'a>,
        barrier: usize,
        space: Space,
        bytes: &Operand<'a>,
        stopped: Guard,
    ) {
        let (done, place) = (self.jump_unless(stopped), self.place(&instruction.operands[barrier], space));
        let (address, bits, code) = (self.sum(&place), place.bits, &mut self.code);
        let complete = format!("mbarrier.complete_tx.relaxed.cluster{}.b64", space.modifier());
        let multicasts = instruction.modifiers().any(|part| part.starts_with("multicast::cluster"));
        // The offsets of an im2col copy come before the mask.
        match instruction.operands[barrier + 1..]
            .iter()
            .find(|operand| multicasts && !matches!(operand, Operand::Vector(_)))
        {
            None => emit!(code, complete, memory(address, 0), bytes),
            Some(mask) => {
                let is_short = matches!(*mask, Operand::Reg(reg) if code.function.group(reg).ty.bits() == 16);
                let (blocks, next) =
                    (compute!(code, 32, if is_short { "cvt.u32.u16" } else { "mov.b32" }, mask), code.label());
                code.place(next);
                emit!(code, @decide!(code, "setp.eq.u32", blocks, 0); "bra", done);
                let rank = compute!(code, 32, "bfind.u32", blocks);
                emit!(
                    code,
                    complete,
                    memory(compute!(code, bits, format!("mapa.shared::cluster.u{bits}"), address, rank), 0),
                    bytes
                );
                emit!(code, "bfi.b32", blocks, 0, blocks, rank, 1);
                emit!(code, "bra", next);
            }
        }
        code.place(done);
    }
}

fn zeros<'a>(count: u32) -> Operand<'a> {
    Operand::Vector(vec![Operand::Int(0); count as usize])
}
