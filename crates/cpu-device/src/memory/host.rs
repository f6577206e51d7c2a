//! What the operating system gives: address ranges with no access, and the bytes behind device memory.

use super::ranges::FreeRanges;
use super::{HOST_PAGE, PAGE};
use crate::{Result, lock};
use capsan_cuda_abi::CUresult;
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

const ANONYMOUS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// # Safety
/// With `MAP_FIXED`, the caller owns the range.
unsafe fn map(address: u64, len: u64, protection: i32, flags: i32, file: i32) -> Result<u64> {
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let mapped = unsafe { libc::mmap(address as *mut _, len as usize, protection, flags, file, 0) };
    if mapped == libc::MAP_FAILED { Err(CUresult::OUT_OF_MEMORY) } else { Ok(mapped as u64) }
}

/// # Safety
/// The caller owns the range, and nothing uses it.
pub unsafe fn unmap(address: u64, len: u64) {
    // SAFETY: passed on.
    unsafe { libc::munmap(address as *mut _, len as usize) };
}

/// Reserves addresses, at `hint` if that is free and otherwise anywhere.
pub fn reserve(hint: u64, len: u64, alignment: u64) -> Result<u64> {
    if hint != 0 && hint.is_multiple_of(alignment) {
        // SAFETY: nothing is replaced.
        if let Ok(start) = unsafe { map(hint, len, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1) } {
            return Ok(start);
        }
    }
    let padded = len.checked_add(alignment).ok_or(CUresult::OUT_OF_MEMORY)?;
    // SAFETY: nothing is replaced, and the two ends that are cut off were mapped just now.
    unsafe {
        let mapped = map(0, padded, PROT_NONE, ANONYMOUS, -1)?;
        let start = mapped.next_multiple_of(alignment);
        unmap(mapped, start - mapped);
        unmap(start + len, mapped + padded - (start + len));
        Ok(start)
    }
}

/// Keeps everything else away from the generic addresses of shared and local memory.
pub fn reserve_windows() {
    let windows = capsan_cpu_exec::GENERIC_WINDOWS;
    // SAFETY: nothing is replaced.
    let _ = unsafe { map(windows.start, windows.end - windows.start, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1) };
}

/// Whether every page of a range is part of the process.
pub fn is_host_mapped(start: u64, len: u64) -> bool {
    // SAFETY: `sysconf` has no preconditions, and an asynchronous `msync` changes nothing.
    unsafe {
        let slack = start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        libc::msync((start - slack) as *mut _, len.saturating_add(slack) as usize, libc::MS_ASYNC) == 0
    }
}

/// Addresses that the driver keeps for its own allocations. They never go back to the operating system, so a freed
/// device address cannot turn into host memory.
pub struct Arena {
    hint: u64,
    free: Mutex<FreeRanges>,
    reserved: Mutex<Vec<(u64, u64)>>,
}

pub static GENERAL: Arena = Arena::new(0);
pub static KERNEL_HEAP: Arena = Arena::new(0x2_0000_0000);
pub static POOLS: Arena = Arena::new(0x3_0200_0000);

/// A whole number of pages from an arena.
pub struct Span {
    arena: &'static Arena,
    pub start: u64,
    len: u64,
}

impl Arena {
    const GROWTH: u64 = 4 << 30;

    const fn new(hint: u64) -> Self {
        Self { hint, free: Mutex::new(FreeRanges::new()), reserved: Mutex::new(Vec::new()) }
    }

    pub fn take(&'static self, len: u64) -> Result<Span> {
        let mut free = lock(&self.free);
        loop {
            if let Some(start) = free.take(len) {
                return Ok(Span { arena: self, start, len });
            }
            let growth = len.max(Self::GROWTH);
            let start = reserve(self.hint, growth, PAGE)?;
            lock(&self.reserved).push((start, growth));
            free.give(start, growth, u64::MAX);
        }
    }

