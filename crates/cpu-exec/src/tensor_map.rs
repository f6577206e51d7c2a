//! The descriptor of a tensor copy. The 128 bytes are opaque to programs, so their layout here is our own.

use capsan_ptx::Type;

/// The element types, as `tensormap.replace` numbers them, each with whether reductions flush subnormal numbers.
const ELEMENTS: [(Type, bool); 13] = [
    (Type::U8, false),
    (Type::U16, false),
    (Type::U32, false),
    (Type::S32, false),
    (Type::U64, false),
    (Type::S64, false),
    (Type::F16, false),
    (Type::F32, false),
    (Type::F32, true),
    (Type::F64, false),
    (Type::Bf16, false),
    (Type::Tf32, false),
    (Type::Tf32, true),
];

/// Bit 85, which NVIDIA's driver may set, and which CUTLASS and Triton then clear by hand. It means nothing here.
const DRIVERS_BIT: u32 = 1 << 21;

/// A tensor in global memory, and the box that one copy moves. Entries past `rank` are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// The device address of the first element.
    pub address: u64,
    /// From 1 to 5.
    pub rank: u32,
    /// The element type. [`Type::Tf32`] is an `f32` that loads round.
    pub element: Type,
    /// Whether reductions flush subnormal numbers.
    pub flushes: bool,
    /// Elements in each dimension, innermost first, from 1 to 2^32.
    pub sizes: [u64; 5],
    /// Bytes from one index to the next in each dimension but the innermost.
    pub strides: [u64; 4],
    /// The elements that the box spans in each dimension, from 1 to 256.
    pub box_sizes: [u32; 5],
    /// The box takes one element in this many, from 1 to 8. The first is ignored.
    pub steps: [u32; 5],
    /// 0 for none, or 1, 2 or 3 for spans of 32, 64 or 128 bytes.
    pub swizzle: u32,
    /// Whether the layout is interleaved. Copies through such a map are refused.
    pub interleaved: bool,
    /// Whether loads give NaN outside the tensor, rather than zero.
    pub fills_nan: bool,
    /// What an im2col map has besides. Its box is the channels of one pixel.
    pub im2col: Option<Im2col>,
}

/// How the filter of an im2col map moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Im2col {
    /// How many places it takes in one copy, from 1 to 1024.
    pub pixels: u32,
    /// Along the width, height and depth: its first place, and from the highest index to its last.
    pub corners: [[i16; 2]; 3],
}

/// The first word of each field.
pub(crate) mod field {
    pub const ADDRESS: usize = 0;
    /// Less one.
    pub const RANK: usize = 2;
    pub const ELEMENT: usize = 3;
    pub const INTERLEAVE: usize = 4;
    pub const SWIZZLE: usize = 5;
    pub const FILL: usize = 6;
    /// 0 in a tiled map.
    pub const PIXELS: usize = 7;
    pub const SIZES: usize = 8;
    pub const BOX_SIZES: usize = 13;
    /// An im2col map has them in place of the box's outer sizes.
    pub const CORNERS: usize = BOX_SIZES + 1;
    pub const STEPS: usize = 18;
    pub const STRIDES: usize = 24;
}

impl TensorMap {
    /// The size of an encoded map.
    pub const BYTES: usize = 128;

    /// The bytes that a kernel takes.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let element = ELEMENTS.iter().position(|&known| known == (self.element, self.flushes));
        let halves = |value: u64| [value as u32, (value >> 32) as u32];
        let mut bytes = [0; Self::BYTES];
        let mut put = |first: usize, words: &[u32]| {
            let cells = bytes.as_chunks_mut().0[first..].iter_mut();
            cells.zip(words).for_each(|(cell, word)| *cell = word.to_le_bytes());
        };
        put(field::ADDRESS, &halves(self.address));
        put(field::RANK, &[self.rank.wrapping_sub(1) | DRIVERS_BIT]);
        put(field::ELEMENT, &[element.map_or(u32::MAX, |index| index as u32)]);
        put(field::INTERLEAVE, &[self.interleaved.into()]);
        put(field::SWIZZLE, &[self.swizzle]);
        put(field::FILL, &[self.fills_nan.into()]);
        put(field::SIZES, &self.sizes.map(|size| size as u32));
        put(field::BOX_SIZES, &self.box_sizes);
        put(field::STEPS, &self.steps);
        put(field::STRIDES, self.strides.map(halves).as_flattened());
        if let Some(Im2col { pixels, corners }) = self.im2col {
            put(field::PIXELS, &[pixels]);
            put(field::CORNERS, &corners.map(|[lower, upper]| u32::from(lower as u16) | u32::from(upper as u16) << 16));
        }
        bytes
    }

    /// The map that some bytes hold, if they hold a valid one.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let wide = |index: usize| u64::from(word(index)) | u64::from(word(index + 1)) << 32;
        let &(element, flushes) = ELEMENTS.get(word(field::ELEMENT) as usize)?;
        let corners = std::array::from_fn(|axis| [0, 16].map(|shift| (word(field::CORNERS + axis) >> shift) as i16));
        let im2col = Some(Im2col { pixels: word(field::PIXELS), corners }).filter(|it| it.pixels != 0);
        let box_size = |axis| if axis > 0 && im2col.is_some() { 1 } else { word(field::BOX_SIZES + axis) };
        let map = Self {
            address: wide(field::ADDRESS),
            rank: (word(field::RANK) & !DRIVERS_BIT).checked_add(1).filter(|&rank| rank <= 5)?,
            element,
            flushes,
            sizes: std::array::from_fn(|axis| u64::from(word(field::SIZES + axis).wrapping_sub(1)) + 1),
            strides: std::array::from_fn(|axis| wide(field::STRIDES + 2 * axis)),
            box_sizes: std::array::from_fn(box_size),
            steps: std::array::from_fn(|axis| word(field::STEPS + axis)),
            swizzle: word(field::SWIZZLE),
            interleaved: word(field::INTERLEAVE) != 0,
            fills_nan: word(field::FILL) != 0,
            im2col,
        };
        let is_valid = |axis: usize| (1..=256).contains(&map.box_sizes[axis]) && (1..=8).contains(&map.steps[axis]);
        let is_whole_row = || (map.box_sizes[0] * element.bytes()).is_multiple_of(16);
        let has_images = im2col.is_none_or(|it| it.pixels <= 1024 && map.rank >= 3);
        ((0..map.rank as usize).all(is_valid) && has_images && is_whole_row() && map.swizzle <= 3).then_some(map)
    }
}
