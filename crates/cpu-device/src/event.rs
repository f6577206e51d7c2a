//! Events: a position in a stream or in a capture, and the time at which it was reached.

use crate::graph::Operation;
use crate::memory::Block;
use crate::queue::Ticket;
use crate::state::State;
use crate::work::Work;
use crate::{Result, lock};
use capsan_cuda_abi::*;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

pub struct Event {
    pub handle: CUevent,
    pub context: CUcontext,
    pub flags: u32,
    /// For an interprocess event, the page that every process with the event shares.
    pub counters: Option<Counters>,
    pub record: Mutex<Record>,
}

/// The latest record of an event.
#[derive(Clone, Default)]
pub enum Record {
    #[default]
    Never,
    Queued(Ticket, Arc<OnceLock<Instant>>),
    Captured {
        capture: u64,
        frontier: Vec<CUgraphNode>,
    },
}

/// How many times an interprocess event has been recorded, and how many of those records have been reached.
#[derive(Clone)]
pub struct Counters(pub Arc<Block>);

impl Counters {
    pub fn recorded(&self) -> &AtomicU64 {
        &self.both()[0]
    }

    pub fn reached(&self) -> &AtomicU64 {
        &self.both()[1]
    }

    fn both(&self) -> &[AtomicU64; 2] {
        // SAFETY: the block is a whole page, which only these atomics use.
        unsafe { &*self.0.host().cast() }
    }
}

impl State {
    /// Records an event. In a capture, an `external` record becomes a node rather than a source of edges.
    pub fn record_event(&mut self, event: &Arc<Event>, stream: CUstream, external: bool) -> Result {
        if self.stream_context(stream)?.handle != event.context {
            return Err(CUresult::INVALID_HANDLE);
        }
        match (self.is_capturing(stream)?, external) {
            (true, true) => self.capture_node(stream, Operation::Record(event.clone())),
            (true, false) => {
                let (capture, frontier) = self.capture_frontier(stream)?;
                *lock(&event.record) = Record::Captured { capture, frontier };
                Ok(())
            }
            (false, true) => Err(CUresult::ILLEGAL_STATE),
            (false, false) => self.queue_record(event, stream, Vec::new()),
        }
    }

    pub fn queue_record(&mut self, event: &Event, stream: CUstream, after: Vec<Ticket>) -> Result {
        let time = Arc::new(OnceLock::new());
        let count = |counters: Counters| (counters.recorded().fetch_add(1, Ordering::AcqRel) + 1, counters);
        let ticket = self.push(stream, after, Work::Stamp(time.clone(), event.counters.clone().map(count)))?;
        *lock(&event.record) = Record::Queued(ticket, time);
        Ok(())
    }

    /// Makes a stream's later work wait for an event's latest record.
    pub fn wait_event(&mut self, event: &Arc<Event>, stream: CUstream, external: bool) -> Result {
        let record = lock(&event.record).clone();
        let capturing = self.is_capturing(stream)?;
        match record {
            _ if external && capturing => self.capture_node(stream, Operation::Wait(event.clone())),
            _ if external => Err(CUresult::ILLEGAL_STATE),
            Record::Captured { capture, frontier } => self.join_capture(stream, capture, &frontier),
            Record::Queued(..) if capturing => self.break_capture(stream, CUresult::STREAM_CAPTURE_ISOLATION),
            _ if capturing => Ok(()),
            Record::Queued(ticket, _) if event.counters.is_none() => {
                self.push(stream, vec![ticket], Work::Nothing).map(drop)
            }
            _ => {
                let Some(counters) = event.counters.clone() else { return Ok(()) };
                let work = Work::AwaitRecord(counters.recorded().load(Ordering::Acquire), counters);
                self.push(stream, Vec::new(), work).map(drop)
            }
        }
    }
}
