//! Replays. One in which nothing has changed costs one comparison for each object.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsan_cuda_abi::*;
use capsan_events::{Check, Finding, Kind};
use rustc_hash::FxHashMap;

use super::node::{KernelNode, Node, Watched, Work};
use super::walk::Place;
use crate::code::{self, Plan};
use crate::driver::Status;
use crate::fence::{Fence, Mark};
use crate::hook::Forward;
use crate::launch::{self, Entry, Launch, Launcher};
use crate::memory::{self, Evidence, Found, Moment, Object, Origin, Use};
use crate::stream::Stream;
use crate::{report, wait};

/// One executable graph.
pub struct Executable {
    /// The driver's handle.
    pub handle: CUgraphExec,
    /// Kernels may launch it, so the host sees neither its replays nor a time to change it.
    pub is_device_launched: bool,
    /// Its nodes, in the order of [`walk`](super::walk::walk).
    pub nodes: Vec<Node>,
    /// What a replay needs of the nodes. It is `None` when they have changed.
    pub summary: Option<Summary>,
    /// Raised during a replay.
    pub launcher: Launcher,
}

/// All that a replay needs, gathered from the nodes.
#[derive(Default)]
pub struct Summary {
    watched: Vec<Watched>,
    improvements: u64,
    /// When this is reached, the last replay may have proved something.
    proving: Option<Mark>,
    counters: Vec<(&'static AtomicU64, u64)>,
    launches: u64,
    /// The launch that stands for a replay.
    launch: Option<Launch>,
    /// For each object, a node that uses it, and which of its roots or sides that is.
    uses: Vec<(Object, usize, usize)>,
    /// The nodes that need attention at every replay.
    notable: Vec<usize>,
    looks_up: bool,
    allocates: bool,
    would_prove: bool,
    /// A node that has lost some authority and could not be changed.
    outdated: Option<usize>,
}

impl Executable {
    /// Launches the graph with `forward`.
    pub fn replay(&mut self, stream: &Arc<Stream>, forward: impl Forward) -> Status {
        let is_current = |summary: &Summary| {
            summary.improvements == code::improvements()
                && !summary.proving.as_ref().is_some_and(Mark::is_reached)
                && !summary.watched.iter().any(Watched::has_changed)
        };
        let mut summary = self.summary.take().filter(is_current).unwrap_or_else(|| self.refresh());
        let status = self.submit(&mut summary, stream, forward);
        self.summary = Some(summary);
        status
    }

    fn submit(&self, summary: &mut Summary, stream: &Arc<Stream>, forward: impl Forward) -> Status {
        let notable = || summary.notable.iter().map(|&index| &self.nodes[index]);
        for node in notable() {
            match node.work {
                Work::Await(event) => wait::await_event(event, stream),
                Work::Allocate(base, size) => revive(base, size),
                _ => _ = node.is_bad(true),
            }
        }
        if let Some(index) = summary.outdated {
            return self.nodes[index].report_outdated().map_or_else(forward, Ok);
        }
        let wants_mark =
            summary.launch.is_some_and(|launch| launch.kernel.tables.is_none()) && launch::before_unchecked();
        launch::before_twin(stream, summary.allocates, summary.looks_up)?;
        let status = forward();
        let point = stream.order.enqueue();
        if summary.looks_up {
            stream.lookers.launched(&point);
        }
        status?;

        summary.counters.iter().for_each(|(counter, launches)| _ = counter.fetch_add(*launches, Ordering::Relaxed));
        let number = launch::take_numbers(summary.launches);
        for (object, node, index) in &summary.uses {
            match &self.nodes[*node].work {
                Work::Kernel(kernel) => {
                    let Plan::Checked(twins) = &kernel.bound.instance.plan else { continue };
                    let launch = Launch { kernel: twins.general.identity, ..kernel.launch };
                    let evidence = Evidence::Site(twins.general.kernel.roots[*index].first_site);
                    object.note_use(&point, || Use::Launch { launch, stream: Arc::clone(stream), evidence });
                }
                Work::Copy(copy) => copy.sides[*index].0.note_use(object, &point, stream, || copy.moment),
                _ => {}
            }
        }
        for node in notable() {
            match node.work {
                Work::Record(event) => wait::record(event, stream),
                Work::Free(pointer) => end_allocation(pointer),
                _ => {}
            }
        }
        let mark = (summary.would_prove || wants_mark || stream.context.faults.have_happened())
            .then(|| stream.mark())
            .flatten();
        if let (true, Some(mark)) = (std::mem::take(&mut summary.would_prove), &mark) {
            self.propose(number, mark);
            summary.proving = Some(mark.clone());
        }
        if let Some(launch) = summary.launch {
            launch::record(Entry {
                launch: Launch { number, ..launch },
                stream: Arc::clone(stream),
                fence: Fence { point, mark },
            });
        }
        Ok(())
    }

    fn propose(&self, number: u64, mark: &Mark) {
        for node in self.nodes.iter().filter(|node| node.is_enabled && !node.is_stopped) {
            if let Work::Kernel(kernel) = &node.work
                && let (true, Plan::Checked(twins)) = (kernel.would_prove, &kernel.bound.instance.plan)
            {
                twins.proofs.propose(&kernel.bound.arguments.key, &Launch { number, ..kernel.launch }, mark, None);
            }
        }
    }

