//! Executable graphs. A replay in which nothing has changed costs one comparison for each object.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsan_cuda_abi::*;
use capsan_events::{Check, Finding, Kind};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::binding::{self, BoundCopy, BoundKernel};
use super::node::{KernelNode, Node, Watched, Work};
use super::walk::{self, Place};
use crate::code::{self, Plan};
use crate::context::Context;
use crate::driver::Status;
use crate::fence::{Fence, Mark};
use crate::hook::Forward;
use crate::launch::{self, Entry, Given, Launch, Launcher};
use crate::memory::{self, Evidence, Found, Moment, Object, Origin, Side, Use};
use crate::stack::StackId;
use crate::stream::{self, Stream};
use crate::{report, wait};

struct Executable {
    handle: CUgraphExec,
    /// Kernels may launch it, so the host sees neither its replays nor a time to change it.
    is_device_launched: bool,
    nodes: Vec<Node>,
    /// What a replay needs of the nodes. It is `None` when they have changed.
    summary: Option<Summary>,
    launcher: Launcher,
}

#[derive(Default)]
struct Summary {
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

#[derive(Default)]
struct Graphs {
    /// Each executable graph, and the graph that it was instantiated from.
    executables: FxHashMap<CUgraphExec, (Arc<Mutex<Executable>>, CUgraph)>,
    /// Graphs that the program has destroyed. They are kept because only their nodes can name an executable's.
    orphans: Vec<CUgraph>,
}

static GRAPHS: RwLock<Graphs> =
    RwLock::new(Graphs { executables: FxHashMap::with_hasher(FxBuildHasher), orphans: Vec::new() });

/// Instantiates a graph with `make`.
pub fn instantiate(graph: CUgraph, flags: u64, make: impl FnOnce() -> Status<CUgraphExec>) -> Status {
    let is_device_launched = flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0;
    let Ok(places) = walk::walk(graph) else { return make().map(drop) };
    let mut nodes: Vec<_> = places.into_iter().map(Node::read).collect();
    let handle = with_twins_in_place(&mut nodes, |_, node| is_device_launched || node.place.within.is_some(), make)?;
    let mut executable = Executable { handle, is_device_launched, nodes, summary: None, launcher: Launcher::default() };
    executable.summary = Some(executable.refresh());
    GRAPHS.write().executables.insert(handle, (Arc::new(Mutex::new(executable)), graph));
    Ok(())
}

/// Gives an executable graph, or one child graph `within` it, the parameters of `graph`.
pub fn update(handle: CUgraphExec, within: Option<CUgraphNode>, graph: CUgraph, forward: impl Forward) -> Status {
    let (Some(executable), Ok(places)) = (get(handle), walk::walk(graph)) else { return forward() };
    let executable = &mut *executable.lock();
    let mut old: Vec<_> =
        executable.nodes.iter_mut().filter(|node| within.is_none() || node.place.within == within).collect();
    if !old.iter().map(|node| node.place.kind).eq(places.iter().map(|place| place.kind)) {
        // The driver will refuse. If it does not, the nodes can no longer be told apart, and so run as they are.
        return forward().inspect(|()| _ = GRAPHS.write().executables.remove(&handle));
    }
    let mut new: Vec<_> = places.into_iter().map(Node::read).collect();
    let in_place = |index: usize, _: &Node| executable.is_device_launched || !is_addressable(old[index].place);
    with_twins_in_place(&mut new, in_place, forward)?;
    for (old, new) in std::iter::zip(&mut old, new) {
        old.work = new.work;
    }
    executable.summary = None;
    Ok(())
}

/// Notes that the program has given one node another kernel or other arguments.
///
/// # Safety
/// The arguments are those of the kernel.
pub unsafe fn set_kernel(handle: CUgraphExec, node: CUgraphNode, parameters: &CUDA_KERNEL_NODE_PARAMS) {
    // SAFETY: the caller vouches for them.
    let given = unsafe { Given::new(parameters.kernelParams, parameters.extra) };
    let bound = binding::instance_of(parameters).map(|instance| BoundKernel::new(instance, given, StackId::capture()));
    let work = bound.map_or(Work::Other, |bound| Work::Kernel(KernelNode::new(bound, parameters, node)));
    change(handle, node, |node| node.work = work);
}

/// Notes that the program has given one node another copy or fill.
pub fn set_copy(call: &'static str, handle: CUgraphExec, node: CUgraphNode, sides: &[Side]) {
    change(handle, node, |node| node.work = Work::Copy(BoundCopy::new(call, sides)));
}

/// Notes that the program has given one node another event.
pub fn set_event(handle: CUgraphExec, node: CUgraphNode, event: CUevent) {
    change(handle, node, |node| {
        if let Work::Await(old) | Work::Record(old) = &mut node.work {
            *old = event;
        }
    });
}

/// Notes that the program has enabled or disabled a node.
pub fn set_enabled(handle: CUgraphExec, node: CUgraphNode, is_enabled: bool) {
    change(handle, node, |node| (node.is_enabled, node.is_stopped) = (is_enabled, false));
}

/// Replays a graph.
pub fn launch(handle: CUgraphExec, stream: CUstream, forward: impl Forward) -> Status {
    let Some(stream) = stream::get(stream).ok().filter(|stream| !stream.is_capturing()) else { return forward() };
    let Some(executable) = get(handle) else {
        forward()?;
        launch::count_unseen(CUfunction::NULL, stream.handle, "capsan could not read its graph");
        return Ok(());
    };
    let mut executable = executable.lock();
    let launcher = executable.launcher.clone();
    launcher.while_launching(|| executable.replay(&stream, forward))?;
    drop(executable);
    launch::block_if_asked(&stream);
    Ok(())
}

/// Destroys an executable graph, and its source if the program has done with that too.
pub fn destroy(handle: CUgraphExec, forward: impl Forward) -> Status {
    crate::faults::drain_all();
    let removed = GRAPHS.write().executables.remove(&handle);
    let status = forward();
    if let Some((_, source)) = removed
        && GRAPHS.write().orphans.extract_if(.., |orphan| *orphan == source).count() > 0
    {
        let _ = destroy_graph(source);
    }
    status
}

/// Destroys a graph, once no executable graph needs its nodes.
pub fn destroy_graph(graph: CUgraph) -> Status {
    let mut graphs = GRAPHS.write();
    if graphs.orphans.contains(&graph) {
        return Err(CUresult::INVALID_VALUE);
    }
    if graphs.executables.values().any(|(_, source)| *source == graph) {
        graphs.orphans.push(graph);
        return Ok(());
    }
    drop(graphs);
    binding::forget(walk::walk(graph).unwrap_or_default().into_iter().map(|place| place.node));
    cuda!(cuGraphDestroy(graph))
}

/// Destroys one node of a graph.
pub fn destroy_node(node: CUgraphNode, forward: impl Forward) -> Status {
    forward()?;
    binding::forget(std::iter::once(node));
    for executable in all() {
        let nodes = &mut executable.lock().nodes;
        let gone = nodes.iter_mut().filter(|other| other.place.node == node || other.place.within == Some(node));
        gone.for_each(|gone| gone.place.node = CUgraphNode::NULL);
    }
    Ok(())
}

/// Forgets the executable graphs whose kernels were in a context that is gone.
pub fn context_ended(context: &Context) {
    let is_in_it = |node: &Node| match &node.work {
        Work::Kernel(kernel) => {
            matches!(&kernel.bound.instance.plan, Plan::Checked(twins) if twins.context.handle == context.handle)
        }
        _ => false,
    };
    for executable in all() {
        let executable = executable.lock();
        if executable.nodes.iter().any(is_in_it) {
            let graphs = &mut *GRAPHS.write();
            let source = graphs.executables.remove(&executable.handle).map(|(_, source)| source);
            graphs.orphans.retain(|&orphan| Some(orphan) != source);
        }
    }
}

/// Shows `visit` the pointers that executable graphs hold.
pub fn words(visit: &mut dyn FnMut(u64)) {
    // A graph that another thread is using keeps its words in host memory, which is swept too.
    for executable in all() {
        for node in executable.try_lock().iter().flat_map(|executable| &executable.nodes) {
            match &node.work {
                Work::Kernel(kernel) => kernel.bound.arguments.words().iter().for_each(|&word| visit(word)),
                Work::Copy(copy) => copy.sides.iter().for_each(|(side, _)| visit(side.pointer)),
                _ => {}
            }
        }
    }
}

impl Executable {
    fn replay(&mut self, stream: &Arc<Stream>, forward: impl Forward) -> Status {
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
    fn refresh(&mut self) -> Summary {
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
                if !object.is_forgotten() {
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

/// Puts the twins of the chosen nodes in the program's own graph for the length of one call.
///
/// That is for nodes which the driver may not let capsan change afterwards. The others are left alone, since changing a
/// node frees the arguments that the program may have read from it.
fn with_twins_in_place<T>(
    nodes: &mut [Node],
    chosen: impl Fn(usize, &Node) -> bool,
    call: impl FnOnce() -> Status<T>,
) -> Status<T> {
    let mut changed = Vec::new();
    for (_, node) in nodes.iter_mut().enumerate().filter(|(index, node)| chosen(*index, node)) {
        node.watch(&mut FxHashMap::default());
        let handle = node.place.node;
        let set = move |parameters: &CUDA_KERNEL_NODE_PARAMS| cuda!(cuGraphKernelNodeSetParams_v2(handle, parameters));
        if let Work::Kernel(kernel) = &mut node.work {
            kernel.plan(false, &set)?;
            changed.push((kernel, set));
        }
    }
    let result = call();
    changed.into_iter().try_for_each(|(kernel, set)| kernel.put_back(&set))?;
    result
}

fn is_addressable(place: Place) -> bool {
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

fn change(handle: CUgraphExec, node: CUgraphNode, change: impl FnOnce(&mut Node)) {
    if let Some(executable) = get(handle) {
        let executable = &mut *executable.lock();
        executable.nodes.iter_mut().find(|other| other.place.node == node).map(change);
        executable.summary = None;
    }
}

fn get(handle: CUgraphExec) -> Option<Arc<Mutex<Executable>>> {
    GRAPHS.read().executables.get(&handle).map(|(executable, _)| Arc::clone(executable))
}

fn all() -> Vec<Arc<Mutex<Executable>>> {
    GRAPHS.read().executables.values().map(|(executable, _)| Arc::clone(executable)).collect()
}
