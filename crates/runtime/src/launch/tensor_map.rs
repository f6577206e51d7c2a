//! Tensor maps. The device keeps a copy inside its map, so a map is checked when it is encoded.
//!
//! A map is opaque. One that is passed as an argument is recognised by its bytes, and its object must still be alive.

use std::sync::atomic::{AtomicBool, Ordering};

use capsan_capability::{Permissions, Violation};
use capsan_cuda_abi::*;
use capsan_events::{Check, Finding, Kind};
use parking_lot::RwLock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Arguments, Launch};
use crate::code::Loaded;
use crate::driver::{Status, real};
use crate::hook::Forward;
use crate::memory::{Found, Moment, Object, Side};
use crate::{faults, report};

const MAP_BYTES: usize = size_of::<CUtensorMap>();
const MAP_ALIGNMENT: usize = 64;
const MOST_DIMENSIONS: usize = 5;
/// How many maps are remembered. A map that has been forgotten is not checked for liveness.
const MOST_MAPS: usize = 1 << 16;

type Bytes = [u8; MAP_BYTES];

/// The memory that a map describes.
#[derive(Clone, Copy)]
struct Tensor {
    element_bits: u64,
    rank: usize,
    sizes: [u64; MOST_DIMENSIONS],
    /// In bytes, from the second dimension on.
    strides: [u64; MOST_DIMENSIONS],
}

static MAPS: RwLock<FxHashMap<Bytes, (Tensor, Option<Object>)>> = RwLock::new(FxHashMap::with_hasher(FxBuildHasher));
static ANY_MAPS: AtomicBool = AtomicBool::new(false);

hooks! { call, forward;
    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        tile: *const u32, steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| encoded(call.name, map, base, Tensor::read(kind, rank, sizes, strides), |sizes| {
        real().cuTensorMapEncodeTiled(map, kind, rank, base, sizes, strides, tile, steps, interleave, swizzle, promotion, fill)
    }));
    cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        lower: *const i32, upper: *const i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32,
        swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| encoded(call.name, map, base, Tensor::read(kind, rank, sizes, strides), |sizes| {
        real().cuTensorMapEncodeIm2col(
            map, kind, rank, base, sizes, strides, lower, upper, channels, pixels, steps, interleave, swizzle, promotion, fill,
        )
    }));
    cuTensorMapEncodeIm2colWide(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        lower: i32, upper: i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32, mode: u32,
        swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| encoded(call.name, map, base, Tensor::read(kind, rank, sizes, strides), |sizes| {
        real().cuTensorMapEncodeIm2colWide(
            map, kind, rank, base, sizes, strides, lower, upper, channels, pixels, steps, interleave, mode, swizzle,
            promotion, fill,
        )
    }));
    cuTensorMapReplaceAddress(map: *mut CUtensorMap, base: *mut c_void) => replace(call.name, map, base, forward);
}

/// The objects of the maps among a twin's arguments.
#[inline]
pub fn tensors_in<'a>(loaded: &Loaded, arguments: &'a Arguments) -> impl Iterator<Item = Object> + use<'a> {
    let parameters = if ANY_MAPS.load(Ordering::Relaxed) { &loaded.kernel.parameters[..] } else { &[] };
    let places = parameters
        .iter()
        .filter(|parameter| parameter.len() >= MAP_BYTES)
        .flat_map(|parameter| (parameter.start as usize..=parameter.end as usize - MAP_BYTES).step_by(MAP_ALIGNMENT));
    places.filter_map(|place| MAPS.read().get(arguments.bytes()[place..].first_chunk::<MAP_BYTES>()?)?.1.clone())
}

/// Reports a launch that is given a map of a freed object. The launch is left out.
pub fn report_freed_tensor(launch: &Launch, object: &Object) {
    let sites = launch.kernel.tables.map_or(&[][..], |(twin, _)| &twin.sites);
    let site = sites.iter().position(|site| site.instruction.contains(".tensor")).map_or(u32::MAX, |site| site as u32);
    faults::drain_all();
    report::folded((Check::Lifetime, launch.kernel.number, launch.stack), 0, || {
        let finding =
            Finding { object: Some(object.describe()), ..Finding::new(Kind::UseAfterFree, Some(Check::Lifetime)) };
        Finding { access: None, pointer: Some(object.base()), ..launch.at_site(site, finding) }
    });
}

