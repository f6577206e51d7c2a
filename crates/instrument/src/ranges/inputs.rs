//! What the range analysis may assume of a launch, and the symbols for the numbers that come from outside a function.

use capsan_ptx::{Instruction, Space};

use super::affine::Affine;
use super::{Named, Ranges};
use crate::flow::At;
use crate::kernel::MAX_ALIGNMENT;
use crate::provenance::Static;

/// The least and the greatest value.
pub(crate) type Interval = (i128, i128);

/// The largest block and grid in each dimension (CUDA C++ Programming Guide, "Technical Specifications").
const MOST_THREADS: [i128; 3] = [1024, 1024, 64];
const MOST_BLOCKS: [i128; 3] = [(1 << 31) - 1, 65535, 65535];
/// A block's shared memory ends below this offset, as the 18 bits of a `wgmma` descriptor require.
const SHARED_BYTES: i128 = 1 << 18;

/// Some bytes of a kernel's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) struct Slot {
    pub offset: u32,
    pub bytes: u32,
}

/// An argument that points into a live object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Pointer {
    /// Where it is in the arguments.
    pub offset: u32,
    /// Its value modulo [`MAX_ALIGNMENT`].
    pub residue: u64,
    /// The bytes that it may reach below itself.
    pub before: u64,
    /// The bytes that it may reach from itself up.
    pub after: u64,
}

/// What is known of the launches that a proof is for. The default knows nothing.
#[derive(Default)]
pub(crate) struct Assumptions<'s> {
    pub block: Option<[u32; 3]>,
    pub grid: Option<[Interval; 3]>,
    pub dynamic_shared: Option<Interval>,
    /// The arguments, if their values are known.
    pub arguments: Option<&'s [u8]>,
    /// The arguments that may have other values than those, read as signed numbers.
    pub varying: Vec<(Slot, Interval)>,
    pub pointers: Vec<Pointer>,
}

impl Slot {
    /// The slot's value as a signed number.
    pub fn read(self, arguments: &[u8]) -> Option<i128> {
        let mut word = [0; 16];
        word.get_mut(..self.bytes as usize)?
            .copy_from_slice(arguments.get(self.offset as usize..)?.get(..self.bytes as usize)?);
        let spare = 128 - 8 * self.bytes;
        Some(i128::from_le_bytes(word) << spare >> spare)
    }
}

