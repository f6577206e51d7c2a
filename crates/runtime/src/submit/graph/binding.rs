//! What each node of the program's graphs was given when it was made.
//!
//! That is when a pointer gets its generation. By the time of a replay, a pool may have given the same address to
//! another block, which the node has no right to.

use std::sync::Arc;

use capsan_cuda_abi::*;
use capsan_events::Loss;
use capsan_host::report;
use capsan_host::stack::StackId;

use super::walk::Place;
use crate::code::{Arguments, Given, Instance, Plan};
use crate::context::{Found, Moment, Stream};
use crate::driver::fallback::OrLose;
use crate::memory::{Memory, Side, side};
use crate::submit::host_blocks::HostSide;
use crate::submit::{Runtime, library};

/// A kernel with its arguments.
#[derive(Clone)]
pub struct BoundKernel {
    /// The kernel.
    pub instance: Arc<Instance>,
    /// Its arguments, with their objects.
    pub arguments: Arguments,
    /// Where the node was made.
    pub stack: StackId,
    /// Whether that was inside a checked call of a library.
    pub is_in_call: bool,
}

/// A copy, a fill, or a call of a library.
#[derive(Clone)]
pub struct BoundCopy {
    /// What it touches.
    pub sides: Vec<(Side, Found)>,
    /// Those of them that are in blocks of the host's heap.
    pub on_host: Vec<HostSide>,
    /// The call that made the node.
    pub moment: Moment,
}

/// Either.
#[derive(Clone)]
pub enum Binding {
    /// A kernel.
    Kernel(BoundKernel),
    /// A copy or a fill.
    Copy(BoundCopy),
}

impl Runtime {
    /// Binds a kernel that has just been captured.
    pub fn bind_kernel(&'static self, node: CUgraphNode, instance: &Arc<Instance>, given: Given, stack: StackId) {
        let bound = Binding::Kernel(BoundKernel::new(self, Arc::clone(instance), given, stack));
        self.graphs.bindings.lock().insert(node, bound);
    }

    /// Binds a copy or fill that has just been captured.
    pub fn bind_captured_copy(&'static self, stream: &Stream, sides: &[Side], call: &'static str) {
        if let Some((_, Some(node))) = stream.capture() {
            let bound = Binding::Copy(BoundCopy::new(self, call, sides));
            self.graphs.bindings.lock().insert(node, bound);
        }
    }

    /// Binds the operands of a library's call that has just been captured.
    pub fn bind_captured_call(&self, stream: &Stream, sides: impl Iterator<Item = (Side, Found)>, moment: Moment) {
        match stream.capture() {
            Some((_, Some(node))) => {
                // An operand on the host has been read by now.
                let bound = BoundCopy { sides: sides.collect(), on_host: Vec::new(), moment };
                self.graphs.calls.lock().entry(node).or_default().push(bound)
            }
            _ => report::unchecked_call(moment.call),
        }
    }

    /// Binds a node that has just been added or changed.
    pub fn bind(&'static self, call: &'static str, node: CUgraphNode) {
        self.graphs.bindings.lock().remove(&node);
        let mut kind = 0;
        let bound = match cuda!(cuGraphNodeGetType(node, &raw mut kind)).map(|()| kind) {
            Ok(CU_GRAPH_NODE_TYPE_KERNEL) => self.kernel_of_node(node).map(|(bound, _)| Binding::Kernel(bound)),
            Ok(kind) => self.copy_of_node(call, Place::outermost(node, kind)).map(Binding::Copy),
            Err(_) => None,
        };
        self.graphs.bindings.lock().extend(bound.map(|bound| (node, bound)));
    }

    /// Gives a clone's nodes the bindings of the original's.
    pub fn graph_cloned(&'static self, original: CUgraph, clone: CUgraph) {
        if let (Ok(originals), Ok(clones)) = (self.walk(original), self.walk(clone)) {
            let mut bindings = self.graphs.bindings.lock();
            for (original, clone) in std::iter::zip(originals, clones) {
                if let Some(bound) = bindings.get(&original.node).cloned() {
                    bindings.insert(clone.node, bound);
                }
                let mut calls = self.graphs.calls.lock();
                let bound = calls.get(&original.node).cloned();
                calls.extend(bound.map(|bound| (clone.node, bound)));
            }
        }
    }

    /// The same, for a graph that has become a node of another.
    pub fn graph_embedded(&'static self, child: CUgraph, node: CUgraphNode) {
        self.inner_graphs(node, CU_GRAPH_NODE_TYPE_GRAPH).into_iter().for_each(|clone| self.graph_cloned(child, clone));
    }

