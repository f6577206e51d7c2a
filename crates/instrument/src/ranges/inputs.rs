//! What the range analysis may assume of a launch, and the symbols for the numbers that come from outside a function.

use capsan_ptx::{Instruction, Space};

use super::affine::Affine;
use super::{Named, Ranges};
use crate::flow::At;
use crate::formula::{Input, Slot};
use crate::provenance::Static;

/// The least and the greatest value.
pub(super) type Interval = (i128, i128);

/// The largest block and grid in each dimension (CUDA C++ Programming Guide, "Technical Specifications").
const MOST_THREADS: [i128; 3] = [1024, 1024, 64];
const MOST_BLOCKS: [i128; 3] = [(1 << 31) - 1, 65535, 65535];
/// A block's shared memory ends below this offset, as the 18 bits of a `wgmma` descriptor require.
const SHARED_BYTES: i128 = 1 << 18;

/// What is known of every launch. The default knows nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Assumptions {
    pub block: Option<[u32; 3]>,
    pub dynamic_shared: Option<u32>,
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
        match slot.map(|slot| self.slot(slot)) {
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

    pub(super) fn slot(&mut self, slot: Slot) -> Affine {
        let half = 1 << (8 * slot.bytes - 1);
        let value = self.input(Input::Argument(slot), (-half, half - 1));
        if self.roots.is_some_and(|roots| slot.bytes == 8 && roots.find(&[(slot.offset, 1)]).is_some()) {
            value.symbols().for_each(|symbol| self.arithmetic.solver.unknown_mut(symbol).is_base = true);
        }
        value
    }

    /// A number of the launch.
    pub(super) fn input(&mut self, input: Input, interval: Interval) -> Affine {
        if !self.arithmetic.is_for_launch || interval.0 == interval.1 {
            return self.named(Named::Input(input), interval);
        }
        let node = self.arithmetic.draft.input(input);
        self.arithmetic.launch_symbol(node, interval)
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
        let blocks = (1, MOST_BLOCKS[axis]);
        let (interval, least, most) = match family {
            "%ntid" => return Some(self.input(Input::Threads(axis), threads)),
            "%nctaid" => return Some(self.input(Input::Blocks(axis), blocks)),
            "%tid" => ((0, threads.1 - 1), None, self.input(Input::Threads(axis), threads).shifted(-1)?),
            "%ctaid" if self.arithmetic.is_for_launch => {
                let interval = (0, blocks.1 - 1);
                (
                    interval,
                    Some(self.input(Input::FirstBlock(axis), interval)),
                    self.input(Input::LastBlock(axis), interval),
                )
            }
            "%ctaid" => ((0, blocks.1 - 1), None, self.input(Input::Blocks(axis), blocks).shifted(-1)?),
            "%laneid" => return self.lane(),
            "%dynamic_smem_size" => {
                let size = self.assumptions.dynamic_shared.map(i128::from);
                return Some(self.input(Input::DynamicShared, size.map_or((0, SHARED_BYTES), |size| (size, size))));
            }
            _ => return None,
        };
        let value = self.named(Named::Special(name), interval);
        if let Some(symbol) = value.symbols().next() {
            let definition = [most.minus(&value), least.and_then(|least| value.minus(&least))];
            self.arithmetic.solver.unknown_mut(symbol).definition = definition.into_iter().flatten().collect();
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
        let size = shape.size.map(|size| i128::from(size).into()).or_else(|| self.special("%dynamic_smem_size"))?;
        let least = self.arithmetic.solver.interval(&size).0.max(1);
        let offset = self.base(Named::Object(object), 0, (SHARED_BYTES - least).max(0) / align).times(align)?;
        if let Some(symbol) = offset.symbols().next().filter(|_| size.as_constant().is_none()) {
            let room = Affine::from(SHARED_BYTES).minus(&size)?.minus(&offset)?;
            self.arithmetic.solver.unknown_mut(symbol).definition = vec![room];
        }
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
