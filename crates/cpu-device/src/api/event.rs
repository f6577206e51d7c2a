//! Creating, recording and waiting for events.

use crate::context::Context;
use crate::event::{Counters, Event, Record};
use crate::memory::{Block, HOST_PAGE};
use crate::queue::Ticket;
use crate::state::state;
use crate::work::{Work, poll};
use crate::{Result, lock, valid};
use capsan_cuda_abi::*;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

pub use {cuEventDestroy_v2 as cuEventDestroy, cuEventElapsedTime_v2 as cuEventElapsedTime};

pub(super) fn create_event(event: Ptr<CUevent>, flags: u32, shared: Option<Block>) -> Result {
    let mut state = state()?;
    let (handle, context) = (state.events.next_handle(), state.current()?.handle);
    event.write(handle)?;
    let counters = shared.map(|block| Counters(Arc::new(block)));
    state.events.insert(Arc::new(Event { handle, context, flags, counters, record: Mutex::default() }));
    Ok(())
}

pub fn cuEventCreate(event: Ptr<CUevent>, flags: u32) -> Result {
    let interprocess = flags & CU_EVENT_INTERPROCESS != 0;
    valid(flags < 8 && (!interprocess || flags & CU_EVENT_DISABLE_TIMING != 0))?;
    let shared = interprocess.then(|| Block::hidden(HOST_PAGE)).transpose()?;
    shared.as_ref().map(Block::share).transpose()?;
    create_event(event, flags, shared)
}

pub fn cuEventDestroy_v2(event: CUevent) -> Result {
    state()?.events.remove(event).map(drop)
}

pub fn cuEventRecord(event: CUevent, stream: CUstream) -> Result {
    cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT)
}

pub fn cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: u32) -> Result {
    valid(flags <= CU_EVENT_RECORD_EXTERNAL)?;
    let mut state = state()?;
    let event = state.events.get(event)?.clone();
    state.record_event(&event, stream, flags == CU_EVENT_RECORD_EXTERNAL)
}

pub fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32) -> Result {
    valid(flags <= CU_EVENT_WAIT_EXTERNAL)?;
    let mut state = state()?;
    let event = state.events.get(event)?.clone();
    state.wait_event(&event, stream, flags == CU_EVENT_WAIT_EXTERNAL)
}

pub fn cuCtxRecordEvent(context: CUcontext, event: CUevent) -> Result {
    let mut state = state()?;
    let (context, event) = (state.context(context)?.handle, state.events.get(event)?.clone());
    state.break_captures(CUresult::STREAM_CAPTURE_UNSUPPORTED, |capture| capture.context == context)?;
    let (stream, everything) = (state.contexts.get(context)?.legacy_stream, state.outstanding(context)?);
    state.queue_record(&event, stream, everything)
}

pub fn cuCtxWaitEvent(context: CUcontext, event: CUevent) -> Result {
    let mut state = state()?;
    let context = state.context(context)?.handle;
    state.break_captures(CUresult::STREAM_CAPTURE_UNSUPPORTED, |capture| capture.context == context)?;
    let Record::Queued(ticket, _) = lock(&state.events.get(event)?.record).clone() else { return Ok(()) };
    let queues = &state.contexts.get(context)?.queues;
    queues.iter().try_for_each(|queue| queue.push(vec![ticket.clone()], Work::Nothing).map(drop))
}

/// What the host must wait for before an event counts as complete.
struct Pending {
    context: Arc<Context>,
    ticket: Option<Ticket>,
    interprocess: Option<(u64, Counters)>,
}

impl Pending {
    fn of(event: CUevent) -> Result<Self> {
        let mut state = state()?;
        let event = state.events.get(event)?.clone();
        let ticket = match lock(&event.record).clone() {
            Record::Never => None,
            Record::Queued(ticket, _) => Some(ticket),
            Record::Captured { capture, .. } => {
                state.break_captures(CUresult::CAPTURED_EVENT, |other| other.id == capture)?;
                return Err(CUresult::INVALID_VALUE);
            }
        };
        state.refuse_if_unsafe()?;
        let interprocess =
            event.counters.clone().map(|counters| (counters.recorded().load(Ordering::Acquire), counters));
        Ok(Self { context: state.context(event.context)?, ticket, interprocess })
    }

    fn is_done(&self) -> bool {
        let reached = |(record, counters): &(u64, Counters)| counters.reached().load(Ordering::Acquire) >= *record;
        self.ticket.as_ref().is_none_or(Ticket::is_done) && self.interprocess.as_ref().is_none_or(reached)
    }
}

pub fn cuEventQuery(event: CUevent) -> Result {
    let pending = Pending::of(event)?;
    let done = pending.is_done();
    pending.context.health()?;
    if done { Ok(()) } else { Err(CUresult::NOT_READY) }
}

pub fn cuEventSynchronize(event: CUevent) -> Result {
    let pending = Pending::of(event)?;
    pending.ticket.as_ref().inspect(|ticket| ticket.wait());
    poll(&pending.context, || Ok(pending.is_done()))?;
    pending.context.flush_printed();
    pending.context.health()
}

pub fn cuEventElapsedTime_v2(milliseconds: Ptr<f32>, start: CUevent, end: CUevent) -> Result {
    let state = state()?;
    let time = |event| {
        let event = state.events.get(event)?;
        match &*lock(&event.record) {
            Record::Queued(_, time) if event.flags & CU_EVENT_DISABLE_TIMING == 0 => Ok(time.get().copied()),
            _ => Err(CUresult::INVALID_HANDLE),
        }
    };
    let (start, end) = time(start)?.zip(time(end)?).ok_or(CUresult::NOT_READY)?;
    milliseconds.write(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
}
