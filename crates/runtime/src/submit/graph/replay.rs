//! Replays. One in which nothing has changed costs one comparison for each object.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsan_capability::{Violation, device};
use capsan_cuda_abi::*;
use capsan_events::{Check, Finding};
use capsan_host::report;
use capsan_ledger::{Order, Origin};
use rustc_hash::FxHashMap;

use super::kernel::KernelNode;
use super::node::{Node, Watched, Work};
use super::traces::Traces;
use crate::code::Plan;
use crate::context::{Describe, Fence, Found, LaunchRecord, Object, Queue, Stream, Submission, Use};
use crate::driver::{self, Forward, Status, twice};
use crate::faults::calls;
use crate::submit::Runtime;
use crate::submit::host_blocks::HostSide;
use crate::submit::job::Job;

/// One executable graph.
pub struct Executable {
    /// The driver's handle.
    pub handle: CUgraphExec,
    /// Its twins were put in place before it was instantiated, and stay. Either kernels may launch it, so that the host
    /// sees neither its replays nor a time to change it, or the driver does not let a node change its kernel.
    pub is_fixed: bool,
    /// Its nodes, in the order of a walk.
    pub nodes: Vec<Node>,
    /// What a replay needs of the nodes. It is `None` when they have changed.
    pub summary: Option<Summary>,
    /// Where its nodes say what they used.
    pub traces: Traces,
}

/// All that a replay needs, gathered from the nodes.
#[derive(Default)]
pub struct Summary {
    job: Job,
    watched: Vec<Watched>,
    /// The program's habits that the nodes were planned for.
    planned_for: [bool; 3],
    /// How many textures were stale then, which matters only if some node uses one.
    stale_textures: usize,
    has_textures: bool,
    /// When this has passed, the last replay may have proved something.
    proving: Option<Fence>,
    counters: Vec<(&'static AtomicU64, u64)>,
    launches: u64,
    /// Words are given by their index among the graph's.
    uses: Vec<(Object, Use)>,
    /// The nodes that need attention at every replay.
    notable: Vec<usize>,
    /// Those that copy to or from the host's heap.
    on_host: Vec<usize>,
    /// Whether some node that looks pointers up leaves no touches.
    lacks_touches: bool,
    has_twins: bool,
    wants_words: bool,
    /// A node that has lost some authority and could not be changed.
    outdated: Option<usize>,
}

impl Executable {
    /// Launches the graph with `forward`.
    pub fn replay(&mut self, runtime: &'static Runtime, queue: &Queue, forward: impl Forward) -> Status {
        let summary = self.summary.take().unwrap_or_else(|| self.refresh(runtime));
        for node in self.notable(&summary) {
            if let Work::Await(event) = node.work {
                runtime.await_event(event, queue);
            }
        }
        let submission = runtime.ledger.submit(queue);
        let changed_blocks = summary.on_host.iter().filter(|&&index| self.nodes[index].follow_blocks(runtime)).count();
        let is_current = |summary: &Summary| {
            changed_blocks == 0
                && summary.planned_for == runtime.ledger.habits()
                && (!summary.has_textures || summary.stale_textures == runtime.stale_textures())
                && !summary.proving.as_ref().is_some_and(Fence::has_passed)
                && !summary.watched.iter().any(Watched::has_changed)
        };
        let mut summary = if is_current(&summary) { summary } else { self.refresh(runtime) };
        let status = self.submit(runtime, &mut summary, submission, forward);
        self.summary = Some(summary);
        status
    }

