//! One node of an executable graph, and how it is kept in step with its objects.

use capsan_capability::{Capability, Violation};
use capsan_cuda_abi::*;
use capsan_events::Loss;
use capsan_ledger::Origin;
use rustc_hash::FxHashMap;

use super::binding::{BoundCopy, BoundKernel};
use super::kernel::KernelNode;
use super::walk::Place;
use crate::code::{Plan, arguments};
use crate::context::{Found, Moment, Object};
use crate::driver::Status;
use crate::driver::fallback::OrLose;
use crate::memory::Side;
use crate::submit::Runtime;
use crate::submit::host_blocks::HostSide;

/// One node.
pub struct Node {
    /// Where it is in the graph that was instantiated. The handle is null once that node has been destroyed.
    pub place: Place,
    /// What it does.
    pub work: Work,
    /// The calls of libraries that it is the last node of.
    pub calls: Vec<BoundCopy>,
    /// Whether the program wants it to run.
    pub is_enabled: bool,
    /// Whether capsan has disabled it.
    pub is_stopped: bool,
}

/// What a node does, as far as memory goes.
pub enum Work {
    /// Runs a kernel.
    Kernel(Box<KernelNode>),
    /// Copies or fills.
    Copy(BoundCopy),
    /// Allocates these bytes.
    Allocate(u64, u64),
    /// Frees an allocation node's memory.
    Free(u64),
    /// Waits for an event.
    Await(CUevent),
    /// Records one.
    Record(CUevent),
    /// Runs a host function, or waits for or writes something that capsan does not follow.
    Opaque,
    /// Nothing that matters.
    Other,
}

/// An object as it was when the nodes were last brought up to date.
pub struct Watched(Object, Capability, bool);