    /// Forgets nodes that are about to be destroyed.
    pub fn forget_nodes(&'static self, nodes: impl Iterator<Item = CUgraphNode>) {
        for node in nodes {
            let _forgotten = self.graphs.bindings.lock().remove(&node);
            let _calls = self.graphs.calls.lock().remove(&node);
            self.note_bodies(node, Vec::new());
        }
    }

    /// A kernel node's binding and parameters. It is bound afresh if it has changed in a way that capsan did not see.
    pub fn kernel_of_node(&'static self, node: CUgraphNode) -> Option<(BoundKernel, CUDA_KERNEL_NODE_PARAMS)> {
        let mut parameters = CUDA_KERNEL_NODE_PARAMS::default();
        cuda!(cuGraphKernelNodeGetParams_v2(node, &raw mut parameters)).or_lose(Loss::GraphNodes)?;
        // SAFETY: the node keeps its arguments until it is changed.
        let given = unsafe { Given::new(parameters.kernelParams, parameters.extra) };
        let instance = self.instance_of(&parameters)?;
        let known = self.graphs.bindings.lock().get(&node).cloned();
        let mut present = Arguments::default();
        match known {
            Some(Binding::Kernel(bound))
                if Arc::ptr_eq(&bound.instance, &instance)
                    && present.read(instance.parameters(), given)
                    && present.bytes() == bound.arguments.bytes() =>
            {
                Some((bound, parameters))
            }
            _ => Some((BoundKernel::new(self, instance, given, StackId::capture()), parameters)),
        }
    }

    /// The binding of a copy or fill node.
    pub(super) fn copy_of_node(&'static self, call: &'static str, place: Place) -> Option<BoundCopy> {
        let sides = match place.kind {
            CU_GRAPH_NODE_TYPE_MEMCPY => {
                let mut copy = CUDA_MEMCPY3D::default();
                cuda!(cuGraphMemcpyNodeGetParams(place.node, &raw mut copy)).or_lose(Loss::GraphNodes)?;
                side::sides_of_copy(&copy).to_vec()
            }
            CU_GRAPH_NODE_TYPE_MEMSET => {
                let mut fill = CUDA_MEMSET_NODE_PARAMS::default();
                cuda!(cuGraphMemsetNodeGetParams(place.node, &raw mut fill)).or_lose(Loss::GraphNodes)?;
                side::sides_of_fill_node(&fill).to_vec()
            }
            _ => return None,
        };
        let known = self.graphs.bindings.lock().get(&place.node).cloned();
        match known {
            Some(Binding::Copy(bound))
                if bound.sides.iter().map(|(side, _)| side.pointer).eq(sides.iter().map(|side| side.pointer)) =>
            {
                Some(bound)
            }
            _ => Some(BoundCopy::new(self, call, &sides)),
        }
    }

    /// The kernel of a node.
    pub fn instance_of(&'static self, parameters: &CUDA_KERNEL_NODE_PARAMS) -> Option<Arc<Instance>> {
        let handle = handle_of(parameters)?;
        let owner = self.owner_of(handle).or(Some(parameters.ctx).filter(|context| !context.is_null()));
        Some(self.instance(handle, &owner.map_or_else(|| self.current(), |owner| self.context(owner)).ok()?))
    }
}

/// The `CUfunction` or `CUkernel` of a node.
pub fn handle_of(parameters: &CUDA_KERNEL_NODE_PARAMS) -> Option<usize> {
    [parameters.func.0, parameters.kern.0].into_iter().find(|&handle| handle != 0)
}

impl BoundKernel {
    /// Binds a kernel to the objects that its arguments point to now.
    pub fn new(memory: &'static Memory, instance: Arc<Instance>, given: Given, stack: StackId) -> Self {
        let mut arguments = Arguments::default();
        arguments.read(instance.parameters(), given);
        if let Plan::Checked(twins) = &instance.plan {
            arguments.resolve(twins.general.kernel, memory, &twins.context);
        }
        Self { instance, arguments, stack, is_in_call: library::is_in_call() }
    }
}

impl BoundCopy {
    /// Binds a copy or fill to the objects that it touches now.
    pub fn new(runtime: &Runtime, call: &'static str, sides: &[Side]) -> Self {
        let (sides, moment) = (Vec::from_iter(sides.iter().map(|side| (*side, side.find(runtime)))), runtime.now(call));
        let on_host = sides.iter().filter_map(|(side, found)| runtime.bind_host_side(side, found, moment)).collect();
        Self { sides, on_host, moment }
    }
}
