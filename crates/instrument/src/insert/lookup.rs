//! Finds the capability of a pointer on the device, by its value.

use capsan_capability::{Permissions, extent};
use capsan_ptx::{Label, Operand};

use super::Writer;
use super::code::{Point, compute, decide, emit};
use crate::flow::Value;

impl<'a> Writer<'a, '_> {
    /// Emits the lookup of a pointer, which gives an extent of 0 for a small integer.
    ///
    /// In a loop the next pointer is usually into the same object as the last, which saves waiting for a header. If
    /// the pointer is such a value, what follows from its capability goes at [`Point::Found`].
    ///
    /// Otherwise the header is loaded at `early`, ahead of any branch, so that the waits for several overlap.
    pub(super) fn look_up(
        &mut self,
        pointer: &Operand<'a>,
        repeated: Option<Value>,
        early: Option<Point>,
    ) -> [Operand<'a>; 2] {
        let held = [(); 2].map(|()| Operand::Reg(self.code.register(64)));
        let [base, extent] = &held;
        let clear = |writer: &mut Self| held.iter().for_each(|half| emit!(writer.code, "mov.b64", half, 0));
        if self.routine.routine().debug {
            // Code size matters more than speed here.
            clear(self);
            self.search_if_absent(pointer, &held);
            return held;
        }
        let (found, same, reach) = (self.code.label(), self.code.label(), self.code.register(64));
        if repeated.is_some() {
            self.at_point(Point::Prologue, |writer| {
                clear(writer);
                emit!(writer.code, "mov.b64", reach, 0);
            });
            // One that equals the base might be the end of the object below.
            let offset = compute!(self.code, 64, "sub.s64", pointer, base);
            let is_same = decide!(self.code, "setp.lt.u64", self.code.plus(offset, -1, 64), reach);
            emit!(self.code, @is_same; "bra", same);
        }
        // A header whose bounds hold the pointer is its own. One in a margin or a pool takes the long way.
        let load = |writer: &mut Self| writer.code.call("cached_header", &[base, extent], &[pointer]);
        match early.filter(|_| repeated.is_none()) {
            Some(point) => self.at_point(point, load),
            None => load(self),
        }
        self.jump_if_settled(pointer, &held, found);
        clear(self);
        self.search_if_absent(pointer, &held);
        self.code.place(found);
        if let Some(value) = repeated {
            let length = compute!(self.code, 64, "and.b64", extent, extent::LENGTH);
            let is_final = decide!(
                self.code,
                "setp.eq.u64",
                compute!(self.code, 64, "and.b64", extent, extent::SUBDIVIDED | extent::EDGE),
                0
            );
            let holds = decide!(self.code, "setp.ne.and.u64", length, 0, is_final);
            emit!(self.code, "selp.b64", reach, self.code.plus(length, -1, 64), 0, holds);
            self.code.mark(Point::Found(value));
            self.code.place(same);
        }
        held
    }

    /// Emits a pointer's distance from the base of a capability, and that capability's length.
    pub(super) fn position(
        &mut self,
        pointer: &Operand<'a>,
        [base, extent]: &[Operand<'a>; 2],
    ) -> (Operand<'a>, Operand<'a>) {
        (compute!(self.code, 64, "sub.s64", pointer, base), compute!(self.code, 64, "and.b64", extent, extent::LENGTH))
    }

    /// Emits the number of addresses at which an access may start in a capability.
    pub(super) fn allowance(&mut self, extent: &Operand<'a>, size: u64, needs: Permissions) -> Operand<'a> {
        let (code, wanted) = (&mut self.code, u64::from(needs.bits()) << extent::PERMISSION_SHIFT);
        let length = compute!(code, 64, "and.b64", extent, extent::LENGTH);
        let length = code.plus(length, 1 - size as i64, 64);
        // A length that has gone below 0 has its top bit set.
        let missing = compute!(code, 64, "and.b64", compute!(code, 64, "not.b64", extent), wanted);
        let refusals = compute!(code, 64, "or.b64", missing, compute!(code, 64, "and.b64", length, i64::MIN));
        compute!(code, 64, "selp.b64", length, 0, decide!(code, "setp.eq.u64", refusals, 0))
    }

    /// Emits a search that fills a capability in, if nobody has looked the pointer up.
    pub(super) fn search_if_absent(&mut self, pointer: &Operand<'a>, [base, extent]: &[Operand<'a>; 2]) {
        self.twin.features.searches = true;
        let absent = decide!(self.code, "setp.eq.u64", extent, 0);
        let searches = decide!(self.code, "setp.ge.and.u64", pointer, 1_u64 << 32, absent);
        let (done, [token, frame]) = (self.jump_unless(searches), self.reporter());
        self.code.seldom();
        self.code.call("search", &[base, extent], &[&token, &frame, pointer]);
        self.code.place(done);
    }

    /// Emits a jump that is taken if a capability holds a pointer, and has no parts that might hold it more tightly.
    fn jump_if_settled(&mut self, pointer: &Operand<'a>, held: &[Operand<'a>; 2], label: Label) {
        const _: () = assert!(extent::SUBDIVIDED > extent::NARROWED && extent::EDGE > extent::SUBDIVIDED);
        let (offset, length) = self.position(pointer, held);
        let flags = compute!(self.code, 64, "and.b64", held[1], extent::SUBDIVIDED.wrapping_neg());
        let decides = decide!(self.code, "setp.eq.u64", flags, 0);
        emit!(self.code, @decide!(self.code, "setp.lt.and.u64", offset, length, decides); "bra", label);
    }
}
