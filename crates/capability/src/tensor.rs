//! What the host knows of a tensor map, in the form that device code reads.
//!
//! A map's bytes are opaque, but equal bytes describe equal tensors. So a map is known by its [`fingerprint`], wherever
//! it has been copied to, and a twin that edits one adds an entry for the result.

use bytemuck::{Pod, Zeroable};

use crate::{Capability, Permissions, extent};

/// The size of a tensor map.
pub const MAP_BYTES: usize = 128;
/// The highest rank.
pub const AXES: usize = 5;
/// How many entries each table at [`Context::tensors`](crate::device::Context::tensors) has. The host writes the first,
/// and twins the second.
pub const TENSORS: usize = 1 << 14;
/// How many consecutive entries may hold a map.
pub const WAYS: usize = 8;
/// A fingerprint above this bit says which run of [`WAYS`] entries that is.
pub const SET_SHIFT: u32 = 64 - (TENSORS / WAYS).ilog2();
/// The multiplier of fingerprints and seals.
pub const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
/// A bit of a map's second word. CUTLASS and Triton clear it after encoding a small tensor, for drivers up to 13.1.
pub const IGNORED_BIT: u64 = 1 << 21;
/// Rows start at multiples of this. A load may read on to the next one, as DeepGEMM's do in their last row.
pub const ROW_ALIGNMENT: u64 = 16;
/// Is added to the rank of an im2col map.
pub const IM2COL: u16 = 8;

/// The memory that a map describes, and the box that one copy moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Tensor {
    /// The map's [`fingerprint`], or 0 in an empty entry.
    pub key: u64,
    /// A hash of the other words. A kernel may read an entry while it is being replaced, and must not act on that.
    pub seal: u64,
    /// The first element.
    pub address: u64,
    /// What a load reports to its barrier.
    pub box_bytes: u32,
    /// 0 if the bytes that a copy touches are not modelled. Only the lifetime of such a tensor is checked.
    pub rank: u16,
    /// The size of an element.
    pub element_bytes: u16,
    /// Innermost first. Those past the rank have one index, but an im2col map has its images in the last.
    pub axes: [Axis; AXES],
}

/// One dimension of a [`Tensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The bytes from one index to the next.
    pub stride: u64,
    /// The tensor's highest index.
    pub last: u32,
    /// From a box's first index to its last. Along an image, it is the first place of an im2col filter.
    pub reach: i16,
    /// A box takes one index in this many.
    pub step: u8,
    /// From the highest index to the last place of such a filter.
    pub upper: i8,
}

/// The name of a map. It is never 0.
pub fn fingerprint(map: &[u8; MAP_BYTES]) -> u64 {
    let mut words: [u64; MAP_BYTES / 8] = bytemuck::cast(*map);
    words[1] &= !IGNORED_BIT;
    let mix = |key: u64, word: u64| {
        let product = (key ^ word).wrapping_mul(MULTIPLIER);
        product ^ product >> 32
    };
    words.into_iter().fold(0, mix) | 1
}

/// One dimension as a map is given it.
#[derive(Clone, Copy)]
pub struct Dimension {
    /// The tensor's elements.
    pub size: u64,
    /// The bytes from one to the next. The innermost dimension is dense, whatever this and its step say.
    pub stride: u64,
    /// The elements that the box spans.
    pub width: u32,
    /// The box takes one in this many.
    pub step: u32,
}

impl Tensor {
    /// One of which only the address is known.
    pub fn unmodelled(address: u64) -> Self {
        Self { address, element_bytes: 1, axes: [Axis::SINGLE; AXES], ..Self::zeroed() }
    }

    /// That of a tiled map, from its dimensions, innermost first.
    pub fn tiled(address: u64, element_bytes: u16, dimensions: impl Iterator<Item = Dimension>) -> Self {
        let mut tensor = Self { element_bytes, box_bytes: element_bytes.into(), ..Self::unmodelled(address) };
        for (axis, Dimension { size, stride, width, step }) in tensor.axes.iter_mut().zip(dimensions) {
            let (stride, step) = if tensor.rank == 0 { (element_bytes.into(), 1) } else { (stride, step.max(1)) };
            let count = width.div_ceil(step).max(1);
            *axis = Axis {
                stride,
                last: size.wrapping_sub(1) as u32,
                reach: ((count - 1) * step) as i16,
                step: step as u8,
                upper: 0,
            };
            (tensor.rank, tensor.box_bytes) = (tensor.rank + 1, tensor.box_bytes.wrapping_mul(count));
        }
        tensor
    }

    /// That of an im2col map, from the tiled one whose box is a pixel's channels, and the lower and upper corner along each
    /// dimension of an image. The corners of a very long filter do not fit, and a step between images is not modelled.
    pub fn im2col(mut self, pixels: u32, corners: impl Iterator<Item = [i32; 2]>) -> Option<Self> {
        self.axes.swap(usize::from(self.rank).checked_sub(1)?, AXES - 1);
        for (axis, [lower, upper]) in self.axes[1..AXES - 1].iter_mut().zip(corners) {
            (axis.reach, axis.upper) = (lower.try_into().ok()?, upper.try_into().ok()?);
        }
        let box_bytes = self.box_bytes.checked_mul(pixels)?;
        (self.axes[AXES - 1].step == 1 && box_bytes != 0).then_some(Self {
            rank: self.rank + IM2COL,
            box_bytes,
            ..self
        })
    }

    /// This tensor as the entry for a map.
    pub fn sealed(self, map: &[u8; MAP_BYTES]) -> Self {
        let (key, words) = (fingerprint(map), bytemuck::cast_slice::<Self, u64>(std::slice::from_ref(&self)));
        let seal = words[2..].iter().fold(key, |seal, &word| seal.wrapping_mul(MULTIPLIER).wrapping_add(word));
        Self { key, seal, ..self }
    }

    /// Whether no copy that `needs` these permissions can fail its check against a capability.
    pub fn fits(&self, capability: Capability, needs: Permissions) -> bool {
        if self.rank == 0 {
            return !capability.has(extent::DEAD);
        }
        let last = if needs == Permissions::READ { self.last() & !(ROW_ALIGNMENT - 1) } else { self.last() };
        let is_inside = |element| capability.covers(element, self.element_bytes.into());
        is_inside(self.address) && is_inside(last) && capability.permissions().contains(needs)
    }

    /// Whether its last element lies outside a capability, where a load may still read it.
    pub fn is_ragged(&self, capability: Capability) -> bool {
        self.rank != 0
            && self.fits(capability, Permissions::READ)
            && !capability.covers(self.last(), self.element_bytes.into())
    }

    fn last(&self) -> u64 {
        let advance = |address: u64, axis: &Axis| address.saturating_add(axis.stride.saturating_mul(axis.last.into()));
        self.axes.iter().fold(self.address, advance)
    }
}

impl Axis {
    /// A dimension with one index.
    pub const SINGLE: Self = Self { stride: 0, last: 0, reach: 0, step: 1, upper: 0 };
}
