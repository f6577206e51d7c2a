//! The checks of what is reached through a descriptor: a tensor map, a texture or a surface.

use capsan_capability::tensor::{AXES, IM2COL, Tensor};
use capsan_ptx::{Guard, Instruction, LEAST_BOX_BYTES, Operand, Space, Statement, TensorCopy, TensorMode};

use super::Writer;
use super::code::{Argument, compute, decide, emit, vector};
use crate::edits::{Edit, Field};
use crate::flow::At;
use crate::kernel::root_words;
use crate::plan::{ArgumentRoots, needs};

/// A rank that no tensor has, for a copy whose mode is not modelled.
const NO_RANK: usize = AXES + 1;

/// What the check of one copy gives.
pub(super) struct TensorVerdict<'a> {
    /// The predicate that its tensor's side is bad, unless the host has ruled that out.
    pub bad: Option<Guard>,
    /// The size of its boxes, or 0 if that is not known.
    pub bytes: Operand<'a>,
}

impl<'a> Writer<'a, '_> {
    /// Emits the check of a texture or surface access, and gives the predicate that it is bad. Only a universal twin has
    /// one, since the host knows when none can be.
    pub(super) fn check_texture(&mut self, at: At) -> Option<Guard> {
        let instruction = self.instruction(at);
        let (handle, kind) = instruction.texture().filter(|_| self.twin.options.universal)?;
        let verdict = compute!(self.code, 32, "mov.b32", 0);
        let skipped = instruction.guard.map(|guard| self.jump_unless(guard));
        let ([token, frame], code, log) = (self.reporter(), self.site_code(at), self.log_with(1));
        let handle = compute!(self.code, 64, "mad.lo.u64", handle, 2, u32::from(instruction.opcode.starts_with("su")));
        self.code.call("texture", &[&verdict], &[&token, &frame, &log, &code, &u32::from(needs(kind).bits()), &handle]);
        skipped.into_iter().for_each(|label| self.code.place(label));
        Some(decide!(self.code, "setp.ne.u32", verdict, 0))
    }

    /// Emits an instruction, and if it edits a tensor map, an entry for the result.
    pub(super) fn push_noting_edit(&mut self, at: At, instruction: Instruction<'a>) {
        let Some(Edit { whole, fields }) = self.routine.edit(at) else {
            return self.code.push(Statement::Instruction(instruction));
        };
        let (guard, place) = (instruction.guard, self.place(&instruction.operands[0], instruction.space()));
        let (mut map, old) = (self.sum(&place), compute!(self.code, 64, "mov.b64", 0));
        if instruction.space() == Space::Shared {
            map = compute!(self.code, 64, "cvta.shared.u64", self.code.resize(map, place.bits, 64));
        }
        if whole.is_none() {
            let skipped = guard.map(|guard| self.jump_unless(guard));
            self.code.call("fingerprint", &[&old], &[&map]);
            skipped.into_iter().for_each(|label| self.code.place(label));
        }
        self.code.push(Statement::Instruction(instruction));

        let skipped = guard.map(|guard| self.jump_unless(guard));
        let known: [u64; 14] = bytemuck::cast(whole.unwrap_or(Tensor::unmodelled(0)));
        let mut words: Vec<_> = known[2..].iter().map(|word| Operand::Int(word.cast_signed())).collect();
        let mut given = if whole.is_some() { u32::MAX } else { 0 };
        for (field, value) in fields {
            let (index, halves, word) = match field {
                Field::Address => (0, 3, value.clone()),
                Field::Stride(axis) => (2 + 2 * axis, 3, value.clone()),
                Field::Size(axis) => {
                    let last = compute!(self.code, 32, "sub.u32", value, 1);
                    let high = Operand::Int((known[5 + 2 * axis] >> 32).cast_signed());
                    (3 + 2 * axis, 1, compute!(self.code, 64, "mov.b64", vector(&[&last, &high])))
                }
            };
            (words[index], given) = (word, given | halves << (2 * index));
        }
        let mut arguments: Vec<&dyn Argument<'a>> = vec![&map, &old, &given];
        arguments.extend(words.iter().map(|word| word as &dyn Argument<'a>));
        self.code.call("note_map", &[], &arguments);
        skipped.into_iter().for_each(|label| self.code.place(label));
    }

    /// Emits the bytes of shared memory that a tensor copy is sure to touch.
    pub(super) fn box_bytes(&mut self, at: At) -> Operand<'a> {
        self.judged = self.check_tensor(at);
        let bytes = self.judged.as_ref().map_or(Operand::Int(0), |verdict| verdict.bytes.clone());
        compute!(self.code, 32, "max.u32", bytes, LEAST_BOX_BYTES)
    }

    /// Emits the check of a copy's tensor, unless the host has found that all of it lies in its object.
    pub(super) fn check_tensor(&mut self, at: At) -> Option<TensorVerdict<'a>> {
        let instruction = self.instruction(at);
        let (copy, root) = (instruction.tensor_copy()?, self.arguments.map_of(at));
        let words = root.map(ArgumentRoots::root_offset);
        if let Some(words) = words.filter(|_| !self.twin.options.universal) {
            let bytes = compute!(self.code, 32, "ld.param.u32", self.appended(words + root_words::BOX_BYTES));
            let bytes = if copy.mode == TensorMode::Other { Operand::Int(0) } else { self.of_all_boxes(bytes, &copy) };
            return Some(TensorVerdict { bad: None, bytes });
        }
        let verdict = compute!(self.code, 32, "mov.b32", 0);
        let skipped = instruction.guard.map(|guard| self.jump_unless(guard));
        let place = self.place(&Operand::Address(copy.map), Space::Generic);
        let (map, [token, frame], code) = (self.sum(&place), self.reporter(), self.site_code(at));
        let [base, extent] = [root_words::BASE, root_words::EXTENT].map(|field| match words {
            Some(words) => compute!(self.code, 64, "ld.param.u64", self.appended(words + field)),
            None => Operand::Int(0),
        });
        let (how, log) = (u32::from(needs(copy.kind).bits()), self.log_with(1));
        // Each list is filled up with zeros.
        let call = |writer: &mut Self, helper, rank: usize, lists: &[(&[Operand<'a>], usize)]| {
            let mut arguments: Vec<&dyn Argument<'a>> =
                vec![&token, &frame, &log, &code, &map, &how, &rank, &base, &extent];
            for &(list, len) in lists {
                arguments.extend((0..len).map(|index| list.get(index).map_or(&0_u32 as &dyn Argument<'a>, |it| it)));
            }
            writer.code.call(helper, &[&verdict], &arguments);
        };
        let (coordinates, rank) = (copy.coordinates, copy.coordinates.len());
        match copy.mode {
            TensorMode::Tiled => call(self, "tensor", rank, &[(coordinates, AXES)]),
            TensorMode::Other => call(self, "tensor", NO_RANK, &[(&[], AXES)]),
            TensorMode::Im2col(offsets) => {
                let widen = |offset: &Operand<'a>| match *offset {
                    Operand::Int(value) => Operand::Int((value as u16).into()),
                    _ => compute!(self.code, 32, "cvt.u32.u16", offset),
                };
                let (offsets, (pixel, image)) =
                    (Vec::from_iter(offsets.iter().map(widen)), coordinates.split_at(rank - 1));
                call(
                    self,
                    "im2col",
                    rank + usize::from(IM2COL),
                    &[(pixel, AXES - 1), (image, 1), (&offsets, AXES - 1)],
                );
            }
            // The helper is large, so the rows take turns at one call, until one is bad.
            TensorMode::FourRows => {
                let corner = Vec::from_iter(coordinates.iter().map(|it| compute!(self.code, 32, "mov.b32", it)));
                let (left, again) = (compute!(self.code, 32, "mov.b32", copy.boxes()), self.code.label());
                self.code.place(again);
                call(self, "tensor", 2, &[(&corner[..2], AXES)]);
                corner[1..].windows(2).for_each(|pair| emit!(self.code, "mov.b32", pair[0], pair[1]));
                emit!(self.code, "sub.u32", left, left, 1);
                let is_good = decide!(self.code, "setp.eq.u32", compute!(self.code, 32, "and.b32", verdict, 1), 0);
                emit!(self.code, @decide!(self.code, "setp.ne.and.u32", left, 0, is_good); "bra", again);
            }
        }
        skipped.into_iter().for_each(|label| self.code.place(label));
        self.twin.features.searches = true;
        let bad = decide!(self.code, "setp.ne.u32", compute!(self.code, 32, "and.b32", verdict, 1), 0);
        let bytes = compute!(self.code, 32, "shr.u32", verdict, 1);
        Some(TensorVerdict { bad: Some(bad), bytes: self.of_all_boxes(bytes, &copy) })
    }

    fn of_all_boxes(&mut self, bytes: Operand<'a>, copy: &TensorCopy) -> Operand<'a> {
        if copy.boxes() == 1 { bytes } else { compute!(self.code, 32, "mul.lo.u32", bytes, copy.boxes()) }
    }
}
