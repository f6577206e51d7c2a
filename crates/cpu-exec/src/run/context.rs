//! One turn of one warp: the dispatch loop, and access to registers.

use std::time::Instant;

use super::barrier::ClusterBarrier;
use super::cluster::{Block, Warp};
use super::grid::Grid;
use super::strands::Exchange;
use super::worker::Worker;
use crate::code::{Argument, Class, Code, Ip, LANES, Op, Plane, STOP, Slot};
use crate::{Fault, FaultKind};

/// How many fruitless polls in one turn mean that a loop is waiting for another thread.
const STALL_LIMIT: u32 = 3;

/// A fault in one lane.
pub struct Stop(Box<(usize, FaultKind)>);

impl Stop {
    /// Blames a lane.
    #[cold]
    pub fn new(lane: usize, kind: FaultKind) -> Self {
        Self(Box::new((lane, kind)))
    }
}

/// Why a warp's turn ended.
pub enum Outcome {
    /// It exited, or waits at a barrier.
    Blocked,
    /// It is polling for something that another warp must do.
    Stalled,
    /// Nothing in it can run before this time.
    Asleep(Instant),
    /// The worker's budget ran out.
    Expired,
    /// The launch must end.
    Faulted(Box<Fault>),
}

/// All that a handler can reach. The first fields describe the running strand.
pub struct Context<'a> {
    /// The frame of registers, and the constants less [`Slot::CONSTANT`].
    pub(super) banks: [*mut u8; 2],
    pub(super) flags: *mut u32,
    /// The lanes that are running.
    pub active: u32,
    /// The lanes that have not exited. No other lane's registers matter.
    pub live: u32,
    /// The earliest place where another strand is ready. On reaching or passing it, the warp chooses again.
    pub meet: Ip,
    /// Backward jumps left before the worker looks up.
    pub budget: i32,
    /// PTX instructions, correct whenever no strand is running.
    pub executed: u64,
    /// The index of the current call in [`Warp::calls`].
    pub(super) call: u32,
    /// The function.
    pub code: &'a Code,
    /// The local address of its stack frame.
    pub frame_address: u32,
    /// The values of a warp-wide operation whose lanes arrived apart, while it runs for each part.
    pub exchange: Option<Box<Exchange>>,
    pub(super) stalls: u32,
    pub(super) outcome: Outcome,
    /// The warp.
    pub warp: &'a mut Warp,
    /// The blocks of the cluster, by rank.
    pub blocks: &'a mut [Block],
    /// The cluster's barrier.
    pub cluster_barrier: &'a mut ClusterBarrier,
    /// The host thread's state.
    pub worker: &'a mut Worker,
    /// The launch.
    pub grid: &'a Grid<'a>,
}

impl<'a> Context<'a> {
    /// Runs a warp until it exits, waits or has had its turn.
    pub(super) fn run(
        warp: &'a mut Warp,
        blocks: &'a mut [Block],
        cluster_barrier: &'a mut ClusterBarrier,
        worker: &'a mut Worker,
        grid: &'a Grid<'a>,
    ) -> Outcome {
        let mut cx = Self {
            banks: [std::ptr::null_mut(); 2],
            flags: std::ptr::null_mut(),
            active: 0,
            live: warp.live,
            meet: STOP,
            budget: worker.budget,
            executed: worker.executed,
            call: 0,
            code: grid.code,
            frame_address: 0,
            exchange: None,
            stalls: 0,
            outcome: Outcome::Blocked,
            warp,
            blocks,
            cluster_barrier,
            worker,
            grid,
        };
        cx.wake();
        let mut ip = cx.choose();
        while ip != STOP {
            ip = cx.dispatch(ip);
            if ip != STOP {
                ip = cx.suspend(ip);
            }
        }
        cx.warp.live = cx.live;
        cx.worker.budget = cx.budget;
        cx.worker.executed = cx.executed;
        cx.worker.stalled |= cx.stalls != 0;
        cx.outcome
    }

    #[inline(always)]
    fn dispatch(&mut self, mut ip: Ip) -> Ip {
        while ip < self.meet {
            // SAFETY: handlers return only operations of the running function, which ends in one that never falls through.
            let op = unsafe { &*ip };
            let mut mask = self.active;
            if op.guard != 0 {
                let guard = u32::from(op.guard);
                mask &= self.flag(Slot(guard / 2 - 1)) ^ (guard & 1).wrapping_neg();
                if mask == 0 {
                    ip = ip.wrapping_add(1);
                    continue;
                }
            }
            // SAFETY: the operation is the running function's, and this is its own handler.
            ip = unsafe { (op.run)(self, ip, mask) };
        }
        ip
    }

