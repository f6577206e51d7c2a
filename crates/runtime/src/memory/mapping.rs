//! Memory that the program maps, registers or imports by itself. Pieces that touch are one object.

use std::collections::BTreeMap;
use std::ops::Range as Span;
use std::sync::Arc;

use capsan_capability::{Capability, Permissions};
use capsan_cuda_abi::*;
use parking_lot::Mutex;

use super::object::{History, Moment, Object, Origin, Range};
use super::table::{self, Edit, Found};
use super::{publish, query};
use crate::context::Context;
use crate::driver::Status;
use crate::heap;
use crate::hook::Forward;

struct Piece {
    end: u64,
    origin: Origin,
    context: CUcontext,
    made: Moment,
    /// What each location may do. The object permits what any of them may.
    access: BTreeMap<(u32, i32), Permissions>,
}

struct Mappings {
    /// The end of each reservation, by its start.
    reservations: BTreeMap<u64, u64>,
    pieces: BTreeMap<u64, Piece>,
    /// How often each imported allocation has been opened.
    imports: BTreeMap<u64, u32>,
}

static MAPPINGS: Mutex<Mappings> =
    Mutex::new(Mappings { reservations: BTreeMap::new(), pieces: BTreeMap::new(), imports: BTreeMap::new() });

hooks! { call, forward;
    cuMemAddressReserve(pointer: *mut u64, size: usize, alignment: usize, hint: u64, flags: u64)
        => forward().map(|()| _ = MAPPINGS.lock().reservations.insert(*pointer, *pointer + size as u64));
    cuMemAddressFree(pointer: u64, size: usize) => unreserve(span(pointer, size), forward);
    cuMemMap(pointer: u64, size: usize, offset: usize, handle: u64, flags: u64)
        => forward().map(|()| add(call.name, span(pointer, size), Origin::Mapped, Permissions::NONE));
    cuMemUnmap(pointer: u64, size: usize) => remove(call.name, pointer, Some(size), forward);
    cuMemSetAccess(pointer: u64, size: usize, access: *const CUmemAccessDesc, count: usize)
        => forward().map(|()| set_access(call.name, span(pointer, size), (0..count).map(|index| *access.add(index))));

    cuMemHostRegister(pointer: *mut c_void, size: usize, flags: u32)
        => forward().map(|()| register(call.name, span(pointer as u64, size), flags));
    cuMemHostRegister_v2(pointer: *mut c_void, size: usize, flags: u32)
        => forward().map(|()| register(call.name, span(pointer as u64, size), flags));
    cuMemHostUnregister(pointer: *mut c_void) => remove(call.name, pointer as u64, None, forward);

    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, pointer: u64) => export(handle.as_mut(), pointer, forward);
    cuIpcOpenMemHandle(pointer: *mut u64, handle: CUipcMemHandle, flags: u32) => open(call.name, pointer, &handle, forward);
    cuIpcOpenMemHandle_v2(pointer: *mut u64, handle: CUipcMemHandle, flags: u32) => open(call.name, pointer, &handle, forward);
    cuIpcCloseMemHandle(pointer: u64) => close(call.name, pointer, forward);
}

/// Forgets what was registered in a context that is gone.
pub fn context_ended(context: &Context) {
    MAPPINGS.lock().pieces.retain(|_, piece| piece.context != context.handle);
}

fn span(start: u64, size: usize) -> Span<u64> {
    start..start.saturating_add(size as u64)
}

fn unreserve(span: Span<u64>, forward: impl Forward) -> Status {
    let mut mappings = MAPPINGS.lock();
    forward()?;
    mappings.reservations.remove(&span.start);
    table::edit().take(span.start, span.end);
    Ok(())
}

fn register(call: &'static str, span: Span<u64>, flags: u32) {
    let is_read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY != 0;
    add(call, span, Origin::Registered, if is_read_only { Permissions::READ } else { Permissions::ALL });
}

fn add(call: &'static str, span: Span<u64>, origin: Origin, permissions: Permissions) {
    // Mappings belong to no context.
    let context = query!(cuCtxGetCurrent()).ok().filter(|_| origin == Origin::Registered).unwrap_or_default();
    let (made, access) = (Moment::now(call), BTreeMap::from([((0, 0), permissions)]));
    let mut mappings = MAPPINGS.lock();
    mappings.pieces.insert(span.start, Piece { end: span.end, origin, context, made, access });
    mappings.rebuild(&mut table::edit(), span, made);
    publish::after_allocation();
}

fn remove(call: &'static str, start: u64, size: Option<usize>, forward: impl Forward) -> Status {
    let mut mappings = MAPPINGS.lock();
    forward()?;
    let removed: Vec<_> = mappings.pieces.extract_if(span(start, size.unwrap_or(1)), |_, _| true).collect();
    let (Some((start, first)), Some((_, last))) = (removed.first(), removed.last()) else { return Ok(()) };
    let (moment, mut edit) = (Moment::now(call), table::edit());
    mappings.rebuild(&mut edit, *start..last.end, moment);
    // Memory that is no longer registered is still the host's to use.
    if first.origin == Origin::Mapped {
        let history = History::new(first.origin, first.context, first.made);
        let unmapped = Range::new(Capability::new(*start, last.end - start, Permissions::NONE), 0, history);
        edit.end(&Object::Range(Arc::clone(&unmapped)), moment);
        edit.insert(&unmapped);
    }
    Ok(())
}

