//! The code of one check. It gives a predicate that is true when the access is bad.

use capsan_ptx::{Address, Base, Length, Operand, Space, Threads, Tile};

use super::code::emit;
use super::fields::Field;
use super::helpers::how;
use super::{FAULT_CODE, FAULT_OFFSET, FAULTED, WRITTEN, Writer};
use crate::plan::{Check, Coordinates, Firm};
use crate::provenance::Root;
use crate::twin::LEAF_BITS;

/// An address as a register or constant, plus bytes.
#[derive(Clone)]
pub(super) struct Place {
    pub base: String,
    pub offset: i64,
    pub bits: u32,
}

impl<'a> Writer<'a, '_> {
    /// Emits the check of an access that runs when `guard` is true.
    pub(super) fn check(&mut self, text: &mut String, index: usize, guard: Option<&str>) -> String {
        let check = &self.plan.checks[index];
        let (length, active) = self.length(text, check, guard);
        let site = self.first_site + index as u32;
        let Some(firm) = check.firm else { return self.loose_check(text, check, site, length, active.as_deref()) };
        let (offset, bad) = match check.access.length {
            Length::Described(tile) => self.descriptor_bounds(text, check, firm, tile),
            _ => self.firm_bounds(text, check, firm, length.as_deref(), active.as_deref()),
        };
        let bad =
            if let Length::Described(_) = check.access.length { self.both(text, bad, active.as_deref()) } else { bad };

        // While the thread is clean these follow every access, so that they stop at its first fault.
        let code = site << LEAF_BITS;
        match check.traced.root {
            Root::Static(object) => {
                self.twin.sites.list[site as usize].object = self.object_number(object);
                emit!(*text, "@!{FAULTED} mov.b32 {FAULT_CODE}, {code}");
            }
            ref root => {
                let leaf = self.field(root, Field::Leaf);
                match leaf.parse::<u32>() {
                    Ok(leaf) => emit!(*text, "@!{FAULTED} mov.b32 {FAULT_CODE}, {}", code | leaf),
                    Err(_) => emit!(*text, "@!{FAULTED} or.b32 {FAULT_CODE}, {leaf}, {code}"),
                }
            }
        }
        let keep = if firm.coordinates.bits() == 64 { "mov.b64" } else { "cvt.s64.s32" };
        emit!(*text, "@!{FAULTED} {keep} {FAULT_OFFSET}, {offset}");
        emit!(*text, "or.pred {FAULTED}, {FAULTED}, {bad}");
        bad
    }

    /// The address of a memory operand, as the twin has it.
    pub(super) fn place(&mut self, text: &mut String, operand: &Operand<'a>, space: Space) -> Place {
        let function = self.routine.flow.function;
        let short = matches!(space, Space::Shared | Space::SharedCluster);
        let Operand::Address(Address { base, offset }) = *operand else {
            return Place { base: function.show(operand).to_string(), offset: 0, bits: 64 };
        };
        match base {
            Base::Reg(reg) => {
                Place { base: function.show(&reg).to_string(), offset, bits: function.group(reg).ty.bits() }
            }
            Base::Symbol(symbol) => {
                let bits = if short { 32 } else { 64 };
                Place { base: self.symbol_address(text, symbol, space, bits), offset, bits }
            }
            Base::Absolute => Place { base: self.code.compute(text, 64, "mov.b64", &["0"]), offset, bits: 64 },
        }
    }

    /// Emits a place as one register of its own width.
    pub(super) fn sum(&mut self, text: &mut String, place: &Place) -> String {
        let Place { base, offset, bits } = place;
        if *offset == 0 {
            return base.clone();
        }
        self.code.compute(text, *bits, &format!("add.s{bits}"), &[base, &offset.to_string()])
    }

    pub(super) fn both(&mut self, text: &mut String, first: String, second: Option<&str>) -> String {
        match second {
            Some(second) => self.code.compute(text, 1, "and.pred", &[&first, second]),
            None => first,
        }
    }

    /// Emits the disjunction of some predicates, if there are any.
    pub(super) fn any(&mut self, text: &mut String, predicates: Vec<String>) -> Option<String> {
        predicates.into_iter().reduce(|one, other| self.code.compute(text, 1, "or.pred", &[&one, &other]))
    }

    /// The access's address in a width. Another block's shared memory is mapped onto this block's, which is like it.
    pub(super) fn checked_place(&mut self, text: &mut String, check: &Check<'a>, bits: u32) -> Place {
        let operand = &self.instruction(check.at).operands[check.access.operand];
        let mut place = self.place(text, operand, check.access.space);
        if check.access.space == Space::SharedCluster {
            let (address, rank) =
                (self.sum(text, &place), self.code.compute(text, 32, "mov.u32", &["%cluster_ctarank"]));
            let base = self.code.compute(
                text,
                place.bits,
                &format!("mapa.shared::cluster.u{}", place.bits),
                &[&address, &rank],
            );
            place = Place { base, offset: 0, ..place };
        }
        self.widened(text, place, bits)
    }

    /// A place in another width.
    pub(super) fn widened(&mut self, text: &mut String, mut place: Place, bits: u32) -> Place {
        if place.bits < bits {
            place = Place { base: self.sum(text, &place), offset: 0, ..place };
        }
        Place { base: self.resize(text, place.base, place.bits, bits), offset: place.offset, bits }
    }

    /// The 32-bit length, if it is not a constant, and the predicate under which the thread makes the access at all.
    fn length(
        &mut self,
        text: &mut String,
        check: &Check<'a>,
        guard: Option<&str>,
    ) -> (Option<String>, Option<String>) {
        let (length, takes_part) = match check.access.length {
            Length::Operand { index, .. } => {
                let length = self.operand_as_word(text, check.at, index);
                let some = self.code.compute(text, 1, "setp.ne.u32", &[&length, "0"]);
                (Some(length), Some(some))
            }
            Length::Unless { index, .. } => {
                let ignores = self.operand_text(check.at, index);
                let reads = ignores.strip_prefix('!').map(str::to_owned);
                (None, Some(reads.unwrap_or_else(|| self.code.compute(text, 1, "not.pred", &[&ignores]))))
            }
            Length::Strided { index, steps, row_bytes, element_bits } => {
                let stride = self.operand_text(check.at, index);
                let span = self.code.compute(text, 64, "mul.wide.u32", &[&stride, &(steps * element_bits).to_string()]);
                let span = self.code.compute(text, 64, "shr.u64", &[&span, "3"]);
                let span = self.code.compute(text, 64, "add.s64", &[&span, &row_bytes.to_string()]);
                (Some(self.code.compute(text, 32, "cvt.sat.u32.u64", &[&span])), None)
            }
            Length::Fixed(_) | Length::Described(_) => match check.access.threads {
                Threads::Warp(lanes @ ..32) => {
                    let lane = self.code.compute(text, 32, "mov.u32", &["%laneid"]);
                    (None, Some(self.code.compute(text, 1, "setp.lt.u32", &[&lane, &lanes.to_string()])))
                }
                _ => (None, None),
            },
        };
        (length, takes_part.map(|takes_part| self.both(text, takes_part, guard)).or(guard.map(str::to_owned)))
    }

    pub(super) fn operand_as_word(&mut self, text: &mut String, at: usize, index: usize) -> String {
        let flow = self.routine.flow;
        let bits = flow.operand(at, &self.instruction(at).operands[index]).map_or(32, |value| flow.bits(value).max(32));
        self.resize(text, self.operand_text(at, index), bits, 32)
    }

    /// Emits the distance of an address from a start.
    pub(super) fn distance(&mut self, text: &mut String, place: &Place, start: &str, skip: u32) -> String {
        let base = self.code.compute(text, place.bits, &format!("sub.s{}", place.bits), &[&place.base, start]);
        self.sum(text, &Place { base, offset: place.offset.wrapping_add(skip.into()), bits: place.bits })
    }

    /// Emits the predicate that an address is not aligned, if it can be.
    pub(super) fn misaligned(&mut self, text: &mut String, place: &Place, align: u64) -> Option<String> {
        let (mask, bits) = (align.checked_sub(1).filter(|&mask| mask > 0)?, place.bits);
        let low = self.code.compute(text, bits, &format!("and.b{bits}"), &[&place.base, &mask.to_string()]);
        let wanted = (place.offset as u64).wrapping_neg() & mask;
        Some(self.code.compute(text, 1, &format!("setp.ne.u{bits}"), &[&low, &wanted.to_string()]))
    }

    /// Emits the comparison with a limit. `length` is given if the limit is for single bytes.
    fn outside(
        &mut self,
        text: &mut String,
        range: Range<'_>,
        misaligned: Option<String>,
        active: Option<&str>,
    ) -> String {
        let Range { offset, limit, length, bits } = range;
        let mut also = misaligned;
        if let Some(length) = length {
            let length = self.resize(text, length.to_owned(), 32, bits);
            let end = self.code.compute(text, bits, &format!("add.s{bits}"), &[offset, &length]);
            also = Some(match also {
                Some(also) => self.code.compute(text, 1, &format!("setp.gt.or.u{bits}"), &[&end, limit, &also]),
                None => self.code.compute(text, 1, &format!("setp.gt.u{bits}"), &[&end, limit]),
            });
        }
        match (also, active) {
            (None, None) => self.code.compute(text, 1, &format!("setp.ge.u{bits}"), &[offset, limit]),
            (None, Some(active)) => {
                self.code.compute(text, 1, &format!("setp.ge.and.u{bits}"), &[offset, limit, active])
            }
            (Some(also), _) => {
                let bad = self.code.compute(text, 1, &format!("setp.ge.or.u{bits}"), &[offset, limit, &also]);
                self.both(text, bad, active)
            }
        }
    }

    /// The start and the limit of a firm check for `size` bytes.
    pub(super) fn window(&mut self, check: &Check<'a>, firm: Firm, size: u64) -> [String; 2] {
        let (root, coordinates) = (&check.traced.root, firm.coordinates);
        let align = if firm.aligned_with_root { check.demand.align } else { 1 };
        [self.field(root, Field::Start(coordinates)), self.field(root, Field::Limit { coordinates, size, align })]
    }

    fn firm_bounds(
        &mut self,
        text: &mut String,
        check: &Check<'a>,
        firm: Firm,
        length: Option<&str>,
        active: Option<&str>,
    ) -> (String, String) {
        let [start, limit] = self.window(check, firm, firm.size);
        let place = self.checked_place(text, check, firm.coordinates.bits());
        let offset = self.distance(text, &place, &start, check.skip);
        let misaligned = self.misaligned(text, &place, if firm.aligned_with_root { 1 } else { check.demand.align });
        let bad =
            self.outside(text, Range { offset: &offset, limit: &limit, length, bits: place.bits }, misaligned, active);
        (offset, bad)
    }

    /// Emits the start of a check's object as a descriptor has it: in 18 bits.
    pub(super) fn descriptor_origin(&mut self, text: &mut String, check: &Check<'a>) -> String {
        let start = self.field(&check.traced.root, Field::Start(Coordinates::Native(32)));
        self.code.compute(text, 32, "and.b32", &[&start, "0x3ffff"])
    }

    /// Checks the first and last 16 bytes of a `wgmma` tile, and gives the offset of whichever is outside.
    fn descriptor_bounds(&mut self, text: &mut String, check: &Check<'a>, firm: Firm, tile: Tile) -> (String, String) {
        let [_, limit] = self.window(check, firm, firm.size);
        let origin = self.descriptor_origin(text, check);
        let descriptor = self.code.compute(text, 64, "mov.b64", &[&self.operand_text(check.at, check.access.operand)]);
        let [low, high] = [(); 2].map(|()| self.code.register(32));
        emit!(*text, "mov.b64 {{{low}, {high}}}, {descriptor}");
        let code = &mut self.code;
        let [start, leading, stride, mode] =
            [(&low, "0", "14"), (&low, "16", "14"), (&high, "0", "14"), (&high, "30", "2")]
                .map(|(word, first, count)| code.compute(text, 32, "bfe.u32", &[word, first, count]));
        let start = code.compute(text, 32, "shl.b32", &[&start, "4"]);
        let first = code.compute(text, 32, "sub.s32", &[&start, &origin]);
        let mut last = first.clone();
        for candidate in 0..4 {
            let reach = tile.reach(candidate);
            let end = code.compute(text, 32, "add.s32", &[&first, &(reach.bytes - 16).to_string()]);
            let end = code.compute(text, 32, "mad.lo.s32", &[&leading, &(16 * reach.leading).to_string(), &end]);
            let end = code.compute(text, 32, "mad.lo.s32", &[&stride, &(16 * reach.stride).to_string(), &end]);
            let applies = code.compute(text, 1, "setp.eq.u32", &[&mode, &candidate.to_string()]);
            last = code.compute(text, 32, "selp.b32", &[&end, &last, &applies]);
        }
        let starts_outside = code.compute(text, 1, "setp.ge.u32", &[&first, &limit]);
        let offset = code.compute(text, 32, "selp.b32", &[&first, &last, &starts_outside]);
        let bad = code.compute(text, 1, "setp.ge.u32", &[&offset, &limit]);
        (offset, bad)
    }

    /// The generic address of a loose check.
    pub(super) fn generic_place(&mut self, text: &mut String, check: &Check<'a>) -> Place {
        let place = self.checked_place(text, check, 64);
        Place { base: self.generic(text, place.base, check.access.space), ..place }
    }

    fn loose_check(
        &mut self,
        text: &mut String,
        check: &Check<'a>,
        site: u32,
        length: Option<String>,
        active: Option<&str>,
    ) -> String {
        let (root, demand) = (&check.traced.root, check.demand);
        let place = self.generic_place(text, check);
        let first_byte = Place { offset: place.offset.wrapping_add(check.skip.into()), ..place.clone() };
        let size = if length.is_some() { 1 } else { demand.size };
        let ([base, extent], limit) = if *root == Root::Unknown {
            let address = self.sum(text, &first_byte);
            let capability = self.look_up(text, &address, self.routine.flow.graph.block_of(check.at));
            let limit = self.allowance(text, &capability[1], size, demand.needs);
            (capability, limit)
        } else {
            (self.capability(root), self.field(root, Field::Allowance { size, needs: demand.needs }))
        };
        let offset = self.distance(text, &place, &base, check.skip);
        let misaligned = self.misaligned(text, &place, demand.align);
        let range = Range { offset: &offset, limit: &limit, length: length.as_deref(), bits: 64 };
        let bad = self.outside(text, range, misaligned, active);

        let fine = self.code.label();
        emit!(*text, "@!{bad} bra {fine}");
        let address = self.sum(text, &first_byte);
        let manner = u32::from(demand.needs.bits())
            | if demand.word { how::WORD } else { 0 }
            | check.skip << how::SKIP_SHIFT
            | (demand.align as u32 - 1) << how::MASK_SHIFT;
        let manner = self.code.compute(
            text,
            32,
            "selp.b32",
            &[&(manner | how::SILENT).to_string(), &manner.to_string(), FAULTED],
        );
        let (legal, reporter, code) = (self.code.register(32), self.reporter(), site << LEAF_BITS);
        let length = length.unwrap_or_else(|| size.to_string());
        emit!(*text, "#call judge({reporter}, {code}, {address}, {length}, {manner}, {base}, {extent}) -> ({legal})");
        emit!(*text, "setp.eq.u32 {bad}, {legal}, 0");
        emit!(*text, "@!{FAULTED} mov.b32 {FAULT_CODE}, {WRITTEN}");
        emit!(*text, "or.pred {FAULTED}, {FAULTED}, {bad}");
        text.extend([&fine, ":\n"]);
        self.twin.features.searches = true;
        bad
    }
}

/// The two sides of a bounds comparison.
struct Range<'r> {
    offset: &'r str,
    limit: &'r str,
    length: Option<&'r str>,
    bits: u32,
}