    /// The operation at a place in the running function.
    #[inline(always)]
    pub fn op(&self, ip: Ip) -> &'a Op {
        debug_assert!(self.code.ops.as_ptr_range().contains(&ip));
        // SAFETY: every `Ip` but `STOP` points into the code of a function, which the launch's module keeps alive.
        unsafe { &*ip }
    }

    /// The first plane of a register or constant of the running function. Constants must not be written.
    #[inline(always)]
    pub fn plane(&self, slot: Slot) -> *mut Plane {
        self.banks[(slot.0 & Slot::CONSTANT) as usize].wrapping_add(slot.0 as usize).cast()
    }

    /// The lanes of a register or constant of the running function.
    #[inline(always)]
    pub fn words(&self, slot: Slot) -> &[u32; LANES] {
        // SAFETY: the decoder gives out only slots inside the frame or the constants.
        unsafe { &(*self.plane(slot)).0 }
    }

    /// The first plane of a register of the running function.
    #[inline(always)]
    pub fn register(&self, slot: Slot) -> *mut Plane {
        debug_assert_eq!(slot.0 & Slot::CONSTANT, 0);
        self.banks[0].wrapping_add(slot.0 as usize).cast()
    }

    /// The lanes of a register of the running function.
    #[inline(always)]
    pub fn words_mut(&mut self, slot: Slot) -> &mut [u32; LANES] {
        // SAFETY: the decoder gives out only destinations inside the frame, which this warp owns.
        unsafe { &mut (*self.register(slot)).0 }
    }

    /// A predicate of the running function.
    #[inline(always)]
    pub fn flag(&self, slot: Slot) -> u32 {
        debug_assert!(slot.0 < self.code.flags);
        // SAFETY: the decoder gives out only flags inside the frame.
        unsafe { *self.flags.add(slot.0 as usize) }
    }

    /// Sets some lanes of a predicate of the running function.
    #[inline(always)]
    pub fn set_flag(&mut self, slot: Slot, value: u32, mask: u32) {
        let merged = (self.flag(slot) & !mask) | (value & mask);
        // SAFETY: the decoder gives out only flags inside the frame.
        unsafe { *self.flags.add(slot.0 as usize) = merged };
    }

    /// One lane of an operand of up to 64 bits.
    #[inline]
    pub fn get(&self, argument: Argument, lane: usize) -> u64 {
        let word = |plane| u64::from(self.words(argument.slot.plane(plane))[lane % LANES]);
        match argument.class {
            Class::Flag => u64::from(self.flag(argument.slot) >> lane & 1),
            Class::Word => word(0),
            Class::Wide | Class::Quad => word(0) | word(1) << 32,
        }
    }

    /// Sets one lane of a register of up to 64 bits.
    #[inline]
    pub fn set(&mut self, argument: Argument, lane: usize, value: u64) {
        if argument.class == Class::Flag {
            return self.set_flag(argument.slot, u32::from(value != 0) << lane, 1 << lane);
        }
        self.words_mut(argument.slot)[lane % LANES] = value as u32;
        if argument.class != Class::Word {
            self.words_mut(argument.slot.plane(1))[lane % LANES] = (value >> 32) as u32;
        }
    }

    /// The warp's block.
    #[inline(always)]
    pub fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.warp.rank]
    }

    /// Notes that an instruction saw what a waiting thread would see.
    pub fn stall(&mut self) {
        self.stalls += 1;
    }

    /// Notes what a load or atomic that could be polling has seen. The same again counts as a stall.
    #[inline]
    pub fn poll(&mut self, ip: Ip, address: u64, value: u64) {
        let seen = (ip.addr() as u64 ^ address.rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ value;
        let last = &mut self.warp.polls[ip.addr() / size_of::<Op>() % Warp::POLL_SITES];
        self.stalls += u32::from(*last == seen);
        *last = seen;
    }

    /// Counts a backward jump, and says whether the strand should give way.
    #[inline(always)]
    pub fn must_yield(&mut self) -> bool {
        self.budget -= 1;
        self.budget < 0 || self.is_spinning()
    }

    pub(super) fn is_spinning(&self) -> bool {
        self.stalls >= STALL_LIMIT
    }

    /// `threadIdx` of a lane.
    pub fn thread_id(&self, lane: usize) -> [u32; 3] {
        self.grid.thread_ids[self.warp.index].each_ref().map(|plane| plane.0[lane])
    }

    /// Ends the launch, blaming the operation at `ip`.
    #[cold]
    pub fn fail(&mut self, ip: Ip, stop: Stop) -> Ip {
        let (lane, kind) = *stop.0;
        let index = (ip.addr() - self.code.ops.as_ptr().addr()) / size_of::<Op>();
        self.outcome = Outcome::Faulted(Box::new(Fault {
            kind,
            function: self.code.name.clone(),
            line: self.code.lines[index],
            block: self.blocks[self.warp.rank].id(),
            thread: self.thread_id(lane),
        }));
        STOP
    }
}

impl Slot {
    /// A later plane of the same register.
    #[inline(always)]
    pub fn plane(self, index: u32) -> Self {
        Self(self.0 + index * crate::code::PLANE_BYTES as u32)
    }
}