    /// Brings every node up to date with its objects and with the twins and proofs that there are now.
    pub fn refresh(&mut self, runtime: &'static Runtime) -> Summary {
        let mut summary = Summary {
            planned_for: runtime.ledger.habits(),
            stale_textures: runtime.stale_textures(),
            ..Summary::default()
        };
        let (mut watched, mut counters, handle) = (FxHashMap::default(), FxHashMap::default(), self.handle);
        self.traces.prepare_all(runtime, &mut self.nodes, self.is_fixed);
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.is_enabled) {
            node.watch(runtime, &mut watched);
            summary.on_host.extend((!node.on_host().is_empty()).then_some(index));
            let (place, is_bad) = (node.place, node.is_bad(runtime));
            if is_bad && !node.calls.is_empty() {
                // A call may have any number of nodes, which cannot be left out one by one.
                summary.outdated = Some(index);
                summary.notable.push(index);
                continue;
            } else if is_bad != node.is_stopped {
                match cuda!(cuGraphNodeSetEnabled(handle, place.node, (!is_bad).into())) {
                    Ok(()) => node.is_stopped = is_bad,
                    Err(_) => summary.outdated = Some(index),
                }
            }
            match &mut node.work {
                Work::Kernel(kernel) => {
                    let set = |parameters: &CUDA_KERNEL_NODE_PARAMS| match place.node {
                        CUgraphNode::NULL => Err(CUresult::INVALID_VALUE),
                        node => twice(|| cuda!(cuGraphExecKernelNodeSetParams_v2(handle, node, parameters))),
                    };
                    if kernel.plan(place.is_addressable() && !self.is_fixed, &set).is_err() {
                        summary.outdated = summary.outdated.or(kernel.freed_root().map(|_| index));
                    }
                    summary.has_textures |= matches!(&kernel.bound.instance.plan, Plan::Checked(twins) if twins.general.kernel.has_textures);
                    let Some(run) = &kernel.run else { continue };
                    counters.entry(run.counter.as_ptr()).or_insert((run.counter, 0)).1 += 1;
                    summary.job.add(run, &kernel.bound.arguments);
                    summary.launches += 1;
                    summary.has_twins |= run.choice.twin.is_some();
                    summary.wants_words |= run.choice.wants_words;
                    summary.lacks_touches |=
                        kernel.channel == 0 && run.choice.twin.is_some_and(|twin| twin.kernel.looks_up);
                }
                Work::Copy(copy) if !is_bad => {
                    summary.job.may_signal |= copy.sides.iter().any(|(side, found)| side.may_signal(found))
                }
                Work::Opaque => (summary.job.may_wait, summary.job.may_signal) = (true, true),
                Work::Other => {}
                _ => summary.notable.push(index),
            }
        }
        // An allocation that the graph itself frees is never seen from outside.
        let freed = |base| self.nodes.iter().any(|node| matches!(node.work, Work::Free(pointer) if pointer == base));
        summary.notable.retain(|&index| !matches!(self.nodes[index].work, Work::Allocate(base, _) if freed(base)));
        let (watched, counters) = (watched.into_values().collect(), counters.into_values().collect());
        Summary { watched, counters, uses: self.uses(), ..summary }
    }

    fn submit(
        &mut self,
        runtime: &'static Runtime,
        summary: &mut Summary,
        mut submission: Submission,
        forward: impl Forward,
    ) -> Status {
        let queue = submission.queue;
        for node in self.notable(summary) {
            if let Work::Allocate(base, size) = node.work {
                runtime.revive(base, size);
            } else if let Some((side, violation, found, moment)) = node.bad_side(runtime) {
                calls::bad_copy(runtime, side, violation, found, moment);
            }
            node.on_host().iter().for_each(HostSide::report);
        }
        if let Some(index) = summary.outdated {
            return if self.nodes[index].report_outdated(runtime) { Ok(()) } else { forward() };
        }
        if summary.has_twins {
            runtime.number_replay(queue);
        }
        if let Err(error) = runtime.prepare(&mut submission, &summary.job, None)
            && !driver::is_final(error)
            && self.kernels().filter_map(|kernel| kernel.refusal.replace(error).is_none().then_some(())).count() > 0
        {
            *summary = self.refresh(runtime);
            return self.submit(runtime, summary, submission, forward);
        }
        let (number, mut job) = (runtime.number_launches(summary.launches), summary.job);
        job.launch.iter_mut().for_each(|launch| launch.number = number);
        let has_followed = self.traces.follow_last_replay(queue);
        let keeps_touches = has_followed && job.looks_up && !summary.lacks_touches;
        let channel = keeps_touches.then(|| self.traces.number_replay(queue, number)).flatten();
        runtime.in_turn(queue, || queue.order.tick() + 1, || runtime.now("cuGraphLaunch"), forward)?;

        summary.counters.iter().for_each(|(counter, launches)| _ = counter.fetch_add(*launches, Ordering::Relaxed));
        let words = self.traces.keep_words(queue, summary.wants_words, has_followed);
        let uses = summary.uses.iter().map(|(object, used)| (object, used.with_words_at(words)));
        let point = runtime.record(submission, &job, channel, uses);
        self.traces.last_replay = Some(point.clone());
        // A graph that can tell the host how far it has got may have ordered a free before its own end.
        let is_mute = !job.may_signal && !self.notable(summary).any(|node| matches!(node.work, Work::Record(_)));
        let copies = summary.on_host.iter().map(|&index| &self.nodes[index]).filter(|node| !node.is_stopped);
        let sides = copies.flat_map(|node| {
            node.on_host().iter().filter_map(move |side| side.transfer(is_mute && !node.place.is_conditional))
        });
        runtime.watch_blocks(queue, sides);
        if let Some(position) = words {
            *self.traces.last_words.lock() = Some((position, Fence { queue: Arc::clone(queue), point: point.clone() }));
        }
        for node in self.notable(summary) {
            match node.work {
                Work::Record(event) => runtime.record_event(event, queue),
                Work::Free(pointer) => runtime.end_graph_allocation(pointer),
                _ => {}
            }
        }
        if std::mem::take(&mut summary.job.would_prove) {
            let end = summary.proving.insert(Fence { queue: Arc::clone(queue), point });
            for kernel in self.kernels() {
                if let (Some(run), Some(twins)) =
                    (kernel.run.as_ref().filter(|run| run.choice.would_prove), kernel.twins())
                    && (kernel.words(run).is_none() || words.is_some())
                {
                    let usage = kernel.words(run).zip(words).map(|((index, _), position)| position + index);
                    twins.proofs.propose(
                        &kernel.bound.arguments.key,
                        &LaunchRecord { number, ..run.launch },
                        end,
                        usage,
                    );
                }
            }
        }
        Ok(())
    }