impl Node {
    /// Reads a node of the program's graph.
    pub fn read(runtime: &'static Runtime, place: Place) -> Self {
        let node = place.node;
        let event = |read: &dyn Fn(*mut CUevent) -> Status| {
            let mut event = CUevent::NULL;
            read(&raw mut event).or_lose(Loss::GraphNodes).map(|()| event)
        };
        let calls = runtime.graphs.calls.lock().get(&node).cloned().unwrap_or_default();
        let work = match place.kind {
            // A library's own host function waits for nothing of the program's.
            CU_GRAPH_NODE_TYPE_HOST if !calls.is_empty() => None,
            CU_GRAPH_NODE_TYPE_KERNEL => runtime
                .kernel_of_node(node)
                .map(|(bound, parameters)| Work::Kernel(KernelNode::new(runtime, bound, &parameters, node))),
            CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                let mut allocation = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                let read = cuda!(cuGraphMemAllocNodeGetParams(node, &raw mut allocation));
                read.or_lose(Loss::GraphNodes).map(|()| Work::Allocate(allocation.dptr, allocation.bytesize as u64))
            }
            CU_GRAPH_NODE_TYPE_MEM_FREE => {
                let mut pointer = 0;
                cuda!(cuGraphMemFreeNodeGetParams(node, &raw mut pointer))
                    .or_lose(Loss::GraphNodes)
                    .map(|()| Work::Free(pointer))
            }
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                event(&|event| cuda!(cuGraphEventWaitNodeGetEvent(node, event))).map(Work::Await)
            }
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                event(&|event| cuda!(cuGraphEventRecordNodeGetEvent(node, event))).map(Work::Record)
            }
            CU_GRAPH_NODE_TYPE_HOST
            | CU_GRAPH_NODE_TYPE_BATCH_MEM_OP
            | CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL
            | CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT => Some(Work::Opaque),
            _ => runtime.copy_of_node("cuGraphInstantiate", place).map(Work::Copy),
        };
        Self { place, work: work.unwrap_or(Work::Other), calls, is_enabled: true, is_stopped: false }
    }

    /// A side with which the node would touch memory that it may not, in a way that no twin can stop.
    pub fn bad_side(&self, runtime: &Runtime) -> Option<(&Side, Violation, &Found, Moment)> {
        self.copies().flat_map(|copy| copy.sides.iter().map(|side| (side, copy.moment))).find_map(
            |((side, found), moment)| {
                let violation = match found {
                    Found::Object(object, _) if is_floating(object) => {
                        (!is_alive(runtime, object)).then_some(Violation::Lifetime)
                    }
                    _ => side.violation(found),
                };
                Some((side, violation?, found, moment))
            },
        )
    }

    /// Whether it has such a side, or a bad one in the host's heap.
    pub fn is_bad(&self, runtime: &Runtime) -> bool {
        self.bad_side(runtime).is_some() || self.on_host().iter().any(|side| side.failed.is_some())
    }

    /// Its sides that are in blocks of the host's heap.
    pub fn on_host(&self) -> &[HostSide] {
        if let Work::Copy(copy) = &self.work { &copy.on_host } else { &[] }
    }

    /// Judges those again, and says whether a verdict has changed.
    pub fn follow_blocks(&mut self, runtime: &Runtime) -> bool {
        let Work::Copy(copy) = &mut self.work else { return false };
        copy.on_host.iter_mut().fold(false, |has_changed, side| side.follow(runtime) | has_changed)
    }

    /// What it touches that is checked on the host.
    pub fn copies(&self) -> impl Iterator<Item = &BoundCopy> {
        self.calls.iter().chain(if let Work::Copy(copy) = &self.work { Some(copy) } else { None })
    }

    /// Follows objects that have been replaced, and adds those that the node depends on to `watched`.
    pub fn watch(&mut self, runtime: &'static Runtime, watched: &mut FxHashMap<u64, Watched>) {
        let mut watch = |object: &Object| {
            // Nothing more can happen to an object that has been forgotten.
            let holder = object.is_forgotten().then(|| holder(runtime, object)).flatten();
            let object = holder.as_ref().unwrap_or(object);
            let state = || Watched(object.clone(), object.capability(), object.is_forgotten());
            watched.entry(object.history().generation).or_insert_with(state);
        };
        let own = if let Work::Copy(copy) = &mut self.work { Some(copy) } else { None };
        for (side, found) in self.calls.iter_mut().chain(own).flat_map(|copy| &mut copy.sides) {
            if matches!(found, Found::Object(object, _) if is_remapped(object)) {
                *found = side.find(runtime);
            }
            if let Found::Object(object, _) = found {
                watch(object);
            }
        }
        if let Work::Kernel(kernel) = &mut self.work {
            let BoundKernel { instance, arguments, .. } = &mut kernel.bound;
            let Plan::Checked(twins) = &instance.plan else { return };
            for (root, object) in std::iter::zip(&mut arguments.roots, &mut arguments.objects) {
                if object.as_ref().is_some_and(is_remapped) {
                    (*root, *object) = arguments::resolve(runtime, root.pointer, &twins.context);
                }
                let Some(object) = object else { continue };
                watch(object);
                if !matches!(object.history().origin, Origin::GraphAllocation(_)) {
                    root.capability =
                        if is_alive(runtime, object) { object.capability() } else { object.capability().killed() };
                }
            }
            arguments.apply_policy(twins.general.kernel, runtime);
            // All its nodes have one channel, and so cannot each have a table.
            if twins.general.kernel.looks_up {
                runtime.warn_of_loaded_pointers(&twins.general.kernel.name);
            }
        }
    }
}

impl Watched {
    /// Whether the object is no longer as it was.
    pub fn has_changed(&self) -> bool {
        (self.0.capability(), self.0.is_forgotten()) != (self.1, self.2)
    }
}

/// Whether an object's own state says nothing of its memory at a replay.
fn is_floating(object: &Object) -> bool {
    object.is_forgotten() || matches!(object.history().origin, Origin::GraphAllocation(_))
}

/// Mappings come and go under a graph by design, so a pointer to one means whatever is there now.
fn is_remapped(object: &Object) -> bool {
    object.is_forgotten() && matches!(object.history().origin, Origin::Mapped | Origin::Registered)
}

/// A block that was forgotten, such as one of a graph's own pool, lives as long as the memory round it.
fn is_alive(runtime: &Runtime, object: &Object) -> bool {
    match object.history().origin {
        Origin::GraphAllocation(_) => true,
        _ if object.is_forgotten() => holder(runtime, object).is_some_and(|holder| holder.is_live()),
        _ => object.is_live(),
    }
}

fn holder(runtime: &Runtime, object: &Object) -> Option<Object> {
    runtime.ledger.find_allocation(object.base()).object()
}