impl Tensor {
    /// # Safety
    /// The driver has accepted these arguments.
    unsafe fn read(kind: u32, rank: u32, sizes: *const u64, strides: *const u64) -> Self {
        let element_bits = match kind {
            CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B | CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B => 4,
            CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B => 6,
            CU_TENSOR_MAP_DATA_TYPE_UINT8 => 8,
            CU_TENSOR_MAP_DATA_TYPE_UINT16 | CU_TENSOR_MAP_DATA_TYPE_FLOAT16 | CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => 16,
            CU_TENSOR_MAP_DATA_TYPE_UINT64 | CU_TENSOR_MAP_DATA_TYPE_INT64 | CU_TENSOR_MAP_DATA_TYPE_FLOAT64 => 64,
            _ => 32,
        };
        let rank = (rank as usize).clamp(1, MOST_DIMENSIONS);
        // SAFETY: there are `rank` sizes, and one stride fewer.
        unsafe {
            let sizes = std::array::from_fn(|index| if index < rank { *sizes.add(index) } else { 1 });
            let strides =
                std::array::from_fn(|index| if (1..rank).contains(&index) { *strides.add(index - 1) } else { 0 });
            Self { element_bits, rank, sizes, strides }
        }
    }

    fn bytes(&self) -> u64 {
        let row = self.sizes[0].saturating_mul(self.element_bits).div_ceil(8);
        let outer = std::iter::zip(self.sizes, self.strides)
            .map(|(size, stride)| size.saturating_sub(1).saturating_mul(stride));
        outer.fold(row, u64::saturating_add)
    }

    /// Cuts the outermost dimensions until it has at most `room` bytes.
    fn cut_to(mut self, room: u64) -> Self {
        for index in (1..self.rank).rev().filter(|&index| self.strides[index] > 0).collect::<Vec<_>>() {
            let excess = self.bytes().saturating_sub(room).div_ceil(self.strides[index]);
            self.sizes[index] = self.sizes[index].saturating_sub(excess).max(1);
        }
        self.sizes[0] = self.sizes[0].min(room.saturating_mul(8) / self.element_bits).max(1);
        self
    }
}

/// # Safety
/// The driver has just written `map`.
unsafe fn encoded(
    call: &'static str,
    map: *mut CUtensorMap,
    base: *mut c_void,
    tensor: Tensor,
    encode: impl FnOnce(*const u64) -> CUresult,
) {
    let side = Side::on_device(base as u64, tensor.bytes(), Permissions::NONE);
    let found = side.find();
    let violation = side.violation(&found);
    if let Some(violation) = violation {
        Side::on_device(base as u64, tensor.bytes(), Permissions::READ).report(violation, &found, Moment::now(call));
    }
    let object = if let Found::Object(object, _) = found { Some(object) } else { None };
    if let (Some(Violation::Bounds), Some(object)) = (violation, &object) {
        // The device drops what lies outside a map, so a smaller one stops the access.
        let _ = encode(tensor.cut_to(object.capability().end().saturating_sub(base as u64)).sizes.as_ptr());
    }
    let mut maps = MAPS.write();
    if maps.len() >= MOST_MAPS {
        maps.clear();
    }
    // SAFETY: the caller vouches for it.
    maps.insert(unsafe { map.cast::<Bytes>().read() }, (tensor, object));
    ANY_MAPS.store(true, Ordering::Relaxed);
}

/// # Safety
/// `map` is null or a map.
unsafe fn replace(call: &'static str, map: *mut CUtensorMap, base: *mut c_void, forward: impl Forward) -> Status {
    // SAFETY: the caller vouches for it.
    let known = unsafe { map.cast::<Bytes>().as_ref() }.and_then(|old| Some(MAPS.read().get(old)?.0));
    forward()?;
    if let Some(tensor) = known {
        // SAFETY: the driver has just written it.
        unsafe { encoded(call, map, base, tensor, |_| CUresult::NOT_SUPPORTED) };
    }
    Ok(())
}