    /// Brings every node up to date with its objects and with the twins and proofs that there are now.
    pub fn refresh(&mut self) -> Summary {
        let mut summary = Summary { improvements: code::improvements(), ..Summary::default() };
        let (mut watched, mut counters, mut uses) = (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
        let handle = self.handle;
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.is_enabled) {
            node.watch(&mut watched);
            let (place, is_bad) = (node.place, node.is_bad(false));
            if is_bad != node.is_stopped {
                match cuda!(cuGraphNodeSetEnabled(handle, place.node, (!is_bad).into())) {
                    Ok(()) => node.is_stopped = is_bad,
                    Err(_) => summary.outdated = Some(index),
                }
            }
            if is_bad || !matches!(node.work, Work::Kernel(_) | Work::Copy(_) | Work::Other) {
                summary.notable.push(index);
            }
            let mut note_use = |which: usize, object: &Object| {
                if object.is_live() && !object.is_forgotten() {
                    uses.insert(object.history().generation, (object.clone(), index, which));
                }
            };
            match &mut node.work {
                Work::Kernel(kernel) => {
                    let set = |parameters: &CUDA_KERNEL_NODE_PARAMS| match place.node {
                        CUgraphNode::NULL => Err(CUresult::INVALID_VALUE),
                        node => cuda!(cuGraphExecKernelNodeSetParams_v2(handle, node, parameters)),
                    };
                    if kernel.plan(is_addressable(place) && !self.is_device_launched, &set).is_err() {
                        summary.outdated = summary.outdated.or(kernel.freed_root().map(|_| index));
                    }
                    let objects = kernel.bound.arguments.objects.iter().enumerate();
                    objects.for_each(|(root, object)| object.iter().for_each(|object| note_use(root, object)));
                    if let Some(counter) = kernel.counter {
                        counters.entry(counter.as_ptr()).or_insert((counter, 0)).1 += 1;
                    }
                    summary.add(kernel);
                }
                Work::Copy(copy) => {
                    for (side, (_, found)) in copy.sides.iter().enumerate() {
                        if let Found::Object(object, _) = found {
                            note_use(side, object);
                        }
                    }
                }
                _ => {}
            }
        }
        // An allocation that the graph itself frees is never seen from outside.
        let freed = |base| self.nodes.iter().any(|node| matches!(node.work, Work::Free(pointer) if pointer == base));
        summary.notable.retain(|&index| !matches!(self.nodes[index].work, Work::Allocate(base, _) if freed(base)));
        let (watched, counters) = (watched.into_values().collect(), counters.into_values().collect());
        Summary { watched, counters, uses: uses.into_values().collect(), ..summary }
    }
}

impl Summary {
    fn add(&mut self, kernel: &KernelNode) {
        self.launches += 1;
        self.would_prove |= kernel.would_prove;
        self.looks_up |= kernel.loaded.is_some_and(|loaded| loaded.kernel.looks_up);
        self.allocates |= kernel.loaded.is_some_and(|loaded| loaded.kernel.allocates);
        if self.launch.is_none_or(|launch| launch.kernel.tables.is_some()) {
            self.launch = Some(kernel.launch);
        }
    }
}

impl KernelNode {
    fn freed_root(&self) -> Option<(usize, &Object)> {
        let objects = self.bound.arguments.objects.iter().enumerate();
        objects.filter_map(|(root, object)| Some((root, object.as_ref()?))).find(|(_, object)| !object.is_live())
    }
}

impl Node {
    /// Reports what a node would do that can be stopped only by leaving the whole replay out, if there is such a thing.
    fn report_outdated(&self) -> Option<()> {
        if let Work::Kernel(kernel) = &self.work
            && let (Some((root, object)), Plan::Checked(twins)) = (kernel.freed_root(), &kernel.bound.instance.plan)
        {
            let (launch, site) = (
                Launch { kernel: twins.general.identity, ..kernel.launch },
                twins.general.kernel.roots[root].first_site,
            );
            report::folded((Check::Lifetime, launch.kernel.number, site, launch.stack), 0, || {
                launch.at_site(
                    site,
                    Finding {
                        object: Some(object.describe()),
                        ..Finding::new(Kind::UseAfterFree, Some(Check::Lifetime))
                    },
                )
            });
            return Some(());
        }
        self.is_bad(false).then_some(())
    }
}

/// Whether the driver lets a node of an executable graph be changed.
pub fn is_addressable(place: Place) -> bool {
    place.within.is_none() && !place.node.is_null()
}

/// Each replay makes a graph's allocations anew.
fn revive(base: u64, size: u64) {
    let is_it = |object: &Object| object.is_live() && (object.base(), object.size()) == (base, size);
    if !memory::nest(base).iter().skip(1).any(is_it) {
        memory::graph_allocation(base, size, 0, Moment::now("cuGraphLaunch"));
    }
}

fn end_allocation(pointer: u64) {
    if let Some(object) =
        memory::nest(pointer).get(1).filter(|object| matches!(object.history().origin, Origin::GraphAllocation(_)))
    {
        memory::kill(object, Moment::now("cuGraphLaunch"));
    }
}