fn set_access(call: &'static str, span: Span<u64>, changes: impl Iterator<Item = CUmemAccessDesc>) {
    let mut mappings = MAPPINGS.lock();
    for CUmemAccessDesc { location, flags } in changes {
        let permissions = match flags {
            CU_MEM_ACCESS_FLAGS_PROT_NONE => Permissions::NONE,
            CU_MEM_ACCESS_FLAGS_PROT_READ => Permissions::READ,
            _ => Permissions::ALL,
        };
        for (_, piece) in mappings.pieces.range_mut(span.clone()) {
            piece.access.insert((location.type_, location.id), permissions);
        }
    }
    mappings.rebuild(&mut table::edit(), span, Moment::now(call));
    publish::after_allocation();
}

impl Mappings {
    /// Replaces the objects that touch `changed`. The blocks in them move to the new ones, or end with their memory.
    fn rebuild(&self, edit: &mut Edit, changed: Span<u64>, moment: Moment) {
        let joins =
            |seam: u64| !self.reservations.contains_key(&seam) && !self.reservations.values().any(|&end| end == seam);
        let Span { mut start, mut end } = changed;
        while let Some((&base, _)) =
            self.pieces.range(..start).next_back().filter(|(_, piece)| piece.end == start && joins(start))
        {
            start = base;
        }
        while let Some(piece) = self.pieces.get(&end).filter(|_| joins(end)) {
            end = piece.end;
        }

        let mut blocks = Vec::new();
        for old in edit.take(start, end) {
            edit.linger(old.capability());
            old.forget();
            blocks.extend(
                old.history.parts().map(|parts| std::mem::take(&mut *parts.write())).unwrap_or_default().into_values(),
            );
        }
        let pieces: Vec<_> = self.pieces.range(start..end).collect();
        for run in pieces.chunk_by(|(_, lower), (base, _)| lower.end == **base && joins(lower.end)) {
            let ((&base, first), (_, last)) = (run[0], run[run.len() - 1]);
            let permissions = run
                .iter()
                .flat_map(|(_, piece)| piece.access.values())
                .fold(Permissions::NONE, |all, &some| all | some);
            let capability = Capability::new(base, last.end - base, permissions);
            let history = History::new(first.origin, first.context, first.made);
            let inside = blocks.extract_if(.., |block| capability.covers(block.base, block.capability().length()));
            history.rare().parts.write().extend(inside.map(|block| (block.base, block)));
            edit.insert(&Range::new(capability, 0, history));
        }
        blocks.into_iter().for_each(|block| edit.end(&Object::Range(block), moment));
    }
}

fn export(handle: Option<&mut CUipcMemHandle>, pointer: u64, forward: impl Forward) -> Status {
    match (table::find_allocation(pointer), super::heap(), handle) {
        (Found::Object(object, _), ..) if !object.is_live() => Err(CUresult::INVALID_VALUE),
        (Found::Object(Object::Heap(allocation), _), Some(heap), Some(handle)) => {
            if allocation.payload.origin != Origin::Plain {
                return Err(CUresult::INVALID_VALUE);
            }
            heap::ipc_export(heap, &allocation).map(|exported| *handle = exported)
        }
        _ => forward(),
    }
}

/// # Safety
/// `pointer` is null or may be written.
unsafe fn open(call: &'static str, pointer: *mut u64, handle: &CUipcMemHandle, forward: impl Forward) -> Status {
    if pointer.is_null() {
        return forward();
    }
    let (base, size) = match heap::ipc_open(handle) {
        // SAFETY: the caller vouches for it.
        Some(opened) => opened.inspect(|&(base, _)| unsafe { *pointer = base })?,
        // SAFETY: the driver has just written there.
        None => match forward().map(|()| query::driver_range(unsafe { *pointer }))? {
            Some(range) => (range.base, range.length()),
            None => return Ok(()),
        },
    };
    let mut mappings = MAPPINGS.lock();
    let count = mappings.imports.entry(base).or_default();
    *count += 1;
    if *count == 1 {
        let history = History::new(Origin::Imported, query!(cuCtxGetCurrent())?, Moment::now(call));
        table::edit().insert(&Range::new(Capability::new(base, size, Permissions::ALL), 0, history));
        publish::after_allocation();
    }
    Ok(())
}

fn close(call: &'static str, pointer: u64, forward: impl Forward) -> Status {
    let found = table::find_allocation(pointer);
    if let Found::Object(object, _) = &found {
        // Kernels may still be using it, and the driver would wait for them too.
        let _ = super::wait_for_users(object);
    }
    let mut mappings = MAPPINGS.lock();
    heap::ipc_close(pointer).map_or_else(forward, |closed| closed.map(drop))?;
    if let Found::Object(object @ Object::Range(range), _) = &found
        && let Some(count) = mappings.imports.get_mut(&range.base)
    {
        *count -= 1;
        if *count == 0 {
            mappings.imports.remove(&range.base);
            table::kill(object, Moment::now(call));
            table::edit().remove(range);
        }
    }
    Ok(())
}
