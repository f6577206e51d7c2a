//! Tensor copies, and changes to tensor maps.

use std::ops::Range;

use capsan_ptx::{Address, Base, Operand, Space, Type};

use super::bulk::{CHUNK, reduce};
use crate::code::{Class, lanes};
use crate::decode::atomic::update;
use crate::decode::builder::Builder;
use crate::decode::place::{Place, wide};
use crate::layout::swizzle;
use crate::numeric::{Format, Rounding};
use crate::observer::{Effect, Queue};
use crate::run::{Context, Location, Stop, Window};
use crate::tensor_map::field;
use crate::{FaultKind, Im2col, TensorMap};

/// The alignment of a box in shared memory.
const BOX_ALIGNMENT: u64 = 128;

/// No block has more shared memory.
const MAX_BOX_BYTES: u64 = 1 << 20;

/// How a copy picks the rows of its box.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Tiled,
    /// A column is followed by four rows.
    FourRows,
    /// The coordinates are followed by any offsets.
    Im2col,
}

/// The box of a tensor whose first element has some coordinates. It may reach outside the tensor.
struct Tile {
    map: TensorMap,
    corner: [i64; 5],
    /// The elements that it takes in each dimension.
    counts: [u32; 5],
    /// The coordinates of each row, unless the box is tiled.
    listed: Vec<[i64; 5]>,
    /// The operation and lane, for global addresses.
    global: Location,
    queue: Option<Queue>,
}

impl Tile {
    fn read(
        cx: &mut Context,
        at: Location,
        (mode, rank): (Mode, u32),
        numbers: &[i64],
        queue: Option<Queue>,
    ) -> Result<Self, FaultKind> {
        let (coordinates, offsets) = numbers.split_at(rank as usize);
        let mut bytes = [0; TensorMap::BYTES];
        cx.read_bytes(at, 64, &mut bytes)?;
        let map = TensorMap::decode(&bytes).filter(|map| {
            map.rank == rank
                && map.im2col.is_some() == (mode == Mode::Im2col)
                && (mode != Mode::FourRows || map.box_sizes[1] == 1)
        });
        let map =
            map.ok_or(FaultKind::IllegalInstruction("the tensor map is not valid, or has another rank or mode"))?;
        if map.interleaved {
            return Err(FaultKind::Unsupported("an interleaved tensor map".into()));
        }
        let (mut corner, mut counts) = ([0; 5], [1; 5]);
        for (axis, &coordinate) in coordinates.iter().enumerate() {
            corner[axis] = coordinate;
            counts[axis] = map.box_sizes[axis].div_ceil(if axis == 0 { 1 } else { map.steps[axis] });
        }
        let listed = match map.im2col {
            Some(filter) => pixels(&map, filter, corner, offsets),
            None if mode == Mode::FourRows => numbers[1..].iter().map(|&row| [corner[0], row, 0, 0, 0]).collect(),
            None => Vec::new(),
        };
        counts[1] *= listed.len().max(1) as u32;
        let tile = Self {
            map,
            corner,
            counts,
            listed,
            global: Location { window: Window::Global, address: map.address, ..at },
            queue,
        };
        if tile.len() > MAX_BOX_BYTES {
            return Err(FaultKind::IllegalInstruction("the box of the tensor map is larger than shared memory"));
        }
        Ok(tile)
    }

    /// Bytes.
    fn len(&self) -> u64 {
        self.counts.iter().fold(self.map.element.bytes().into(), |len, &count| len * u64::from(count))
    }

    /// For each row that meets the tensor: where that part is, and its bytes in the dense box.
    fn rows(&self) -> impl Iterator<Item = (Location, Range<usize>)> {
        let (size, width) = (self.map.element.bytes() as usize, self.counts[0] as usize);
        let inside = |index: i64| index.clamp(0, self.map.sizes[0] as i64);
        let (first, end) = (inside(self.corner[0]), inside(self.corner[0] + width as i64));
        let rows = if first < end { self.len() as usize / (size * width) } else { 0 };
        (0..rows).filter_map(move |row| {
            let (mut rest, mut offset) = (row as u32, first as u64 * size as u64);
            for axis in 1..self.map.rank as usize {
                let tiled = self.corner[axis] + i64::from(rest % self.counts[axis] * self.map.steps[axis]);
                let index = self.listed.get(row).map_or(tiled, |coordinates| coordinates[axis]);
                let index = u64::try_from(index).ok().filter(|&index| index < self.map.sizes[axis])?;
                offset = offset.wrapping_add(index.wrapping_mul(self.map.strides[axis - 1]));
                rest /= self.counts[axis];
            }
            let start = (row * width + (first - self.corner[0]) as usize) * size;
            Some((self.global.plus(offset), start..start + (end - first) as usize * size))
        })
    }

