//! Notes which objects a launch has used: its arguments in the usage words, and the others among the touches.
//!
//! A thread gathers its uses of arguments as bits in a register, and stores them when it ends.

use std::mem::offset_of;

use capsan_capability::device::{CHANNELS, Channel, Context, Touch};
use capsan_capability::extent;
use capsan_ptx::{Guard, Operand, Reg};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Writer;
use super::code::{Point, compute, decide, emit, memory, not, vector};
use super::fields::Field;
use crate::flow::{At, Block};
use crate::kernel::head;
use crate::provenance::Root;

/// How many earlier marks of a root are searched for one that makes another needless.
const MARKS_REMEMBERED: usize = 8;
/// A jump over fewer marks costs as much as they do.
const LEAST_MARKS_TO_SKIP: usize = 3;

/// The checks of one body that mark their roots.
#[derive(Default)]
pub(super) struct Marks {
    /// Those that no other which always comes before has marked for.
    needed: FxHashSet<usize>,
    /// For each bit of the register, a check and its root.
    bits: Vec<(usize, usize)>,
    register: Option<Reg>,
    /// The blocks at whose ends a bit may be set.
    reached: FxHashSet<Block>,
}

impl Marks {
    pub fn has(&self, check: usize) -> bool {
        self.needed.contains(&check)
    }

    pub fn restore(&mut self, checks: Vec<usize>) {
        self.needed.extend(checks);
    }
}

