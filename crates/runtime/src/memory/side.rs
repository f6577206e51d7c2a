//! The memory at one end of a copy or fill, and the object that it is judged by.

use capsan_capability::{Demand, Permissions, Violation};
use capsan_cuda_abi::*;
use capsan_events::{Access, Warning};
use capsan_host::blocks::{self, Block};
use capsan_host::report;
use capsan_ledger::Origin;
use capsan_routines::Operand;

use super::query;
use crate::context::{Contexts, Found, Moment, Object, Use};

/// The memory at one end of a copy, or that a fill writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Side {
    /// The pointer that the program gave.
    pub pointer: u64,
    /// From there to the first byte.
    offset: u64,
    /// From the first byte to one past the last.
    size: u64,
    /// What is done to them.
    pub needs: Permissions,
    /// Whether the call says that it is device memory. If not, it may be any memory of the host's.
    on_device: bool,
    /// Whether it is used in stream order even if it is pageable, and so perhaps after the call has returned.
    pub is_deferred: bool,
    /// Whether it is sure to be used. A routine may leave an operand alone.
    pub is_sure: bool,
    /// The operand of a library's routine that it is.
    pub operand: Option<Operand>,
}

/// The side of a copy that is an array.
pub const NO_SIDE: Side = Side {
    pointer: 0,
    offset: 0,
    size: 0,
    needs: Permissions::NONE,
    on_device: true,
    is_deferred: false,
    is_sure: true,
    operand: None,
};

/// What a fill writes.
pub fn sides_of_fill(to: u64, element: usize, width: usize, pitch: usize, height: usize) -> [Side; 1] {
    let size = span([width.saturating_mul(element), height, 1], pitch, 0);
    [Side::word(to, size, Permissions::WRITE)]
}

/// The same for a fill node.
pub fn sides_of_fill_node(fill: &CUDA_MEMSET_NODE_PARAMS) -> [Side; 1] {
    sides_of_fill(fill.dst, fill.elementSize as usize, fill.width, fill.pitch, fill.height)
}

/// What a copy writes and reads, if it was given.
pub fn sides_of(copy: Option<CUDA_MEMCPY3D>) -> [Side; 2] {
    copy.as_ref().map_or([NO_SIDE; 2], sides_of_copy)
}

/// What a copy writes and reads.
pub fn sides_of_copy(copy: &CUDA_MEMCPY3D) -> [Side; 2] {
    let side = |kind, host: u64, device: u64, [x, y, z]: [usize; 3], pitch: usize, rows: usize, needs| {
        if kind == CU_MEMORYTYPE_ARRAY {
            return NO_SIDE;
        }
        Side {
            pointer: if kind == CU_MEMORYTYPE_HOST { host } else { device },
            offset: z.saturating_mul(rows).saturating_add(y).saturating_mul(pitch).saturating_add(x) as u64,
            size: span([copy.WidthInBytes, copy.Height, copy.Depth], pitch, rows),
            needs,
            on_device: kind == CU_MEMORYTYPE_DEVICE,
            ..NO_SIDE
        }
    };
    let (to, from) = ([copy.dstXInBytes, copy.dstY, copy.dstZ], [copy.srcXInBytes, copy.srcY, copy.srcZ]);
    [
        side(
            copy.dstMemoryType,
            copy.dstHost as u64,
            copy.dstDevice,
            to,
            copy.dstPitch,
            copy.dstHeight,
            Permissions::WRITE,
        ),
        side(
            copy.srcMemoryType,
            copy.srcHost as u64,
            copy.srcDevice,
            from,
            copy.srcPitch,
            copy.srcHeight,
            Permissions::READ,
        ),
    ]
}

impl Side {
    /// A word of device memory that a stream writes or waits for.
    pub fn word(pointer: u64, size: u64, needs: Permissions) -> Self {
        Self { pointer, size, needs, ..NO_SIDE }
    }