    fn notable(&self, summary: &Summary) -> impl Iterator<Item = &Node> {
        summary.notable.iter().map(|&index| &self.nodes[index])
    }

    fn kernels(&mut self) -> impl Iterator<Item = &mut KernelNode> {
        let enabled = self.nodes.iter_mut().filter(|node| node.is_enabled);
        enabled.filter_map(|node| if let Work::Kernel(kernel) = &mut node.work { Some(&mut **kernel) } else { None })
    }

    /// Each live object, with one node that is sure to use it, or else all those that may.
    fn uses(&self) -> Vec<(Object, Use)> {
        let mut all = FxHashMap::<u64, (Object, Vec<Use>)>::default();
        let mut note = |(object, used): (&Object, Use)| {
            if object.is_live() && !object.is_forgotten() {
                all.entry(object.history().generation).or_insert_with(|| (object.clone(), Vec::new())).1.push(used);
            }
        };
        for node in self.nodes.iter().filter(|node| node.is_enabled) {
            if let Work::Kernel(kernel) = &node.work
                && let Some(run) = &kernel.run
            {
                for (object, used) in run.uses(&kernel.bound.arguments, kernel.words(run).map(|(index, _)| index)) {
                    let may_be_skipped = node.place.is_conditional && matches!(used, Use::Certain(_));
                    note((object, if may_be_skipped { Use::Silent } else { used }));
                }
            }
            for copy in node.copies() {
                for (side, found) in &copy.sides {
                    if let Found::Object(object, _) = found {
                        let is_sure = !node.place.is_conditional && side.is_sure;
                        note((object, if is_sure { side.use_of(object, copy.moment) } else { Use::Silent }));
                    }
                }
            }
        }
        all.into_values().flat_map(|(object, uses)| Use::merge(uses).map(move |used| (object.clone(), used))).collect()
    }
}

impl Node {
    /// Reports what the node would do that can be stopped only by leaving the whole replay out, if there is such a thing.
    fn report_outdated(&self, runtime: &Runtime) -> bool {
        if self.is_bad(runtime) {
            return true;
        }
        let Work::Kernel(kernel) = &self.work else { return false };
        let Some((launch, site, object)) = kernel.freed_root() else { return false };
        report::folded((Check::Lifetime, launch.kernel.number, site, launch.stack), 0, || {
            launch.at_site(
                site,
                Finding { object: Some(object.describe()), ..Finding::of_violation(Violation::Lifetime) },
            )
        });
        true
    }
}

impl Runtime {
    /// Lets twins tell the next replay from the last. If that fails, its faults count as more threads of the last one's.
    fn number_replay(&self, stream: &Stream) {
        let (_entered, field) =
            (stream.context.enter(), stream.context.block + offset_of!(device::Context, replay) as u64);
        let _ = driver::write_value(stream.handle, field, self.graphs.replays.fetch_add(1, Ordering::Relaxed) + 1);
    }

    /// Each replay makes a graph's allocations anew.
    fn revive(&self, base: u64, size: u64) {
        let is_it = |object: &Object| object.is_live() && (object.base(), object.size()) == (base, size);
        if !self.ledger.nest(base).iter().skip(1).any(is_it) {
            self.track_graph_allocation(base, size, 0, self.now("cuGraphLaunch"));
        }
    }

    fn end_graph_allocation(&'static self, pointer: u64) {
        if let Some(object) =
            self.ledger.nest(pointer).get(1).filter(|it| matches!(it.origin(), Origin::GraphAllocation(_)))
        {
            self.end_life(object, self.now("cuGraphLaunch"), Order::Owner);
        }
    }
}