    pub fn any_holds(address: u64) -> bool {
        [&GENERAL, &KERNEL_HEAP, &POOLS]
            .iter()
            .any(|arena| lock(&arena.reserved).iter().any(|(start, len)| address.wrapping_sub(*start) < *len))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        lock(&self.arena.free).give(self.start, self.len, u64::MAX);
    }
}

/// Host memory that holds device memory's bytes. Pages that nothing has written cost nothing.
pub struct Block {
    start: u64,
    pub len: u64,
    origin: Origin,
    /// Present once another process may have the block. Until then it uses no file descriptor.
    file: Mutex<Option<Arc<File>>>,
}

enum Origin {
    Hidden,
    /// At its own device address.
    Visible(#[allow(dead_code)] Span),
    /// The program's own memory.
    Registered,
}

impl Block {
    pub fn hidden(len: u64) -> Result<Self> {
        // SAFETY: nothing is replaced.
        let start = unsafe { map(0, len, PROT_READ | PROT_WRITE, ANONYMOUS, -1)? };
        Ok(Self { start, len, origin: Origin::Hidden, file: Mutex::default() })
    }

    pub fn visible(len: u64) -> Result<Self> {
        let span = GENERAL.take(len)?;
        // Unlike device memory this has no limit of its own, so the kernel's accounting is left to refuse a wild size.
        // SAFETY: the span is ours.
        let start =
            unsafe { map(span.start, len, PROT_READ | PROT_WRITE, (ANONYMOUS & !MAP_NORESERVE) | MAP_FIXED, -1)? };
        Ok(Self { start, len, origin: Origin::Visible(span), file: Mutex::default() })
    }

    pub fn registered(start: u64, len: u64) -> Self {
        Self { start, len, origin: Origin::Registered, file: Mutex::default() }
    }

    /// The block that another process shared as `file`.
    pub fn import(file: File) -> Result<Self> {
        let len = file.metadata().map_err(|_| CUresult::INVALID_VALUE)?.len();
        // SAFETY: nothing is replaced.
        let start = unsafe { map(0, len, PROT_READ | PROT_WRITE, MAP_SHARED, file.as_raw_fd()) };
        let file = Mutex::new(Some(Arc::new(file)));
        Ok(Self { start: start.map_err(|_| CUresult::INVALID_VALUE)?, len, origin: Origin::Hidden, file })
    }

    pub fn host(&self) -> *mut u8 {
        self.start as *mut u8
    }

    pub fn is_registered(&self) -> bool {
        matches!(self.origin, Origin::Registered)
    }

    pub fn is_shared(&self) -> bool {
        lock(&self.file).is_some()
    }

    /// Moves the bytes into a file that other processes can map. Nothing may write to the block meanwhile.
    pub fn share(&self) -> Result<Arc<File>> {
        let mut slot = lock(&self.file);
        if let Some(file) = &*slot {
            return Ok(file.clone());
        }
        let file = self.copy_to_file().map_err(|_| CUresult::OPERATING_SYSTEM)?;
        // SAFETY: the range is this block's, and its contents stay the same.
        unsafe { map(self.start, self.len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.as_raw_fd())? };
        Ok(slot.insert(Arc::new(file)).clone())
    }

    fn copy_to_file(&self) -> std::io::Result<File> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"capsan-device-memory".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(std::io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and the block is `len` readable bytes.
        let (file, bytes) =
            unsafe { (File::from_raw_fd(descriptor), std::slice::from_raw_parts(self.host(), self.len as usize)) };
        file.set_len(self.len)?;
        for (page, offset) in bytes.chunks(HOST_PAGE as usize).zip((0..).step_by(HOST_PAGE as usize)) {
            if page != [0; HOST_PAGE as usize] {
                file.write_all_at(page, offset)?;
            }
        }
        Ok(file)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the range is this block's, and everything that used it held a reference to the block.
        unsafe {
            match self.origin {
                Origin::Hidden => unmap(self.start, self.len),
                Origin::Visible(_) => drop(map(self.start, self.len, PROT_NONE, ANONYMOUS | MAP_FIXED, -1)),
                Origin::Registered => {}
            }
        }
    }
}
