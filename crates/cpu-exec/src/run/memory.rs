//! From an address in any space to host memory.
//!
//! Other threads may access global memory while a worker does, as other multiprocessors would. Every such access is
//! therefore through a raw pointer, and each lane's naturally aligned part of it is a single instruction.

use std::collections::BTreeMap;

use super::cluster::Warp;
use super::context::Context;
use crate::code::{Ip, Op, PLANE_BYTES};
use crate::layout::{GENERIC_WINDOWS, LOCAL_END, LOCAL_START, LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW};
use crate::{Device, FaultKind, Mapping};

/// How an address is to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// By its value.
    Generic,
    /// As a device address. Constants live there too.
    Global,
    /// As an address in the shared memory of the cluster.
    Shared,
    /// As an address on the thread's stack.
    Local,
    /// As the address of a kernel's or a device function's parameter.
    Param,
}

impl Window {
    /// The inverse of `as u16`.
    #[inline(always)]
    pub fn from_form(form: u16) -> Self {
        match form {
            0 => Self::Generic,
            1 => Self::Global,
            2 => Self::Shared,
            3 => Self::Local,
            _ => Self::Param,
        }
    }

    /// Whether addresses have 64 bits. In the other windows any upper bits are ignored.
    #[inline(always)]
    pub fn is_wide(self) -> bool {
        matches!(self, Self::Generic | Self::Global)
    }
}

/// The kind of an access.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// How to read the address.
    pub window: Window,
    /// Bytes.
    pub size: u32,
    /// A power of two.
    pub alignment: u32,
    /// Whether it stores.
    pub writes: bool,
}

impl Access {
    /// A load that must be aligned to its size.
    #[inline(always)]
    pub fn read(window: Window, size: u32) -> Self {
        Self { window, size, alignment: size, writes: false }
    }

    /// A store that must be aligned to its size.
    #[inline(always)]
    pub fn write(window: Window, size: u32) -> Self {
        Self { window, size, alignment: size, writes: true }
    }
}

/// The host memory around one address.
#[derive(Clone, Copy)]
pub struct Reach {
    /// Where the address is. On the stack, this is where it is for lane 0.
    pub host: *mut u8,
    /// How many bytes before it belong to the same range.
    pub below: u64,
    /// How many bytes of the range start at it.
    pub above: u64,
    /// The window that a generic address turned out to be in.
    pub window: Window,
}

#[derive(Clone, Copy)]
struct Region {
    start: u64,
    len: u64,
    host: *mut u8,
    writable: bool,
}

/// A worker's cache of the device's mappings.
pub struct Translations {
    epoch: u64,
    /// The last region that each instruction used, roughly.
    sites: [Region; Self::SITES],
    mappings: BTreeMap<u64, Mapping>,
}

impl Default for Translations {
    fn default() -> Self {
        let nowhere = Region { start: 0, len: 0, host: std::ptr::null_mut(), writable: false };
        Self { epoch: 0, sites: [nowhere; Self::SITES], mappings: BTreeMap::new() }
    }
}

impl Translations {
    const SITES: usize = 64;

    /// Forgets everything if the device's mappings have changed.
    pub fn refresh(&mut self, epoch: u64) {
        if epoch != self.epoch && !self.mappings.is_empty() {
            *self = Self::default();
        }
        self.epoch = epoch;
    }

    #[inline(always)]
    fn site(ip: Ip) -> usize {
        ip.addr() / align_of::<Op>() % Self::SITES
    }

    #[inline(never)]
    fn fill(&mut self, device: &dyn Device, site: usize, address: u64) -> Option<()> {
        let holds = |mapping: &Mapping| address.wrapping_sub(mapping.start) < mapping.len;
        let mapping = match self.mappings.range(..=address).next_back().filter(|(_, mapping)| holds(mapping)) {
            Some((_, mapping)) => mapping,
            None => {
                let mapping = device.translate(address).filter(holds)?;
                if self.mappings.remove(&mapping.start).is_some() {
                    // The range has grown, and nothing keeps its old memory alive now.
                    self.sites = Self::default().sites;
                }
                self.mappings.entry(mapping.start).or_insert(mapping)
            }
        };
        self.sites[site] =
            Region { start: mapping.start, len: mapping.len, host: mapping.host, writable: mapping.writable };
        Some(())
    }
}

