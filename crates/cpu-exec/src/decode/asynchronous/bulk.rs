//! `cp.async.bulk`, `cp.reduce.async.bulk` and `st.bulk`.

use capsan_ptx::{Space, Type};

use super::mbarrier::Change;
use crate::FaultKind;
use crate::code::{Class, lanes};
use crate::decode::atomic::{OPERATIONS, Update, modify, update};
use crate::decode::builder::Builder;
use crate::decode::place::{Place, word};
use crate::layout::RANK_SHIFT;
use crate::observer::{Effect, Queue};
use crate::run::{Access, Context, Location, Part, Window};

/// Sizes and addresses are multiples of this.
pub const CHUNK: u32 = 16;

/// One end of a copy is in shared memory, so no larger one is in range.
const MAX_BYTES: u64 = 1 << RANK_SHIFT;

/// How a copy into shared memory is announced, and to whom.
#[derive(Clone, Copy)]
pub struct Delivery {
    signals: bool,
    multicasts: bool,
}

impl Delivery {
    /// How the copy is waited for, given the address of any barrier.
    pub fn queue(self, barrier: u64) -> Option<Queue> {
        Some(if self.signals { Queue::Signal(Some(barrier as u32)) } else { Queue::Bulk })
    }

    /// Calls `write` for each block that receives the copy, with that block's address, and then signals its barrier.
    pub fn deliver(
        self,
        cx: &mut Context,
        to: Location,
        [barrier, receivers]: [u64; 2],
        bytes: usize,
        mut write: impl FnMut(&mut Context, Location) -> Result<(), FaultKind>,
    ) -> Result<(), FaultKind> {
        for rank in lanes(if self.multicasts { receivers as u16 } else { 1 }.into()) {
            let in_receiver = |address: u64| match self.multicasts {
                true => address % (1 << RANK_SHIFT) + ((rank as u64) << RANK_SHIFT),
                false => address,
            };
            write(cx, Location { address: in_receiver(to.address), ..to })?;
            if self.signals {
                Change::completing(bytes as u32)
                    .apply(cx, Location { window: Window::Shared, address: in_receiver(barrier), ..to })?;
            }
        }
        Ok(())
    }
}

/// Combines elements of `size` bytes with those in memory.
pub fn reduce(
    cx: &mut Context,
    to: Location,
    bytes: &[u8],
    size: u32,
    update: &Update,
    part: Part,
) -> Result<(), FaultKind> {
    cx.show_write(to, part.0, bytes, part.1, true);
    for (offset, element) in (0..).step_by(size as usize).zip(bytes.chunks_exact(size as usize)) {
        let value = element.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        let reach = cx.locate(to.ip, Access::write(to.window, size), to.plus(offset).address, to.lane)?;
        // SAFETY: `locate` has checked the access.
        unsafe { modify(reach.host, size, reach.window == Window::Global, |old| update(old, value, 0)) };
    }
    Ok(())
}

impl Builder<'_> {
    /// Takes the completion mechanism, whose operands have these indices. Gives the barrier and the mask of receivers.
    pub(super) fn delivery(&mut self, barrier: usize, receivers: usize) -> Option<(Delivery, [Place; 2])> {
        self.modifiers.ignore(&["bulk_group"]);
        let delivery = Delivery {
            signals: self.modifiers.take("mbarrier::complete_tx::bytes"),
            multicasts: self.modifiers.choose(&["multicast::cluster", "multicast::cluster::16b"]).is_some(),
        };
        let barrier = if delivery.signals { self.pointer(barrier, Space::SharedCluster)?.0 } else { word(0) };
        let receivers = if delivery.multicasts { self.input(receivers, Type::B16)? } else { word(0) };
        Some((delivery, [barrier, receivers]))
    }

    /// Every bulk copy and reduction.
    pub fn copy_bulk(&mut self) -> Option<()> {
        if self.modifiers.take("prefetch") {
            return self.hint();
        }
        self.modifiers.ignore_caching();
        self.modifiers.ignore(&["noftz"]);
        let operation = if self.modifiers.take("reduce") { Some(self.modifiers.choose(&OPERATIONS)?) } else { None };
        let (to, from) = (self.modifiers.space(), self.modifiers.space());
        if self.modifiers.take("tensor") {
            return self.copy_tensor(to, operation);
        }
        let reduction = match operation {
            Some(operation) => {
                let ty = self.modifiers.ty().filter(|ty| (16..=64).contains(&ty.bits()))?;
                Some((ty.bytes(), update(operation, ty, ty == Type::F32)?))
            }
            None => None,
        };
        let ((destination, to), (source, from)) = (self.pointer(0, to)?, self.pointer(1, from)?);
        let (size, (delivery, [barrier, receivers])) = (self.input(2, Type::U32)?, self.delivery(3, 4)?);
        let last = self.instruction.operands.len() - 1;
        let mask = if self.modifiers.take("cp_mask") { self.input(last, Type::B16)? } else { word(u16::MAX.into()) };
        let copy =
            move |cx: &mut Context, ip, lane, [destination, source, size, barrier, receivers, mask]: [u64; 6]| {
                if !size.is_multiple_of(CHUNK.into()) || size > MAX_BYTES {
                    return Err(FaultKind::IllegalInstruction(
                        "the size of a bulk copy is too large, or not a multiple of 16",
                    ));
                }
                let (mut bytes, queue) = (vec![0; size as usize], delivery.queue(barrier));
                cx.fetch(Location { ip, lane, window: from, address: source }, CHUNK, &mut bytes, (0, queue))?;
                let destination = Location { ip, lane, window: to, address: destination };
                delivery.deliver(cx, destination, [barrier, receivers], bytes.len(), |cx, to| match &reduction {
                    Some((size, update)) => reduce(cx, to, &bytes, *size, update, (0, queue)),
                    None if mask as u16 == u16::MAX => cx.deposit(to, CHUNK, &bytes, (0, queue)),
                    None => {
                        (0..size).filter(|offset| mask >> (offset % u64::from(CHUNK)) & 1 != 0).try_for_each(|offset| {
                            cx.deposit(to.plus(offset), 1, &[bytes[offset as usize]], (offset as usize, queue))
                        })
                    }
                })?;
                Ok(0)
            };
        self.per_lane(Class::Word, &[destination, source, size, barrier, receivers, mask], Box::new(copy))?;
        self.describe(Effect::Transfer(6));
        Some(())
    }

    /// `st.bulk`.
    pub fn clear_bulk(&mut self) -> Option<()> {
        self.modifiers.ignore(&["weak"]);
        let space = self.modifiers.space();
        let is_short = self.class_of(self.operand(1)?) == Some(Class::Word);
        let ((address, window), size) =
            (self.pointer(0, space)?, self.input(1, if is_short { Type::U32 } else { Type::U64 })?);
        let clear = move |cx: &mut Context, ip, lane, [address, size, ..]: [u64; 6]| {
            if !size.is_multiple_of(8) || size > MAX_BYTES {
                return Err(FaultKind::IllegalInstruction(
                    "the size of `st.bulk` is too large, or not a multiple of 8",
                ));
            }
            cx.deposit(Location { ip, lane, window, address }, 8, &vec![0; size as usize], (0, None)).map(|()| 0)
        };
        self.per_lane(Class::Word, &[address, size], Box::new(clear))?;
        self.describe(Effect::Transfer(2));
        Some(())
    }
}