impl<'a> Ranges<'a, '_> {
    /// One element of what a load gives: an argument, or else any number of its type.
    pub(super) fn argument(&mut self, at: At, load: &Instruction<'a>, element: u32) -> Option<Affine> {
        let ty = load.ty().filter(|ty| ty.is_integer() && ty.bits() <= 64)?;
        let slot = self
            .routine
            .provenance
            .argument_offset(at, load)
            .map(|offset| Slot { offset: offset + element * ty.bytes(), bytes: ty.bytes() });
        let least = if ty.is_signed() { -(1 << (ty.bits() - 1)) } else { 0 };
        match slot.and_then(|slot| self.slot(slot)) {
            Some(value)
                if self.routine.flow.values.writes(at).all(|written| self.routine.flow.bits(written) == ty.bits()) =>
            {
                Some(value)
            }
            Some(value) => self.arithmetic.exact(&value, ty.bits(), ty.is_signed(), &[]),
            None if ty.bits() < 32
                || self.routine.flow.values.writes(at).any(|written| self.routine.flow.bits(written) > ty.bits()) =>
            {
                Some(self.arithmetic.solver.between(least, least + (1 << ty.bits()) - 1))
            }
            None => None,
        }
    }

    pub(super) fn slot(&mut self, slot: Slot) -> Option<Affine> {
        let assumptions = self.assumptions;
        if let Some(pointer) =
            assumptions.pointers.iter().find(|pointer| slot == Slot { offset: pointer.offset, bytes: 8 })
        {
            let alignment = i128::from(MAX_ALIGNMENT);
            return self
                .base(Named::Argument(slot), 1, (1 << 48) / alignment)
                .times(alignment)?
                .shifted(pointer.residue.into());
        }
        let given = || assumptions.arguments.and_then(|arguments| slot.read(arguments)).map(|value| (value, value));
        let varying = assumptions.varying.iter().find(|(other, _)| *other == slot).map(|&(_, interval)| interval);
        let half = 1 << (8 * slot.bytes - 1);
        Some(self.named(Named::Argument(slot), varying.or_else(given).unwrap_or((-half, half - 1))))
    }

    pub(super) fn special(&mut self, name: &'a str) -> Option<Affine> {
        let function = self.routine.flow.function;
        let (family, axis) = name.split_once('.').unwrap_or((name, "x"));
        let axis = ["x", "y", "z"].iter().position(|&one| one == axis)?;
        let required = function.attribute("reqntid").map(|sizes| sizes.get(axis).copied().unwrap_or(1));
        let most = function
            .attribute("maxntid")
            .map_or(i128::MAX, |sizes| sizes.iter().take(3).map(|&size| i128::from(size)).product());
        let exact = self.assumptions.block.map(|block| block[axis]).or(required);
        let threads = exact.map_or((1, most.min(MOST_THREADS[axis])), |size| (size.into(), size.into()));
        let blocks = self.assumptions.grid.map_or((1, MOST_BLOCKS[axis]), |grid| grid[axis]);
        let (interval, count) = match family {
            "%ntid" => (threads, None),
            "%nctaid" => (blocks, None),
            "%tid" => ((0, threads.1 - 1), Some(["%ntid.x", "%ntid.y", "%ntid.z"][axis])),
            "%ctaid" => ((0, blocks.1 - 1), Some(["%nctaid.x", "%nctaid.y", "%nctaid.z"][axis])),
            "%laneid" => return self.lane(),
            "%dynamic_smem_size" => (self.assumptions.dynamic_shared.unwrap_or((0, SHARED_BYTES)), None),
            _ => return None,
        };
        let value = self.named(Named::Special(name), interval);
        if let (Some(symbol), Some(count)) = (value.symbols().next(), count) {
            let definition = vec![self.special(count)?.minus(&value)?.shifted(-1)?];
            self.arithmetic.solver.unknown_mut(symbol).definition = definition;
        }
        Some(value)
    }

    /// An object's address in its own space.
    pub(super) fn object_start(&mut self, object: Static<'a>) -> Option<Affine> {
        if let Static::Part(var, start) = object {
            return self.object_start(Static::Whole(var))?.shifted(start.into());
        }
        let shape = self.routine.shape(object);
        let align = i128::from(shape.align.max(1));
        if shape.space != Space::Shared {
            let end = if shape.space == Space::Global { 1 << 48 } else { 1 << 62 };
            return self.base(Named::Object(object), 0, end / align).times(align);
        }
        let size = shape.size.map(i128::from).or(self.assumptions.dynamic_shared.map(|(least, _)| least)).unwrap_or(0);
        let offset = self.base(Named::Object(object), 0, (SHARED_BYTES - size).max(0) / align).times(align)?;
        offset.plus_times(&self.base(Named::Rank, 0, 63), 1 << 24)
    }

    /// The symbol for part of an object's address.
    pub(super) fn base(&mut self, name: Named<'a>, low: i128, high: i128) -> Affine {
        let value = self.named(name, (low, high));
        value.symbols().for_each(|symbol| self.arithmetic.solver.unknown_mut(symbol).is_base = true);
        value
    }

    /// Warps are made of consecutive threads (ISA 3.1).
    fn lane(&mut self) -> Option<Affine> {
        let mut thread = Affine::default();
        for (index, size) in [("%tid.z", "%ntid.z"), ("%tid.y", "%ntid.y"), ("%tid.x", "%ntid.x")] {
            let Some(size) = self.special(size)?.as_constant() else {
                return Some(self.named(Named::Special("%laneid"), (0, 31)));
            };
            thread = self.special(index)?.plus_times(&thread, size)?;
        }
        Some(self.arithmetic.divide(&thread, 32, &[])?.1)
    }

    fn named(&mut self, name: Named<'a>, (low, high): Interval) -> Affine {
        let solver = &mut self.arithmetic.solver;
        let make = || {
            let value = solver.between(low, high);
            // It has its value before any loop starts, wherever it is first read.
            value.symbols().for_each(|symbol| solver.unknown_mut(symbol).newest_input = 0);
            value
        };
        self.named.entry(name).or_insert_with(make).clone()
    }
}
