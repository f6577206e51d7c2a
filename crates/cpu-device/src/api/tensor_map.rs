//! Encoding tensor maps, within the limits that `cuda.h` lists.

use crate::context::current;
use crate::{Result, lacks, valid};
use capsan_cpu_exec::{Im2col, TensorMap};
use capsan_cuda_abi::*;
use capsan_ptx::Type;

/// By `CU_TENSOR_MAP_DATA_TYPE_*`, each with whether it flushes subnormal numbers.
const ELEMENTS: [(Type, bool); 13] = [
    (Type::U8, false),
    (Type::U16, false),
    (Type::U32, false),
    (Type::S32, false),
    (Type::U64, false),
    (Type::S64, false),
    (Type::F16, false),
    (Type::F32, false),
    (Type::F64, false),
    (Type::Bf16, false),
    (Type::F32, true),
    (Type::Tf32, false),
    (Type::Tf32, true),
];

pub fn cuTensorMapEncodeTiled(
    out: Ptr<CUtensorMap>,
    data_type: u32,
    rank: u32,
    address: Ptr<c_void>,
    sizes: Ptr<u64>,
    strides: Ptr<u64>,
    box_sizes: Ptr<u32>,
    steps: Ptr<u32>,
    interleave: u32,
    swizzle: u32,
    promotion: u32,
    fill: u32,
) -> Result {
    current().and(valid(rank <= 5))?;
    let (shape, layout) = ([sizes, strides], [interleave, swizzle, promotion, fill]);
    write(out, tiled(data_type, rank, address, shape, box_sizes.slice(rank as usize)?, steps, layout)?)
}

pub fn cuTensorMapEncodeIm2col(
    out: Ptr<CUtensorMap>,
    data_type: u32,
    rank: u32,
    address: Ptr<c_void>,
    sizes: Ptr<u64>,
    strides: Ptr<u64>,
    lower: Ptr<i32>,
    upper: Ptr<i32>,
    channels: u32,
    pixels: u32,
    steps: Ptr<u32>,
    interleave: u32,
    swizzle: u32,
    promotion: u32,
    fill: u32,
) -> Result {
    current().and(valid((3..=5).contains(&rank) && (1..=1024).contains(&pixels)))?;
    let (shape, layout) = ([sizes, strides], [interleave, swizzle, promotion, fill]);
    let map = tiled(data_type, rank, address, shape, &[channels, 1, 1, 1, 1], steps, layout)?;
    if !map.interleaved && map.steps[rank as usize - 1] != 1 {
        return lacks("an im2col tensor map with a step between its images");
    }
    // The corners along all the dimensions of an image share 16 bits.
    let (axes, mut corners) = (rank as usize - 2, [[0; 2]; 3]);
    let limit = 1 << (16 / axes - 1);
    for (axis, (&lower, &upper)) in std::iter::zip(lower.slice(axes)?, upper.slice(axes)?).enumerate() {
        valid([lower, upper].iter().all(|corner| (-limit..limit).contains(corner)))?;
        valid(map.interleaved || i64::from(lower) < map.sizes[axis + 1] as i64 + i64::from(upper))?;
        corners[axis] = [lower as i16, upper as i16];
    }
    write(out, TensorMap { im2col: Some(Im2col { pixels, corners }), ..map })
}

fn write(out: Ptr<CUtensorMap>, map: TensorMap) -> Result {
    valid(out.address().is_multiple_of(64))?;
    out.cast().write(map.encode())
}

fn tiled(
    data_type: u32,
    rank: u32,
    address: Ptr<c_void>,
    [sizes, strides]: [Ptr<u64>; 2],
    box_sizes: &[u32],
    steps: Ptr<u32>,
    [interleave, swizzle, promotion, fill]: [u32; 4],
) -> Result<TensorMap> {
    let Some(&(element, flushes)) = ELEMENTS.get(data_type as usize).filter(|_| swizzle <= 3) else {
        return lacks("a tensor map with packed elements or a swizzle of Blackwell's");
    };
    let (axes, interleaved, fills_nan) = (rank as usize, interleave != 0, fill != 0);
    valid((if interleaved { 3 } else { 1 }..=5).contains(&rank) && interleave <= 2 && promotion <= 3 && fill <= 1)?;
    let (sizes, strides) = (sizes.slice(axes)?, strides.slice(axes - 1)?);
    let steps = steps.slice(axes)?;

    let alignment = if interleave == 2 { 32 } else { 16 };
    valid(address.address().is_multiple_of(alignment))?;
    valid(sizes.iter().all(|size| (1..=1 << 32).contains(size)))?;
    valid(strides.iter().all(|stride| stride.is_multiple_of(alignment) && *stride < 1 << 40))?;
    valid(box_sizes.iter().all(|size| (1..=256).contains(size)) && steps.iter().all(|step| (1..=8).contains(step)))?;
    let row = box_sizes[0] * element.bytes();
    valid(interleaved || (row.is_multiple_of(16) && (swizzle == 0 || row <= 16 << swizzle)))?;
    valid(!(fills_nan && element.is_integer()))?;

    Ok(TensorMap {
        address: address.address(),
        rank,
        element,
        flushes,
        sizes: padded(sizes, 1),
        strides: padded(strides, 0),
        box_sizes: padded(box_sizes, 1),
        steps: padded(steps, 1),
        swizzle,
        interleaved,
        fills_nan,
        im2col: None,
    })
}

pub fn cuTensorMapReplaceAddress(out: Ptr<CUtensorMap>, address: Ptr<c_void>) -> Result {
    current()?;
    valid(address.address().is_multiple_of(16))?;
    let map = TensorMap::decode(&out.cast().read()?).ok_or(CUresult::INVALID_VALUE)?;
    out.cast().write(TensorMap { address: address.address(), ..map }.encode())
}

fn padded<T: Copy, const N: usize>(values: &[T], padding: T) -> [T; N] {
    std::array::from_fn(|index| values.get(index).copied().unwrap_or(padding))
}
