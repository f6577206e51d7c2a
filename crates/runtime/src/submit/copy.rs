//! Copies and fills, which are checked on the host. A bad one is reported and left out, and the call succeeds.

use std::sync::atomic::Ordering;

use capsan_capability::Violation;
use capsan_cuda_abi::*;
use capsan_events::Check;
use capsan_host::{report, threads};

use super::Runtime;
use super::job::Job;
use crate::context::{Found, Object, Stream, Use};
use crate::driver::{Call, Forward, Status};
use crate::faults::calls;
use crate::memory::{Side, side};

/// When a call returns, as `cuda.h` lays out under "API synchronization behavior".
#[derive(Clone, Copy)]
pub enum Timing {
    /// It runs in the default stream, and waits for that unless it stays on the device.
    Blocking,
    /// It runs in this stream, and waits for that only if it writes pageable memory.
    Queued(CUstream),
}

impl Runtime {
    /// A copy that may turn out to be between devices.
    pub fn copy(
        &'static self,
        call: Call,
        timing: Timing,
        given: Option<CUDA_MEMCPY3D>,
        forward: impl Forward,
    ) -> Status {
        let (sides, is_blocking) = (side::sides_of(given), matches!(timing, Timing::Blocking));
        self.check_copy(call, timing, &sides, |known| match given.zip(known) {
            Some((given, (stream, found))) => {
                self.copy_between_devices(given, stream, is_blocking, (&sides, found), &forward)
            }
            None => forward(),
        })
    }

    /// A copy that names the contexts of its memory.
    pub fn peer_copy(
        &'static self,
        call: Call,
        timing: Timing,
        given: Option<CUDA_MEMCPY3D>,
        forward: impl Forward,
    ) -> Status {
        self.check_copy(call, timing, &side::sides_of(given), |_| forward())
    }

    /// A call that has no form for memory on other devices.
    pub fn direct(&'static self, call: Call, timing: Timing, sides: &[Side], forward: impl Forward) -> Status {
        self.check_copy(call, timing, sides, |known| {
            known.into_iter().for_each(|(stream, _)| self.reach_from(&stream.context, sides));
            forward()
        })
    }

    /// Checks the words that a stream writes or waits for. A graph's replays of them are not checked.
    pub fn check_values(&'static self, call: Call, stream: CUstream, sides: &[Side], forward: impl Forward) -> Status {
        if self.is_capturing(call.stream(stream)) {
            report::unchecked_call(call.name);
        }
        self.direct(call, Timing::Queued(stream), sides, forward)
    }

    /// Does for the heap's memory what `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS` does, so that a network card reads no stale data.
    pub fn set_synchronous(&self, object: &Object, is_synchronous: bool) {
        self.has_synchronous_memory.store(true, Ordering::Relaxed);
        object.history().rare().synchronous.store(is_synchronous, Ordering::Relaxed);
        // Copies that are under way must end first. What was queued after them may be waiting for the program.
        let mut pending = self.ledger.queues();
        pending.retain(|queue| queue.unfinished_copy.lock().take().is_some_and(|copy| !copy.is_complete()));
        threads::poll(threads::patience(), || pending.iter().all(|queue| queue.is_busy() != Some(true)));
    }