impl<'a> Writer<'a, '_> {
    /// Decides which checks mark. The host speaks for the accesses that it has proved.
    pub(super) fn plan_marks(&mut self) {
        let (flow, mut marked) = (self.routine.flow, FxHashMap::<&Root<'a>, Vec<At>>::default());
        self.marks = Marks::default();
        for (index, check) in self.plan.checks.iter().enumerate().filter(|(_, check)| check.fate.stays_in(self.body)) {
            let may_be_freed = |leaf: &Root<'a>| matches!(leaf, Root::Argument(_) | Root::Value(_));
            let earlier = marked.entry(&check.traced.root).or_default();
            let covers = |&at: &At| {
                flow.dominates(at, check.at) && flow.guard(at).is_none_or(|one| flow.guard(check.at) == Some(one))
            };
            if !self.routine.provenance.leaves(&check.traced.root).iter().any(may_be_freed)
                || earlier.iter().rev().take(MARKS_REMEMBERED).any(covers)
            {
                continue;
            }
            earlier.push(check.at);
            self.marks.needed.insert(index);
            if let Root::Argument(terms) = &check.traced.root
                && self.marks.bits.len() < u32::BITS as usize
                && !self.routine.callees_may_exit()
            {
                self.marks.bits.extend(self.arguments.find(terms).map(|root| (index, root)));
            }
        }
        let mut pending: Vec<_> =
            self.marks.bits.iter().map(|bit| flow.graph.block_of(self.plan.checks[bit.0].at)).collect();
        while let Some(block) = pending.pop() {
            if self.marks.reached.insert(block) {
                pending.extend(&flow.graph.successors[block.index()]);
            }
        }
        self.marks.register = (!self.marks.bits.is_empty()).then(|| self.code.register(32));
        if let Some(register) = self.marks.register {
            self.at_point(Point::Prologue, |writer| emit!(writer.code, "mov.b32", register, 0));
        }
    }

    /// Emits the mark of a check whose root is an argument.
    pub(super) fn mark_access(&mut self, index: usize, guard: Option<Guard>) {
        let check = &self.plan.checks[index];
        match self.marks.bits.iter().position(|&(other, _)| other == index).zip(self.marks.register) {
            _ if !self.marks.has(index) || check.firm.is_none() && !matches!(check.traced.root, Root::Argument(_)) => {}
            Some((bit, register)) => emit!(self.code, @guard; "or.b32", register, register, 1_u32 << bit),
            None => self.mark_usage(&check.traced.root, self.first_site + index as u32, guard),
        }
    }

    /// Emits the marks of a loop's unguarded accesses. Those checks are returned, and need no marks until restored.
    pub(super) fn mark_before_loop(&mut self, checks: &[usize]) -> Vec<usize> {
        let is_certain =
            |&index: &usize| self.marks.has(index) && self.instruction(self.plan.checks[index].at).guard.is_none();
        let certain: Vec<usize> = checks.iter().copied().filter(is_certain).collect();
        for &index in &certain {
            self.touch(index);
            self.mark_access(index, None);
            self.marks.needed.remove(&index);
        }
        certain
    }

    /// The same for a region's guarded accesses, if they are so many that only a tracked launch should pay for them.
    pub(super) fn mark_before_region(&mut self, checks: &[usize]) -> Vec<usize> {
        let has_bit = |index: usize| self.marks.has(index) && self.marks.bits.iter().any(|bit| bit.0 == index);
        let is_guarded =
            |&index: &usize| has_bit(index) && self.instruction(self.plan.checks[index].at).guard.is_some();
        let guarded: Vec<usize> = checks.iter().copied().filter(is_guarded).collect();
        if guarded.len() < LEAST_MARKS_TO_SKIP {
            return Vec::new();
        }
        let (done, (_, tracked), outer) = (self.code.label(), self.usage_words(None), self.early.set_aside());
        emit!(self.code, @not(tracked); "bra.uni", done);
        self.rarely(|writer| {
            for &index in &guarded {
                let guard = writer.early_guard(writer.plan.checks[index].at);
                writer.mark_access(index, guard);
                writer.marks.needed.remove(&index);
            }
        });
        self.early.suppose(outer);
        self.code.place(done);
        guarded
    }

    /// Whether a statement is a jump to the kernel's end, which no thread makes with a mark to store.
    pub(super) fn leaves_unmarked(&self, at: At) -> bool {
        let (flow, block) = (self.routine.flow, self.routine.flow.graph.block_of(at));
        let ends = |&to: &Block| {
            flow.block_instructions(to).next().is_some_and(|(_, one)| one.opcode == "ret" && one.guard.is_none())
        };
        self.marks.register.is_some()
            && self.instruction(at).opcode == "bra"
            && !self.marks.reached.contains(&block)
            && flow.graph.successors[block.index()].first().is_some_and(ends)
    }

    /// Emits the stores of the bits that a thread has gathered, if it ends here and the launch has usage words.
    pub(super) fn store_marks(&mut self, ends: Option<Guard>) {
        let Some(register) = self.marks.register else { return };
        let (words, tracked) = self.usage_words(ends);
        let (done, code) = (self.jump_unless(tracked), &mut self.code);
        for (bit, &(check, root)) in self.marks.bits.iter().enumerate() {
            // Most threads find the word written, which spares a store to one hot line.
            let old = compute!(code, 32, "ld.global.u32", memory(&words, 4 * root));
            let is_used = decide!(code, "setp.ne.u32", compute!(code, 32, "and.b32", register, 1_u32 << bit), 0);
            let is_news = decide!(code, "setp.eq.and.u32", old, 0, is_used);
            emit!(code, @is_news; "st.global.u32", memory(&words, 4 * root), self.first_site + check as u32 + 1);
        }
        code.place(done);
    }

    /// Emits the store that says that a site has used its root, if that is an argument.
    pub(super) fn mark_usage(&mut self, root: &Root<'a>, site: u32, guard: Option<Guard>) {
        let is_argument = |leaf: &Root<'a>| matches!(leaf, Root::Argument(_));
        if self.arguments.roots.is_empty() || !self.routine.provenance.leaves(root).iter().any(is_argument) {
            return;
        }
        let ((words, tracked), index) = (self.usage_words(guard), self.field(root, Field::Index));
        let stores = decide!(self.code, "setp.ge.and.s32", index, 0, tracked);
        let place = compute!(self.code, 64, "mad.wide.s32", index, 4, words);
        emit!(self.code, @stores; "st.global.u32", memory(place, 0), site + 1);
    }

    /// Emits the touch of a check whose root the device has found.
    pub(super) fn touch(&mut self, index: usize) {
        let (check, site) = (&self.plan.checks[index], self.first_site + index as u32);
        if !self.marks.has(index) || check.firm.is_some() || matches!(check.traced.root, Root::Argument(_)) {
            return;
        }
        let ([base, extent], token) = (self.capability(&check.traced.root), self.token());
        // A launch that no free is expected to overtake has no channel.
        let high = compute!(self.code, 64, "shr.u64", token, Channel::TOKEN_SHIFT);
        let channel = compute!(self.code, 32, "and.b32", self.code.resize(high, 64, 32), CHANNELS - 1);
        let done = self.code.label();
        emit!(self.code, @decide!(self.code, "setp.eq.u32", channel, 0); "bra.uni", done);
        // No call frees the twin's own objects, and the access to a dead one is reported by its check.
        let number = compute!(
            self.code,
            64,
            "and.b64",
            extent,
            u64::from(extent::MAX_OBJECT) << extent::OBJECT_SHIFT | extent::DEAD
        );
        // What is worked out under this branch is not there for the code after it.
        let outer = self.early.set_aside();
        let (is_allocation, guard) = (decide!(self.code, "setp.eq.u64", number, 0), self.early_guard(check.at));
        self.early.suppose(outer);
        let (context, code) = (self.environment_word(0), &mut self.code);
        let (applies, channel) = (code.both(is_allocation, guard), code.resize(channel, 32, 64));
        let record = compute!(code, 64, "mad.lo.u64", channel, size_of::<Channel>(), context);
        let replay = compute!(
            code,
            64,
            "ld.global.nc.u64",
            memory(record, offset_of!(Context, channels) + offset_of!(Channel, replay))
        );
        let hash = compute!(code, 64, "mul.lo.u64", compute!(code, 64, "add.u64", base, channel), Touch::MULTIPLIER);
        let entry = compute!(
            code,
            64,
            "mad.lo.u64",
            compute!(code, 64, "shr.u64", hash, Touch::INDEX_SHIFT),
            size_of::<Touch>(),
            context
        );
        let mark = compute!(code, 64, "xor.b64", compute!(code, 64, "shr.u64", hash, Touch::CHECK_SHIFT), replay);
        let mark = compute!(code, 64, "mad.lo.u64", mark, 1 << Touch::SITE_BITS, site);
        // Most threads find the entry written, which spares a store to one hot line.
        let (place, [old_mark, old_token]) =
            (memory(entry, offset_of!(Context, touches)), [(); 2].map(|()| code.register(64)));
        emit!(code, "ld.global.v2.u64", vector(&[&old_mark, &old_token]), place);
        let is_other =
            decide!(code, "setp.ge.u64", compute!(code, 64, "xor.b64", old_mark, mark), 1 << Touch::SITE_BITS);
        let is_news = decide!(code, "setp.ne.or.u64", old_token, token, is_other);
        emit!(code, @code.both(is_news, Some(applies)); "st.global.v2.u64", place, vector(&[&mark, &token]));
        code.place(done);
    }

    /// Emits the address of the usage words, and whether there are any and a guard holds.
    fn usage_words(&mut self, guard: Option<Guard>) -> (Operand<'a>, Guard) {
        let [address, flag] = [(64, head::USAGE), (32, head::IS_TRACKED)]
            .map(|(bits, offset)| compute!(self.code, bits, format!("ld.param.u{bits}"), self.appended(offset)));
        let tracked = decide!(self.code, "setp.ne.u32", flag, 0);
        (address, self.code.both(tracked, guard))
    }
}