    /// The same, some bytes after its pointer.
    pub fn further(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// All that a routine touches of an operand, if that is anything.
    pub fn of_operand(operand: &Operand, needs: Permissions, is_sure: bool) -> Option<Self> {
        let extent = operand.extent().filter(|_| needs != Permissions::NONE)?;
        let (offset, size) = (extent.start as u64, extent.end.saturating_sub(extent.start).min(i64::MAX.into()) as u64);
        Some(Self {
            offset,
            is_sure,
            on_device: !operand.on_host,
            operand: Some(*operand),
            ..Self::word(operand.pointer, size, needs)
        })
    }

    /// The block of the host's heap that it starts in.
    pub fn host_block(&self, found: &Found) -> Option<Block> {
        (self.size > 0 && !self.on_device && matches!(found, Found::Foreign)).then(|| blocks::holding(self.start()))?
    }

    /// Whether it runs past the end of that.
    pub fn overruns(&self, block: Block) -> bool {
        self.size > ((block.base + block.size) as u64).saturating_sub(self.start()) && block.is_confirmed()
    }

    /// Whether it is sure to start in nobody's memory, given that its block was freed and no other is there.
    pub fn is_vacant(&self) -> bool {
        blocks::is_vacant(self.start() as usize)
    }

    /// The object that the side is judged by.
    pub fn find(&self, all: &Contexts) -> Found {
        if self.size == 0 {
            return Found::Foreign;
        }
        let found = all.ledger.find(self.pointer);
        let Found::Object(object, _) = &found else { return found };
        let origin = object.history().origin;
        // The host's own memory may lie next to what it has registered, or just before what it has pinned.
        if origin == Origin::Registered || (origin == Origin::Pinned && self.pointer < object.base()) {
            return Found::Foreign;
        }
        if let (Origin::Block { .. }, Some(violation)) = (origin, self.violation(&found)) {
            // A pool may clear or move all its memory at once.
            let is_whole = |outer: &Object| (outer.base(), outer.size()) == (self.start(), self.size);
            let mut outer = all.ledger.nest(self.pointer);
            outer.pop();
            let is_more = |outer: &Object| outer.size() > object.size() || violation == Violation::Lifetime;
            if let Some(pool) = outer.into_iter().find(|outer| is_whole(outer) && is_more(outer)) {
                if pool.size() == object.size() {
                    report::once(Warning::WholePoolCopy);
                }
                return Found::Object(pool, None);
            }
        }
        found
    }

    /// The predicate that the side fails.
    pub fn violation(&self, found: &Found) -> Option<Violation> {
        match found {
            Found::Object(object, _) => {
                object.capability().check(self.start(), Demand::bytes(self.size, self.needs)).err()
            }
            Found::Forgotten => Some(Violation::Lifetime),
            Found::Vacant => Some(Violation::Wild),
            Found::Foreign => None,
        }
    }

    /// The access that it makes.
    pub fn access(&self) -> Access {
        Access { needs: self.needs, size: self.size, address: Some(self.start()), align: 1 }
    }

    /// Its use of its object.
    pub fn use_of(&self, object: &Object, moment: Moment) -> Use {
        let start = self.start().wrapping_sub(object.base());
        Use::Certain(capsan_ledger::Access::Copy(moment, start..start.saturating_add(self.size), self.needs))
    }

    /// Whether it writes what may be a flag that the host polls.
    pub fn may_signal(&self, found: &Found) -> bool {
        let is_on_device = matches!(found, Found::Object(object, _) if !object.origin().is_host_visible());
        self.needs == Permissions::WRITE && (1..=8).contains(&self.size) && !is_on_device
    }

    fn start(&self) -> u64 {
        self.pointer.wrapping_add(self.offset)
    }

    /// Whether it names as device memory what the driver knows nothing of.
    pub fn is_wild(&self, found: &Found) -> bool {
        self.on_device
            && self.size > 0
            && matches!(found, Found::Foreign)
            && query::driver_range(self.pointer).is_none()
    }

    /// Whether it is the host's own memory, and not pinned.
    pub fn is_pageable(&self, all: &Contexts, found: &Found) -> bool {
        let is_unknown = || matches!(all.ledger.find_allocation(self.pointer), Found::Foreign);
        self.size > 0 && !self.on_device && matches!(found, Found::Foreign) && is_unknown()
    }

    /// Whether it may be memory that the host can reach.
    pub fn is_on_host(&self, found: &Found) -> bool {
        let is_device = |origin| !matches!(origin, Origin::Pinned | Origin::Managed);
        self.size > 0 && !self.on_device && !matches!(found, Found::Object(it, _) if is_device(it.history().origin))
    }
}

/// The bytes from the first to one past the last of a box. It is 0 for a box that the driver will refuse.
fn span([width, height, depth]: [usize; 3], pitch: usize, rows: usize) -> u64 {
    if width == 0 || height == 0 || depth == 0 || (height > 1 && pitch < width) {
        return 0;
    }
    (depth - 1).saturating_mul(rows).saturating_add(height - 1).saturating_mul(pitch).saturating_add(width) as u64
}
