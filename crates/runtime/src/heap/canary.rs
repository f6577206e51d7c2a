//! Finds stray writes by kernels that run unchecked, from the bytes round each allocation and from its header.
//!
//! Canaries are written only once such a kernel is launched, so a fully checked program pays nothing for them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use capsan_capability::{Capability, Permissions};
use capsan_events::{Access, Check, Finding, Kind, Launch};
use parking_lot::Mutex;

use super::{Allocation, Heap, on_device};
use crate::context::Context;
use crate::driver::Status;
use crate::{memory, report};

const PATTERN: u8 = 0xca;
/// The most that is watched after an allocation, unless the user asked for more padding.
const WATCHED_BYTES: u64 = 512;
/// After a check of everything, the program runs this many times as long before the next.
const REST: u32 = 100;

/// Which allocations to check.
#[derive(Clone, Copy)]
pub enum Canaries<'a> {
    /// One that is being freed, and whose users have ended.
    Of(&'a Allocation),
    /// All, unless that would take more than a hundredth of the program's time.
    IfDue,
    /// All.
    All,
}

struct Watch {
    armed: BTreeMap<u64, Arc<Allocation>>,
    next_check: Option<Instant>,
}

static WATCH: Mutex<Watch> = Mutex::new(Watch { armed: BTreeMap::new(), next_check: None });
/// The heap's version when canaries were last written, or 0.
static ARMED_VERSION: AtomicU64 = AtomicU64::new(0);

/// Puts canaries round the allocations that have none.
#[inline]
pub fn before_unchecked(heap: &Heap) {
    if ARMED_VERSION.load(Ordering::Acquire) != heap.version() {
        arm(heap);
    }
}

/// Reports and repairs what has been overwritten. `suspect` gives the latest unchecked launch.
pub fn check_canaries(heap: &Heap, which: Canaries, suspect: &dyn Fn() -> Option<Launch>) {
    if ARMED_VERSION.load(Ordering::Acquire) == 0 {
        return;
    }
    let started = Instant::now();
    let mut watch = WATCH.lock();
    let chosen: Vec<_> = match which {
        Canaries::Of(allocation) => watch.armed.remove(&allocation.base()).into_iter().collect(),
        Canaries::IfDue if watch.next_check.is_some_and(|due| started < due) => return,
        Canaries::IfDue | Canaries::All => watch.armed.values().cloned().collect(),
    };
    let mut findings = Vec::new();
    for allocation in chosen {
        // Memory that was freed in stream order may be another allocation's by now, or by the time that it is read.
        if !allocation.is_retired() {
            let damage = on_device(allocation.device(), |context| inspect(heap, context, &allocation));
            findings.extend(damage.unwrap_or_default());
        } else {
            watch.armed.remove(&allocation.base());
        }
    }
    if !matches!(which, Canaries::Of(_)) {
        watch.next_check = Some(started + started.elapsed() * REST);
    }
    drop(watch);
    for finding in findings {
        report::finding(Finding { launch: suspect(), ..finding });
    }
}

#[cold]
fn arm(heap: &Heap) {
    let mut watch = WATCH.lock();
    let version = heap.version();
    let mut new = heap.take_new();
    new.retain(|allocation| watched(allocation).next().is_some());
    new.sort_by_key(|allocation| allocation.device());
    for group in new.chunk_by(|left, right| left.device() == right.device()) {
        let written = on_device(group[0].device(), |context| {
            group.iter().flat_map(|allocation| watched(allocation)).try_for_each(|gap| paint(context, gap))?;
            cuda!(cuStreamSynchronize(context.side))
        });
        if written.is_ok() {
            watch.armed.extend(group.iter().map(|allocation| (allocation.base(), Arc::clone(allocation))));
        }
    }
    ARMED_VERSION.store(version, Ordering::Release);
}

fn inspect(heap: &Heap, context: &Context, allocation: &Allocation) -> Status<Vec<Finding>> {
    let mut findings = Vec::new();
    for gap in watched(allocation) {
        let mut bytes = vec![0; (gap.end - gap.start) as usize];
        context.read(gap.start, &mut bytes)?;
        let is_damaged = |&byte: &u8| byte != PATTERN;
        if let Some((first, last)) = bytes.iter().position(is_damaged).zip(bytes.iter().rposition(is_damaged))
            && !allocation.is_retired()
        {
            findings.push(stray_write(allocation, Check::Canary, gap.start + first as u64, (last - first + 1) as u64));
            paint(context, gap)?;
            cuda!(cuStreamSynchronize(context.side))?;
        }
    }
    if let Some((address, expected)) = heap.published_header(allocation) {
        // Its flags may be waiting to be written, but its bounds never change.
        let found: Capability = context.fetch(address)?;
        if (found.base, found.length()) != (expected.base, expected.length()) && !allocation.is_retired() {
            findings.push(stray_write(allocation, Check::Header, address, size_of::<Capability>() as u64));
            context.write(address, bytemuck::bytes_of(&expected))?;
        }
    }
    Ok(findings)
}

fn watched(allocation: &Allocation) -> impl Iterator<Item = Range<u64>> {
    let most = WATCHED_BYTES.max(report::settings().padding_bytes);
    allocation.gaps().into_iter().map(move |gap| gap.start..gap.end.min(gap.start + most)).filter(|gap| !gap.is_empty())
}

fn paint(context: &Context, gap: Range<u64>) -> Status {
    cuda!(cuMemsetD8Async(gap.start, PATTERN, (gap.end - gap.start) as usize, context.side))
}

fn stray_write(allocation: &Allocation, failed: Check, address: u64, size: u64) -> Finding {
    Finding {
        access: Some(Access { needs: Permissions::WRITE, size, address: Some(address), align: 1 }),
        object: Some(memory::describe(allocation)),
        ..Finding::new(Kind::OutOfBounds, Some(failed))
    }
}