    /// Judges the sides, and has `give` make the call, with its stream and objects if capsan knows those.
    fn check_copy(
        &'static self,
        call: Call,
        timing: Timing,
        sides: &[Side],
        give: impl Fn(Option<(&Stream, &[Found])>) -> Status,
    ) -> Status {
        let call = Call { name: capsan_pools::operator::current().unwrap_or(call.name), ..call };
        let handle = call.stream(if let Timing::Queued(stream) = timing { stream } else { CUstream::NULL });
        let Ok(queue) = self.stream(handle) else {
            self.current().into_iter().for_each(|context| self.reach_from(&context, sides));
            return give(None);
        };
        let found: Vec<Found> = sides.iter().map(|side| side.find(self)).collect();
        let (pairs, is_captured) = (|| sides.iter().zip(&found), queue.is_capturing());
        let waits = !is_captured
            && match timing {
                Timing::Blocking => pairs().any(|(side, found)| side.is_on_host(found)),
                Timing::Queued(_) => sides.len() == 2 && sides[0].is_pageable(self, &found[0]),
            };
        if let Some((side, violation, found)) =
            pairs().find_map(|(side, found)| Some((side, side.violation(found)?, found)))
        {
            let status = if waits { self.wait_for_stream(&queue) } else { Ok(()) };
            calls::bad_copy(self, side, violation, found, self.now(call.name));
            return status;
        }
        let mut blocks = Vec::new();
        for (side, found, block) in pairs().filter_map(|(side, found)| Some((side, found, side.host_block(found)?))) {
            if side.overruns(block) {
                let status = if waits { self.wait_for_stream(&queue) } else { Ok(()) };
                calls::bad_host_copy(side, block, Check::Bounds, self.now(call.name), None);
                return status;
            }
            // Other pageable memory has been read or written by the time the call returns.
            let is_needed = matches!(timing, Timing::Queued(_)) && (side.is_deferred || !side.is_pageable(self, found));
            blocks.extend((is_needed && !is_captured).then(|| (*side, block, self.now(call.name))));
        }

        let record = || {
            let job = Job::signalling(!waits && pairs().any(|(side, found)| side.may_signal(found)));
            let uses = pairs().filter_map(|(side, found)| {
                let Found::Object(object, _) = found else { return None };
                let is_noted = self.ledger.notes_uses_of(object);
                Some((object, if is_noted { side.use_of(object, self.now(call.name)) } else { Use::Silent }))
            });
            self.record(self.ledger.submit(&queue), &job, None, uses)
        };
        // An operator on the host copies the gaps in its operands too, and what it computes counts as written.
        let (give, tick) = (|| give(Some((&queue, &found))), || queue.order.tick() + u64::from(!waits));
        let is_operator = capsan_pools::operator::current().is_some();
        (is_operator && !is_captured).then(|| self.out_of_turn(&queue));
        let give = || {
            if is_operator || is_captured { give() } else { self.in_turn(&queue, tick, || self.now(call.name), give) }
        };
        // One that waits is recorded first, since by its end another thread's work may be in the stream too.
        let awaited = waits.then(record).map(|_| queue.order.snapshot());
        let status = awaited.map_or_else(give, |clock| self.waiting(&queue.context, &clock, give));
        match status {
            Err(CUresult::INVALID_VALUE) => {
                let (side, found) = pairs().find(|(side, found)| side.is_wild(found)).ok_or(CUresult::INVALID_VALUE)?;
                calls::bad_copy(self, side, Violation::Wild, found, self.now(call.name));
            }
            Err(_) => return status,
            Ok(()) if is_captured => self.bind_captured_copy(&queue, sides, call.name),
            // A copy from pageable memory waits for the work before it, but may itself end later.
            Ok(()) if waits && !pairs().skip(1).any(|(from, found)| from.is_pageable(self, found)) => {}
            Ok(()) => {
                let point = if waits { queue.order.enqueue() } else { record() };
                match timing {
                    Timing::Blocking if sides.iter().any(|side| self.is_synchronous(side)) => {
                        return self.wait_for_stream(&queue);
                    }
                    Timing::Blocking => *queue.unfinished_copy.lock() = Some(point),
                    Timing::Queued(_) => self.watch_blocks(&queue, blocks.into_iter()),
                }
            }
        }
        Ok(())
    }

    /// Whether the program has asked that copies and fills of this memory should always wait.
    fn is_synchronous(&self, side: &Side) -> bool {
        self.has_synchronous_memory.load(Ordering::Relaxed)
            && self.ledger.find_allocation(side.pointer).object().is_some_and(|it| it.history().is_synchronous())
    }
}
