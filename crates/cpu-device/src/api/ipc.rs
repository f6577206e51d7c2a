//! Sharing memory and events between processes. A handle names a file that its maker keeps open.

use super::event::create_event;
use crate::context::current;
use crate::event::Counters;
use crate::memory::{self, Allocation, Backing, Block, Grants, Kind, Region};
use crate::queue::Ticket;
use crate::state::state;
use crate::{Result, valid};
use capsan_cuda_abi::*;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

#[derive(Clone, Copy)]
#[repr(C)]
struct Handle {
    magic: u64,
    process: u64,
    descriptor: u64,
    /// Tells the file from a later one with the same descriptor.
    inode: u64,
    offset: u64,
    len: u64,
    unused: [u64; 2],
}

const MAGIC: u64 = u64::from_le_bytes(*b"cpu-ipc1");

/// A block moves when it is first shared, so that one time running work has to finish.
pub(super) fn share(block: &Block) -> Result<Arc<File>> {
    if !block.is_shared() {
        let state = state()?;
        let running: Vec<_> =
            state.contexts.iter().flat_map(|(handle, _)| state.outstanding(handle)).flatten().collect();
        drop(state);
        running.iter().for_each(Ticket::wait);
    }
    block.share()
}

impl Handle {
    fn new(block: &Block, offset: u64, len: u64) -> Result<Self> {
        let file = share(block)?;
        let inode = file.metadata().map_err(|_| CUresult::OPERATING_SYSTEM)?.ino();
        let (process, descriptor) = (std::process::id().into(), file.as_raw_fd() as u64);
        Ok(Self { magic: MAGIC, process, descriptor, inode, offset, len, unused: [0; 2] })
    }

    /// A process cannot open its own handle.
    fn open(bytes: [u8; 64]) -> Result<(Self, Block)> {
        // SAFETY: any 64 bytes are a valid handle.
        let handle: Self = unsafe { std::mem::transmute(bytes) };
        valid(handle.magic == MAGIC)?;
        if handle.process == u64::from(std::process::id()) {
            return Err(CUresult::INVALID_CONTEXT);
        }
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let same = std::fs::metadata(&path).is_ok_and(|file| file.ino() == handle.inode);
        let file = same.then(|| File::options().read(true).write(true).open(&path).ok()).flatten();
        let block = Block::import(file.ok_or(CUresult::INVALID_HANDLE)?)?;
        valid(handle.offset.saturating_add(handle.len) <= block.len).map(|()| (handle, block))
    }
}

/// This fails on memory that the program mapped itself, and on memory from a pool.
pub fn cuIpcGetMemHandle(handle: Ptr<CUipcMemHandle>, address: CUdeviceptr) -> Result {
    current()?;
    let found = memory::find(address).filter(|(_, found)| found.kind == Kind::Device);
    let (start, description) = found.ok_or(CUresult::INVALID_VALUE)?;
    let (block, offset) = memory::block_at(start).ok_or(CUresult::INVALID_VALUE)?;
    handle.cast().write(Handle::new(&block, offset, description.len)?)
}

pub fn cuIpcOpenMemHandle_v2(address: Ptr<CUdeviceptr>, handle: CUipcMemHandle, flags: u32) -> Result {
    let context = current()?;
    valid(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && !address.is_null())?;
    let (handle, block) = Handle::open(handle.reserved)?;
    let region = Region::imported(block, Grants::everyone(true))?;
    let start = region.start + handle.offset;
    let allocation = Allocation::new(Kind::Imported, handle.len, &context);
    memory::insert(start, Allocation { backing: Backing::Region(region), ..allocation });
    address.write(start)
}

pub use cuIpcOpenMemHandle_v2 as cuIpcOpenMemHandle;

pub fn cuIpcCloseMemHandle(address: CUdeviceptr) -> Result {
    super::memory::free(address, |kind| kind == Kind::Imported, CUresult::INVALID_VALUE)
}

pub fn cuIpcGetEventHandle(handle: Ptr<CUipcEventHandle>, event: CUevent) -> Result {
    let Counters(block) = state()?.events.get(event)?.counters.clone().ok_or(CUresult::INVALID_HANDLE)?;
    handle.cast().write(Handle::new(&block, 0, block.len)?)
}

pub fn cuIpcOpenEventHandle(event: Ptr<CUevent>, handle: CUipcEventHandle) -> Result {
    let (_, block) = Handle::open(handle.reserved)?;
    create_event(event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, Some(block))
}
