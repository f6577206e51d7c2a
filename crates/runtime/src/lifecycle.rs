//! The ends of contexts, and the access that they give each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capsan_cuda_abi::*;
use parking_lot::Mutex;

use crate::context::{self, Context};
use crate::driver::Status;
use crate::hook::Forward;
use crate::{code, graph, leaks, memory, process, report, stream, wait};

/// How long a context that is ending waits for its kernels, so that their faults are not lost.
const PATIENCE: Duration = Duration::from_secs(20);

/// Each device's primary context, and how often the program has retained it.
static PRIMARY: Mutex<BTreeMap<CUdevice, (CUcontext, u32)>> = Mutex::new(BTreeMap::new());

hooks! { call, forward;
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) => forward().map(|()| retained(*context, device));
    cuDevicePrimaryCtxRelease(device: CUdevice) => release(device, forward);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice) => release(device, forward);
    cuDevicePrimaryCtxReset(device: CUdevice) => end(primary(device), forward, || true);
    cuDevicePrimaryCtxReset_v2(device: CUdevice) => end(primary(device), forward, || true);
    cuCtxDestroy(handle: CUcontext) => end(context::known(handle), forward, || true);
    cuCtxDestroy_v2(handle: CUcontext) => end(context::known(handle), forward, || true);
    cuCtxEnablePeerAccess(owner: CUcontext, flags: u32) => forward().and_then(|()| set_peer(owner, true));
    cuCtxDisablePeerAccess(owner: CUcontext) => forward().and_then(|()| set_peer(owner, false));
}

fn retained(handle: CUcontext, device: CUdevice) {
    let mut primary = PRIMARY.lock();
    let entry = primary.entry(device).or_default();
    *entry = (handle, entry.1 + 1);
}

fn primary(device: CUdevice) -> Option<Arc<Context>> {
    let (handle, _) = *PRIMARY.lock().get(&device)?;
    context::known(handle)
}

fn release(device: CUdevice, forward: impl Forward) -> Status {
    let remaining = PRIMARY.lock().get_mut(&device).map_or(0, |(_, count)| {
        *count = count.saturating_sub(1);
        *count
    });
    if remaining > 0 {
        return forward();
    }
    // The CUDA runtime may hold references that it took through undocumented calls, so the driver has the last word.
    end(primary(device), forward, || {
        let (mut flags, mut active) = (0, 0);
        cuda!(cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut active)).is_ok() && active == 0
    })
}

fn end(context: Option<Arc<Context>>, forward: impl Forward, is_gone: impl FnOnce() -> bool) -> Status {
    let Some(context) = context else { return forward() };
    wait::for_context_within(&context, PATIENCE);
    leaks::in_device_heap(&context);
    process::without_own_threads(|| {
        let status = forward();
        if status.is_err() || !is_gone() {
            return status;
        }
        context::remove(&context);
        leaks::report(|history| history.ends_with(context.handle));
        graph::context_ended(&context);
        code::context_ended(&context);
        stream::context_ended(&context);
        memory::context_ended(&context);
        context.faults.close();
        report::heap_facts();
        status
    })
}

fn set_peer(owner: CUcontext, allowed: bool) -> Status {
    let (owner, peer) = (context::get(owner)?, context::current()?);
    {
        let mut peers = owner.peers.lock();
        peers.retain(|&other| other != peer.handle);
        peers.extend(allowed.then_some(peer.handle));
    }
    memory::set_peer(owner.device, peer.device, allowed)
}
