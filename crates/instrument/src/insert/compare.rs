//! The exact check of each access of a region. Those that fail are listed in the log, for a helper to settle.

use capsan_ptx::{Address, Base, Guard, Length, Operand, Space, Threads, Tile};

use super::Writer;
use super::code::{compute, decide, emit, memory, not, vector};
use super::fields::Field;
use super::helpers::{how, log};
use super::stop::Verdict;
use crate::plan::{Check, Coordinates, Firm, Region};
use crate::provenance::Root;
use crate::twin::{NOTE_BITS, note};

/// An address as a register or constant, plus bytes.
#[derive(Clone)]
pub(super) struct Place<'a> {
    pub base: Operand<'a>,
    pub offset: i64,
    pub bits: u32,
}

/// The bytes that an access touches, from its address.
struct Reach<'a> {
    /// Both have 32 bits.
    skip: Operand<'a>,
    length: Operand<'a>,
    /// Whether it touches any.
    active: Option<Guard>,
}

impl<'a> Writer<'a, '_> {
    /// Emits a region with every check. With `is_proved` a test has said that none can fail, and is being audited.
    pub(super) fn checked(&mut self, region: &Region, is_proved: bool) {
        self.early.before(region.statements.iter().copied(), None);
        self.start_afresh();
        let failed = compute!(self.code, 32, "mov.b32", 0);
        for (slot, &index) in region.checks.iter().enumerate() {
            let bad = self.compare(index, slot, is_proved || !self.plan.checks[index].fate.stays_in(self.body));
            self.tested.note(bad, &[index]);
            emit!(self.code, @bad; "or.b32", failed, failed, 1 << slot);
        }
        let some = decide!(self.code, "setp.ne.u32", failed, 0);
        let (settled, [token, frame], log) =
            (self.jump_unless(some), self.reporter(), self.log_with(region.checks.len()));
        self.code.seldom();
        let is_native = |&index: &usize| self.plan.checks[index].is_native();
        let helper = if region.checks.iter().all(is_native) { "settle_variables" } else { "settle" };
        self.code.call(helper, &[&failed], &[&token, &frame, &log, &failed]);
        self.code.place(settled);
        self.start_afresh();
        if region.is_converged {
            emit!(self.code, "bar.warp.sync", -1);
        }
        for &at in &region.statements {
            let own = region.checks.iter().enumerate().filter(|&(_, &index)| self.plan.checks[index].at == at);
            let own: Vec<_> = own.collect();
            let verdicts: Vec<_> = own
                .into_iter()
                .map(|(slot, &check)| {
                    let mut flag = |bit: usize| {
                        decide!(self.code, "setp.ne.u32", compute!(self.code, 32, "and.b32", failed, 1_u32 << bit), 0)
                    };
                    let (stopped, astray) = (flag(slot), self.marks.has(check).then(|| flag(slot + log::ASTRAY_SHIFT)));
                    Verdict { check, stopped, astray }
                })
                .collect();
            self.statement(at, &verdicts);
        }
        self.start_afresh();
    }

    /// Emits the predicate that an access fails its check, and its entry in the log if so.
    fn compare(&mut self, index: usize, slot: usize, is_proved: bool) -> Guard {
        let check = &self.plan.checks[index];
        let (root, Reach { skip, length, active }) = (&check.traced.root, self.reach(check));
        let coordinates = check.firm.map_or(Coordinates::Generic, |firm| firm.coordinates);
        let bits = coordinates.bits();
        let (place, start) = match check.access.length {
            Length::Described(tile) => self.described(check, tile),
            _ => {
                let mut place = self.checked_place(check, bits);
                if check.firm.is_none() {
                    place.base = self.generic(place.base, check.access.space);
                }
                (place, check.firm.map(|_| self.field(root, Field::Start(coordinates))))
            }
        };
        let misaligned = self.misaligned(&place, check.demand.align);
        let address = self.sum(&place);
        let address = if skip == Operand::Int(0) {
            address
        } else {
            compute!(self.code, bits, format!("add.s{bits}"), address, self.code.resize(skip.clone(), 32, bits))
        };
        let [base, extent] = match root {
            Root::Unknown => self.look_up(&address, None, None),
            _ if check.is_native() => [Operand::Int(0), self.field(root, Field::Extent)],
            _ => self.capability(root),
        };
        let room = match check.firm {
            Some(Firm { coordinates, .. }) => self.field(root, Field::Length(coordinates)),
            None => self.allowance(&extent, 1, check.demand.needs),
        };
        let code = &mut self.code;
        let offset = compute!(code, bits, format!("sub.s{bits}"), address, start.as_ref().unwrap_or(&base));
        let (left, size) =
            (compute!(code, bits, format!("sub.s{bits}"), room, offset), code.resize(length.clone(), 32, bits));
        let outside = [(&offset, &room), (&size, &left)]
            .map(|(more, less)| decide!(code, format!("setp.gt.u{bits}"), more, less));
        let bad = code.any(outside.into_iter().chain(misaligned).collect()).unwrap_or(outside[0]);
        let bad = code.both(bad, active);

        // The helper knows one kind of address, so a variable's are widened in a way that keeps their distance.
        let (address, base) = match start.filter(|_| check.is_native()) {
            Some(start) => {
                let base = code.resize(start, bits, 64);
                let offset = if bits == 64 { offset } else { compute!(code, 64, "cvt.s64.s32", offset) };
                (compute!(code, 64, "add.s64", base, offset), base)
            }
            None => (address, base),
        };
        let manner = compute!(code, 32, "mad.lo.u32", skip, 1 << how::SKIP_SHIFT, manner(check));
        let site = (self.first_site + index as u32) << NOTE_BITS | if is_proved { note::PROVED } else { 0 };
        let [base, extent] = [base, extent]
            .map(|word| if let Operand::Reg(_) = word { word } else { compute!(code, 64, "mov.b64", word) });
        let field = |offset: usize| memory(self.log, log::ENTRIES + log::ENTRY_BYTES * slot + offset);
        emit!(code, @bad; "st.local.u64", field(log::ADDRESS), address);
        emit!(code, @bad; "st.local.v2.u64", field(log::CAPABILITY), vector(&[&base, &extent]));
        const _: () = assert!(log::HOW == log::CODE + 4 && log::SIZE == log::CODE + 8);
        emit!(code, @bad; "st.local.v4.u32", field(log::CODE), vector(&[&site, &manner, &length, &0]));
        bad
    }

    /// The address of a memory operand, as the twin has it.
    pub(super) fn place(&mut self, operand: &Operand<'a>, space: Space) -> Place<'a> {
        let Operand::Address(Address { base, offset }) = *operand else {
            return Place { base: operand.clone(), offset: 0, bits: 64 };
        };
        match base {
            Base::Reg(reg) => Place { base: Operand::Reg(reg), offset, bits: self.code.function.group(reg).ty.bits() },
            Base::Symbol(symbol) => {
                let bits = if matches!(space, Space::Shared | Space::SharedCluster) { 32 } else { 64 };
                Place { base: self.symbol_address(symbol, space, bits), offset, bits }
            }
            Base::Absolute => Place { base: compute!(self.code, 64, "mov.b64", 0), offset, bits: 64 },
        }
    }

    /// Emits a place as one register of its own width.
    pub(super) fn sum(&mut self, place: &Place<'a>) -> Operand<'a> {
        self.code.plus(place.base.clone(), place.offset, place.bits)
    }

    /// A place in another width.
    pub(super) fn widened(&mut self, mut place: Place<'a>, bits: u32) -> Place<'a> {
        if place.bits < bits {
            place = Place { base: self.sum(&place), offset: 0, ..place };
        }
        Place { base: self.code.resize(place.base, place.bits, bits), offset: place.offset, bits }
    }

    /// Emits the distance of an address from a start.
    pub(super) fn distance(&mut self, place: &Place<'a>, start: &Operand<'a>) -> Operand<'a> {
        let base = compute!(self.code, place.bits, format!("sub.s{}", place.bits), place.base, start);
        self.code.plus(base, place.offset, place.bits)
    }

    /// Emits the predicate that an address is not aligned, if it can be.
    pub(super) fn misaligned(&mut self, place: &Place<'a>, align: u64) -> Option<Guard> {
        let mask = align.checked_sub(1).filter(|&mask| mask > 0)?;
        let low = compute!(self.code, 32, "and.b32", self.code.resize(place.base.clone(), place.bits, 32), mask);
        Some(decide!(self.code, "setp.ne.u32", low, (place.offset as u64).wrapping_neg() & mask))
    }

    /// The access's address in a width. Another block's shared memory is mapped onto this block's, which is like it.
    fn checked_place(&mut self, check: &Check<'a>, bits: u32) -> Place<'a> {
        let operand = self.early_operand(check.at, self.operand(check.at, check.access.operand));
        let mut place = self.place(&operand, check.access.space);
        if check.access.space == Space::SharedCluster {
            let (address, rank) =
                (self.sum(&place), compute!(self.code, 32, "mov.u32", Operand::Special("%cluster_ctarank")));
            let base = compute!(self.code, place.bits, format!("mapa.shared::cluster.u{}", place.bits), address, rank);
            place = Place { base, offset: 0, ..place };
        }
        self.widened(place, bits)
    }

    fn reach(&mut self, check: &Check<'a>) -> Reach<'a> {
        let (mut skip, mut length) = (Operand::Int(check.skip.into()), Operand::Int(check.demand.size as i64));
        let takes_part = match check.access.length {
            Length::Operand { index, .. } => {
                length = self.word(check.at, index);
                Some(decide!(self.code, "setp.ne.u32", length, 0))
            }
            Length::Masked { index, mask } => {
                let (bytes, mask) = (self.word(check.at, index), self.word(check.at, mask));
                let code = &mut self.code;
                skip = compute!(code, 32, "clz.b32", compute!(code, 32, "brev.b32", mask));
                let unused = compute!(code, 32, "add.s32", compute!(code, 32, "clz.b32", mask), skip);
                length = compute!(code, 32, "sub.s32", compute!(code, 32, "add.s32", bytes, 16), unused);
                Some(decide!(code, "setp.ne.u32", compute!(code, 32, "min.u32", bytes, mask), 0))
            }
            Length::Unless { index, .. } => match self.early_operand(check.at, self.operand(check.at, index)) {
                Operand::Reg(predicate) => Some(not(Guard { predicate, negated: false })),
                Operand::Not(predicate) => Some(Guard { predicate, negated: false }),
                _ => None,
            },
            Length::Strided { index, steps, row_bytes, element_bits } => {
                let span = compute!(self.code, 64, "mul.wide.u32", self.word(check.at, index), steps * element_bits);
                let span = compute!(self.code, 64, "add.s64", compute!(self.code, 64, "shr.u64", span, 3), row_bytes);
                length = compute!(self.code, 32, "cvt.sat.u32.u64", span);
                None
            }
            Length::Box => {
                length = self.box_bytes(check.at);
                None
            }
            Length::Fixed(_) | Length::Described(_) => match check.access.threads {
                Threads::Warp(lanes @ ..32) => Some(decide!(
                    self.code,
                    "setp.lt.u32",
                    compute!(self.code, 32, "mov.u32", Operand::Special("%laneid")),
                    lanes
                )),
                _ => None,
            },
        };
        let guard = self.early_guard(check.at);
        Reach { skip, length, active: takes_part.map(|takes_part| self.code.both(takes_part, guard)).or(guard) }
    }

    /// An operand in 32 bits, or the most that those hold.
    fn word(&mut self, at: usize, index: usize) -> Operand<'a> {
        let (flow, operand) = (self.routine.flow, self.operand(at, index));
        let (bits, operand) =
            (flow.operand(at, &operand).map(|value| flow.bits(value)), self.early_operand(at, operand));
        match bits {
            Some(64) => compute!(self.code, 32, "cvt.sat.u32.u64", operand),
            Some(bits) => self.code.resize(operand, bits, 32),
            None => compute!(self.code, 32, "mov.b32", operand),
        }
    }

    /// Emits the start of a check's object as a descriptor has it: in 18 bits.
    pub(super) fn descriptor_origin(&mut self, check: &Check<'a>) -> Operand<'a> {
        compute!(
            self.code,
            32,
            "and.b32",
            self.field(&check.traced.root, Field::Start(Coordinates::Native(32))),
            0x3ffff
        )
    }

    /// The first 16 bytes of a `wgmma` tile if those are outside its object, or else the last, and the object's start.
    fn described(&mut self, check: &Check<'a>, tile: Tile) -> (Place<'a>, Option<Operand<'a>>) {
        let (origin, room) =
            (self.descriptor_origin(check), self.field(&check.traced.root, Field::Length(Coordinates::Native(32))));
        let descriptor = self.early_operand(check.at, self.operand(check.at, check.access.operand));
        let code = &mut self.code;
        let [low, high] = [(); 2].map(|()| code.register(32));
        emit!(code, "mov.b64", vector(&[&low, &high]), compute!(code, 64, "mov.b64", descriptor));
        let [start, leading, stride, mode] = [(low, 0, 14), (low, 16, 14), (high, 0, 14), (high, 30, 2)]
            .map(|(word, first, count)| compute!(code, 32, "bfe.u32", word, first, count));
        let first = compute!(code, 32, "shl.b32", start, 4);
        let mut last = first.clone();
        for candidate in 0..4 {
            let reach = tile.reach(candidate);
            let end = compute!(
                code,
                32,
                "mad.lo.s32",
                leading,
                16 * reach.leading,
                code.plus(first.clone(), i64::from(reach.bytes) - 16, 32)
            );
            let end = compute!(code, 32, "mad.lo.s32", stride, 16 * reach.stride, end);
            last = compute!(code, 32, "selp.b32", end, last, decide!(code, "setp.eq.u32", mode, candidate));
        }
        let starts_outside = decide!(code, "setp.ge.u32", compute!(code, 32, "sub.s32", first, origin), room);
        (Place { base: compute!(code, 32, "selp.b32", first, last, starts_outside), offset: 0, bits: 32 }, Some(origin))
    }
}

/// What the helper is told of an access, but for the bytes that it skips.
fn manner(check: &Check<'_>) -> u32 {
    let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
    let is_scalar = matches!(check.access.length, Length::Fixed(bytes) if bytes <= check.access.align);
    u32::from(check.demand.needs.bits())
        | flag(check.demand.word, how::WORD)
        | flag(check.firm.is_some(), how::FIRM)
        | flag(check.is_native(), how::NATIVE)
        | flag(check.is_native() && matches!(check.access.space, Space::Shared | Space::SharedCluster), how::SHARED)
        | flag(is_scalar && check.access.kind == capsan_ptx::AccessKind::Read, how::LOAD)
        | (check.demand.align as u32 - 1) << how::MASK_SHIFT
}