impl Context<'_> {
    /// The range that holds an address, if the operation at `ip` may use it.
    #[inline(always)]
    pub fn reach(&mut self, ip: Ip, window: Window, address: u64, writes: bool) -> Option<Reach> {
        let reach = self.cached_reach(ip, window, address, writes);
        if reach.is_some() || !window.is_wide() {
            return reach;
        }
        // On a GPU the kernel's parameters are in global memory too.
        if address.wrapping_sub(LOCAL_WINDOW) < LOCAL_START.into() {
            return self.cached_reach(ip, Window::Param, address - LOCAL_WINDOW, writes);
        }
        self.worker.translations.fill(self.grid.device, Translations::site(ip), address)?;
        self.cached_reach(ip, Window::Global, address, writes)
    }

    /// The same, but in global memory only if the operation has just used that range.
    #[inline(always)]
    pub fn cached_reach(&mut self, ip: Ip, mut window: Window, mut address: u64, writes: bool) -> Option<Reach> {
        if window == Window::Generic {
            (window, address) = match address {
                _ if !GENERIC_WINDOWS.contains(&address) => (Window::Global, address),
                LOCAL_WINDOW.. => (Window::Param, address - LOCAL_WINDOW),
                _ => (Window::Shared, address - SHARED_WINDOW),
            };
        }
        let within = |host: *mut u8, len: u64, offset: u64| {
            let above = len.checked_sub(offset).filter(|&above| above > 0)?;
            Some(Reach { host: host.wrapping_add(offset as usize), below: offset, above, window })
        };
        let short = address as u32;
        match window {
            Window::Generic | Window::Global => {
                let region = &self.worker.translations.sites[Translations::site(ip)];
                within(region.host, region.len, address.wrapping_sub(region.start))
                    .filter(|_| region.writable || !writes)
            }
            Window::Shared => {
                let block = self.blocks.get_mut((short >> RANK_SHIFT) as usize)?;
                within(
                    block.shared.as_mut_ptr().cast(),
                    self.grid.shared_end.into(),
                    (short % (1 << RANK_SHIFT)).into(),
                )
            }
            Window::Param if short < LOCAL_START => {
                let space = &self.grid.parameters[..];
                within(space.as_ptr().cast_mut().cast(), size_of_val(space) as u64, short.into()).filter(|_| !writes)
            }
            Window::Local | Window::Param => (self.warp.stack_bottom..LOCAL_END).contains(&short).then(|| {
                let row = self.warp.stack.as_mut_ptr().wrapping_add(Warp::stack_row(short));
                Reach {
                    host: row.cast::<u8>().wrapping_add(short as usize % 4),
                    below: (short - self.warp.stack_bottom).into(),
                    above: (LOCAL_END - short).into(),
                    window: Window::Local,
                }
            }),
        }
    }

    /// Checks one lane's access, and finds its first byte.
    #[inline]
    pub fn locate(&mut self, ip: Ip, access: Access, address: u64, lane: usize) -> Result<Reach, FaultKind> {
        if address & u64::from(access.alignment - 1) != 0 {
            return Err(FaultKind::Misaligned(address));
        }
        let reach = self.reach(ip, access.window, address, access.writes);
        let mut reach = reach.ok_or(FaultKind::IllegalAddress(address))?;
        if reach.above < access.size.into() {
            return Err(FaultKind::IllegalAddress(address + reach.above));
        }
        if reach.window == Window::Local {
            reach.host = reach.host.wrapping_add(lane * 4);
        }
        Ok(reach)
    }

    /// Reads bytes, which may span mappings, for one lane. The address must be a multiple of `alignment`.
    pub fn read_bytes(&mut self, at: Location, alignment: u32, bytes: &mut [u8]) -> Result<(), FaultKind> {
        self.for_each_run(at, alignment, bytes.len(), false, |host, range| {
            // SAFETY: the run is mapped, and the buffer is not device memory.
            unsafe { host.copy_to_nonoverlapping(bytes[range.clone()].as_mut_ptr(), range.len()) }
        })
    }

    /// Writes bytes, which may span mappings, for one lane. The address must be a multiple of `alignment`.
    pub fn write_bytes(&mut self, at: Location, alignment: u32, bytes: &[u8]) -> Result<(), FaultKind> {
        self.for_each_run(at, alignment, bytes.len(), true, |host, range| {
            // SAFETY: the run is mapped and writable, and the buffer is not device memory.
            unsafe { host.copy_from_nonoverlapping(bytes[range.clone()].as_ptr(), range.len()) }
        })
    }

    /// Visits each part of an access that is contiguous on the host.
    #[inline]
    fn for_each_run(
        &mut self,
        at: Location,
        mut alignment: u32,
        len: usize,
        writes: bool,
        mut visit: impl FnMut(*mut u8, std::ops::Range<usize>),
    ) -> Result<(), FaultKind> {
        let mut done = 0;
        while done < len {
            let address = at.address.wrapping_add(done as u64);
            let reach =
                self.locate(at.ip, Access { window: at.window, size: 1, alignment, writes }, address, at.lane)?;
            let run = if reach.window == Window::Local { 4 - address % 4 } else { reach.above };
            let end = done + run.min((len - done) as u64) as usize;
            visit(reach.host, done..end);
            (done, alignment) = (end, 1);
        }
        Ok(())
    }
}

/// An address, as one lane of one operation sees it.
#[derive(Clone, Copy)]
pub struct Location {
    /// The operation.
    pub ip: Ip,
    /// The lane.
    pub lane: usize,
    /// How to read the address.
    pub window: Window,
    /// The address.
    pub address: u64,
}

impl Location {
    /// The same, some bytes on.
    pub fn plus(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

impl Reach {
    /// The distance on the host from one 32-bit word to the next.
    #[inline(always)]
    pub fn word_step(&self) -> isize {
        if self.window == Window::Local { -(PLANE_BYTES as isize) } else { 4 }
    }
}
