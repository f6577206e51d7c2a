//! The ledger's tables on a device. They are written only when a kernel that looks pointers up is about to run.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use capsan_capability::{Capability, device};
use capsan_events::Loss;
use capsan_host::threads;
use parking_lot::Mutex;

use super::{Context, Contexts, Queue};
use crate::driver::Status;
use crate::driver::fallback::{self, OrLose};

/// The microseconds that launches with no use for corrections may spend waiting for earlier kernels, in all. It is
/// limited because waiting stops the host from running ahead.
const WAITING_ALLOWANCE: u64 = 500_000;
/// How many tables are kept for kernels that a policy restricts.
const RESTRICTED_TABLES: usize = 16;

/// The tables of one context.
#[derive(Default)]
pub struct Published {
    /// The version of the ledger that they show.
    version: AtomicU64,
    /// Whether they hold revoked capabilities, and so may change while the ranges do not.
    is_provisional: AtomicBool,
    /// The address of the corrections, or 0 if there are none.
    corrections: AtomicU64,
    /// Whether kernels have been told to let a pointer that names no object go ahead.
    admits_unknown_pointers: AtomicBool,
    buffers: Mutex<Buffers>,
}

#[derive(Default)]
struct Buffers {
    newest: Option<Buffer>,
    /// With the entries that it holds.
    older: Option<(Buffer, Arc<[Capability]>)>,
    /// The entries of the newest corrections.
    corrections: Vec<Capability>,
    /// The latest tables that a policy has needed, oldest first.
    restricted: Vec<(Buffer, Vec<Capability>)>,
    /// Earlier tables, each with the version that replaced it.
    replaced: Vec<(u64, Buffer)>,
}

struct Buffer {
    address: u64,
    entries: usize,
}

impl Context {
    /// Lets revoked capabilities leave the tables if the kernels that had them have ended, before a launch in `queue`.
    pub fn finish_revoking(&self, queue: &Queue, can_be_corrected: bool) {
        let (Contexts { ledger, waited_to_revoke: waited, .. }, published) = (self.all, &self.published);
        let is_stale = published.version.load(Ordering::Acquire) != ledger.version();
        if !is_stale && !published.is_provisional.load(Ordering::Relaxed) {
            return;
        }
        if ledger.oldest_version_in_use().is_some() {
            queue.mark();
        }
        if !ledger.finish_revoking() && !can_be_corrected {
            ledger.queues().iter().for_each(|queue| _ = queue.mark());
            let (left, started) = (WAITING_ALLOWANCE.saturating_sub(waited.load(Ordering::Relaxed)), Instant::now());
            threads::poll(Duration::from_micros(left), || ledger.finish_revoking());
            waited.fetch_add(started.elapsed().as_micros() as u64, Ordering::Relaxed);
        }
    }

    /// Brings the tables up to date, and gives the address of the corrections or 0.
    pub fn publish_tables(&self) -> Status<u64> {
        let (ledger, published) = (&self.all.ledger, &self.published);
        if fallback::has_lost(Loss::WildPointers) && !published.admits_unknown_pointers.load(Ordering::Acquire) {
            self.set_field(offset_of!(device::Context, host_memory_legal), 1)?;
            published.admits_unknown_pointers.store(true, Ordering::Release);
        }
        if published.version.load(Ordering::Acquire) == ledger.version() {
            return Ok(published.corrections.load(Ordering::Acquire));
        }
        let mut buffers = published.buffers.lock();
        let capsan_ledger::Tables { version, mut entries, older, corrections, is_provisional } = ledger.tables();
        published.is_provisional.store(is_provisional, Ordering::Relaxed);
        let is_held = |older: &Arc<_>| buffers.older.as_ref().is_some_and(|(_, held)| Arc::ptr_eq(held, older));
        let new_older = older.clone().filter(|older| !is_held(older));
        let new_older = match new_older.map(|table| self.upload(&mut buffers, &table).zip(Some(table))) {
            Some(None) => return self.withdraw_tables(&mut buffers),
            uploaded => uploaded.flatten(),
        };
        let older_buffer = new_older.as_ref().or(buffers.older.as_ref()).filter(|_| older.is_some());
        entries[0].extent = older_buffer.map_or(0, |(buffer, _)| buffer.address);
        let Some(newest) = self.upload(&mut buffers, &entries) else { return self.withdraw_tables(&mut buffers) };
        self.set_field(offset_of!(device::Context, ranges), newest.address)?;
        buffers.corrections = corrections.map_or_else(Vec::new, |index| entries[index + 1..].to_vec());
        let corrections = corrections.map_or(0, |index| newest.address + (index * size_of::<Capability>()) as u64);
        published.corrections.store(corrections, Ordering::Release);
        let replaced = [buffers.newest.replace(newest), new_older.and_then(|new| Some(buffers.older.replace(new)?.0))];
        buffers.replaced.extend(replaced.into_iter().flatten().map(|old| (ledger.version(), old)));
        published.version.store(version, Ordering::Release);
        Ok(corrections)
    }

    /// Gives the address of the corrections, with some more that take the place of those which they overlap.
    pub fn corrections_with(&self, restricted: &[Capability]) -> Option<u64> {
        let buffers = &mut *self.published.buffers.lock();
        let is_apart = |one: &&Capability| restricted.iter().all(|it| it.end() <= one.base || one.end() <= it.base);
        let mut table: Vec<_> = buffers.corrections.iter().filter(is_apart).chain(restricted).copied().collect();
        table.sort_by_key(|entry| entry.base);
        table.insert(0, Capability { base: table.len() as u64, ..Capability::ABSENT });
        if let Some((buffer, _)) = buffers.restricted.iter().find(|(_, held)| *held == table) {
            return Some(buffer.address);
        }
        let buffer = self.upload(buffers, &table)?;
        let (address, excess) = (buffer.address, buffers.restricted.len() / RESTRICTED_TABLES);
        buffers.replaced.extend(buffers.restricted.drain(..excess).map(|(old, _)| (self.all.ledger.version(), old)));
        buffers.restricted.push((buffer, table));
        Some(address)
    }

    /// Writes a table to a buffer that no kernel is searching.
    fn upload(&self, buffers: &mut Buffers, table: &[Capability]) -> Option<Buffer> {
        let (oldest, entries) = (self.all.ledger.oldest_version_in_use(), table.len().next_power_of_two().max(64));
        let is_reusable = |(replaced_at, it): &mut (u64, Buffer)| {
            oldest.is_none_or(|oldest| *replaced_at < oldest) && it.entries == entries
        };
        let reused = buffers.replaced.extract_if(.., is_reusable).next().map(|(_, buffer)| buffer.address);
        let address =
            reused.map_or_else(|| self.allocate(entries * size_of::<Capability>()), Ok).or_lose(Loss::WildPointers)?;
        self.write(address, bytemuck::cast_slice(table))
            .or_lose(Loss::WildPointers)
            .map(|()| Buffer { address, entries })
    }

    /// A table that is out of date would accuse live memory.
    fn withdraw_tables(&self, buffers: &mut Buffers) -> Status<u64> {
        buffers.corrections.clear();
        self.published.corrections.store(0, Ordering::Release);
        self.set_field(offset_of!(device::Context, host_memory_legal), 1)?;
        self.set_field(offset_of!(device::Context, ranges), 0).map(|()| 0)
    }
}