    /// Where the bytes at an offset in the dense box lie in shared memory.
    fn swizzled(&self, start: Location, offset: usize) -> Result<Location, FaultKind> {
        if !start.address.is_multiple_of(BOX_ALIGNMENT) {
            return Err(FaultKind::Misaligned(start.address));
        }
        Ok(Location { address: swizzle(start.plus(offset as u64).address as u32, self.map.swizzle, 0).into(), ..start })
    }

    fn load(&self, cx: &mut Context) -> Result<Vec<u8>, FaultKind> {
        // All ones are a NaN in every format.
        let mut bytes = vec![if self.map.fills_nan { 0xff } else { 0 }; self.len() as usize];
        self.rows()
            .try_for_each(|(at, range)| cx.fetch(at, 1, &mut bytes[range.clone()], (range.start, self.queue)))?;
        if self.map.element == Type::Tf32 {
            for word in bytes.as_chunks_mut().0 {
                *word =
                    (Format::TENSOR.encode(f32::from_le_bytes(*word).into(), Rounding::Nearest) << 13).to_le_bytes();
            }
        }
        Ok(bytes)
    }

    fn store(&self, cx: &mut Context, from: Location, operation: Option<&str>) -> Result<(), FaultKind> {
        let mut bytes = vec![0; self.len() as usize];
        for (index, chunk) in bytes.chunks_mut(CHUNK as usize).enumerate() {
            let offset = index * CHUNK as usize;
            cx.fetch(self.swizzled(from, offset)?, CHUNK, chunk, (offset, self.queue))?;
        }
        let Some(operation) = operation else {
            return self
                .rows()
                .try_for_each(|(at, range)| cx.deposit(at, 1, &bytes[range.clone()], (range.start, self.queue)));
        };
        let ty = if self.map.element == Type::Tf32 { Type::F32 } else { self.map.element };
        let update = update(operation, ty, self.map.flushes).filter(|_| ty.bytes() > 1);
        let update = update.ok_or(FaultKind::IllegalInstruction("the reduction does not suit the tensor's type"))?;
        self.rows().try_for_each(|(at, range)| {
            reduce(cx, at, &bytes[range.clone()], ty.bytes(), &update, (range.start, self.queue))
        })
    }
}

/// The pixels that a filter takes as it moves from a place: along the width, the height, the depth and then the images.
fn pixels(map: &TensorMap, filter: Im2col, start: [i64; 5], offsets: &[i64]) -> Vec<[i64; 5]> {
    let images = map.rank as usize - 1;
    let next = |&(mut place): &[i64; 5]| {
        for (axis, [lower, upper]) in (1..images).zip(filter.corners) {
            place[axis] += i64::from(map.steps[axis]);
            if place[axis] < map.sizes[axis] as i64 + i64::from(upper) {
                return Some(place);
            }
            place[axis] = lower.into();
        }
        place[images] += 1;
        Some(place)
    };
    let pixel = |mut place: [i64; 5]| {
        place[1..].iter_mut().zip(offsets).for_each(|(index, &offset)| *index += i64::from(offset as u16));
        place
    };
    std::iter::successors(Some(start), next).take(filter.pixels as usize).map(pixel).collect()
}

impl Builder<'_> {
    /// The address of the map in a `[map, {coordinates}]` operand, how to read it, and the coordinates.
    fn tensor_operand(&mut self, index: usize, rank: u32) -> Option<(Place, Window, Vec<Place>)> {
        let Operand::Indexed(parts) = self.operand(index)? else { return None };
        let [map, coordinates] = &parts[..] else { return None };
        let address = match *map {
            Operand::Reg(reg) => Address { base: Base::Reg(reg), offset: 0 },
            Operand::Displaced(reg, offset) => Address { base: Base::Reg(reg), offset },
            Operand::Symbol(symbol, offset) => Address { base: Base::Symbol(symbol), offset },
            Operand::Address(address) => address,
            _ => return None,
        };
        let target = self.target_of(address, Space::Generic)?;
        let map = self.add(target.base, wide(i64::from(target.offset) as u64))?;
        let coordinates =
            self.elements(coordinates, rank)?.iter().map(|x| self.source(x, Type::S32)).collect::<Option<_>>()?;
        Some((map, target.window, coordinates))
    }

    /// `cp.async.bulk.tensor` and `cp.reduce.async.bulk.tensor`.
    pub(super) fn copy_tensor(&mut self, to: Space, operation: Option<&str>) -> Option<()> {
        let named = self.modifiers.choose(&["tile", "tile::gather4", "tile::scatter4", "im2col", "im2col_no_offs"]);
        let mode = match named {
            None | Some("tile") => Mode::Tiled,
            Some("im2col" | "im2col_no_offs") => Mode::Im2col,
            Some(_) => Mode::FourRows,
        };
        let rank = self
            .modifiers
            .take_with(|name| name.strip_suffix('d')?.parse().ok().filter(|rank| (1..=5).contains(rank)))?;
        let (loads, operation) = (to != Space::Global, operation.map(String::from));
        let (shared, window) = self.pointer(usize::from(!loads), Space::SharedCluster)?;
        let count = if mode == Mode::FourRows { (rank == 2).then_some(5)? } else { rank };
        let (map, map_window, mut coordinates) = self.tensor_operand(usize::from(loads), count)?;
        let has_offsets = named == Some("im2col");
        if has_offsets {
            for offset in self.elements(self.operand(3)?, rank.checked_sub(2)?)? {
                coordinates.push(self.source(&offset, Type::U16)?);
            }
        }
        let (delivery, [barrier, receivers]) = self.delivery(2, 3 + usize::from(has_offsets))?;
        self.action(
            &[],
            &[&[shared, map, barrier, receivers], &coordinates[..]].concat(),
            move |cx, ip, arguments, mask| {
                let mut copy = |lane: usize| {
                    let [shared, map, barrier, receivers] = [0, 1, 2, 3].map(|index| cx.get(arguments[index], lane));
                    let coordinates: Vec<_> =
                        arguments[4..].iter().map(|&x| i64::from(cx.get(x, lane) as i32)).collect();
                    let tile = Tile::read(
                        cx,
                        Location { ip, lane, window: map_window, address: map },
                        (mode, rank),
                        &coordinates,
                        delivery.queue(barrier),
                    )?;
                    let shared = Location { ip, lane, window, address: shared };
                    if !loads {
                        return tile.store(cx, shared, operation.as_deref());
                    }
                    let bytes = tile.load(cx)?;
                    delivery.deliver(cx, shared, [barrier, receivers], bytes.len(), |cx, to| {
                        let mut chunks = bytes.chunks(CHUNK as usize).enumerate();
                        chunks.try_for_each(|(index, chunk)| {
                            let offset = index * CHUNK as usize;
                            cx.deposit(tile.swizzled(to, offset)?, CHUNK, chunk, (offset, tile.queue))
                        })
                    })
                };
                lanes(mask).try_for_each(|lane| copy(lane).map_err(|kind| Stop::new(lane, kind)))
            },
        );
        self.describe(Effect::Transfer(4 + coordinates.len()));
        Some(())
    }

    /// `tensormap.replace` and `tensormap.cp_fenceproxy`.
    pub fn tensor_map(&mut self) -> Option<()> {
        if self.modifiers.take("cp_fenceproxy") {
            self.modifiers.ignore_all();
            // It is `.sync.aligned`, and Triton has nothing else between one lane's edits and the warp's copy.
            let together = self.op(&crate::routines::warp::ACTIVE_MASK, &[])?;
            self.synchronise_warp(together)?;
            let (mut to, mut from) = (self.target(0, Space::Global)?, self.target(1, Space::Shared)?);
            for _ in 0..TensorMap::BYTES as u32 / CHUNK {
                let words = self.load(from, CHUNK, Class::Word)?;
                self.store(to, CHUNK, &words)?;
                (to.offset, from.offset) =
                    (to.offset.checked_add(CHUNK as i32)?, from.offset.checked_add(CHUNK as i32)?);
            }
            return Some(());
        }
        self.modifiers.ignore(&["replace", "tile", "b1024", "b32", "b64"]);
        let (first, ty, len) = self.modifiers.take_with(|name| {
            Some(match name {
                "global_address" => (field::ADDRESS, Type::B64, 1),
                "rank" => (field::RANK, Type::B32, 1),
                "elemtype" => (field::ELEMENT, Type::B32, 1),
                "interleave_layout" => (field::INTERLEAVE, Type::B32, 1),
                "swizzle_mode" => (field::SWIZZLE, Type::B32, 1),
                "fill_mode" => (field::FILL, Type::B32, 1),
                "global_dim" => (field::SIZES, Type::B32, 5),
                "box_dim" => (field::BOX_SIZES, Type::B32, 5),
                "element_stride" => (field::STEPS, Type::B32, 5),
                "global_stride" => (field::STRIDES, Type::B64, 4),
                _ => return None,
            })
        })?;
        let axis = if len == 1 { 0 } else { self.input(1, Type::U32)?.constant().filter(|&axis| axis < len)? as u32 };
        let (space, value) = (self.modifiers.space(), self.input(if len == 1 { 1 } else { 2 }, ty)?);
        let (mut target, words) = (self.target(0, space)?, self.join(&[value], ty.bits())?);
        target.offset = target.offset.checked_add((first as u32 * 4 + axis * ty.bytes()) as i32)?;
        self.store(target, ty.bytes(), &words)
    }
}
