//! Stream capture: the rules for what may be called while it is under way, and what breaks it.

use crate::Result;
use crate::context::thread_id;
use crate::graph::Operation;
use crate::state::State;
use capsan_cuda_abi::*;
use std::cell::Cell;
use std::collections::HashSet;

pub struct Capture {
    pub id: u64,
    pub mode: u32,
    pub thread: u64,
    pub context: CUcontext,
    pub origin: CUstream,
    pub graph: CUgraph,
    /// False when the caller supplied the graph.
    pub owns_graph: bool,
    pub broken: bool,
}

/// A stream's place in a capture.
pub struct Capturing {
    pub capture: u64,
    /// What the next node will depend on.
    pub frontier: Vec<CUgraphNode>,
    /// Lent to a caller that asks for the frontier. Every edge here is an ordinary one.
    pub edges: Vec<CUgraphEdgeData>,
}

thread_local! {
    pub static THREAD_MODE: Cell<u32> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

impl Capturing {
    pub fn new(capture: u64, frontier: Vec<CUgraphNode>) -> Self {
        Self { capture, frontier, edges: Vec::new() }
    }

    pub fn extend(&mut self, nodes: &[CUgraphNode]) {
        for node in nodes {
            if !self.frontier.contains(node) {
                self.frontier.push(*node);
            }
        }
    }
}

impl State {
    pub fn is_capturing(&mut self, stream: CUstream) -> Result<bool> {
        Ok(self.stream(stream)?.capturing.is_some())
    }

    pub fn capture_of(&mut self, stream: CUstream) -> Result<Option<&mut Capture>> {
        let id = self.stream(stream)?.capturing.as_ref().map(|capturing| capturing.capture);
        Ok(self.captures.iter_mut().find(|capture| Some(capture.id) == id))
    }

    /// The capture that a stream is in, which must be intact, and the stream's frontier.
    pub fn capture_frontier(&mut self, stream: CUstream) -> Result<(u64, Vec<CUgraphNode>)> {
        if self.capture_of(stream)?.is_some_and(|capture| capture.broken) {
            return Err(CUresult::STREAM_CAPTURE_INVALIDATED);
        }
        let capturing = self.stream(stream)?.capturing.as_ref().ok_or(CUresult::ILLEGAL_STATE)?;
        Ok((capturing.capture, capturing.frontier.clone()))
    }

    pub fn capture_node(&mut self, stream: CUstream, operation: Operation) -> Result {
        let (capture, frontier) = self.capture_frontier(stream)?;
        let graph = self.capture_of(stream)?.ok_or(CUresult::ILLEGAL_STATE)?.graph;
        let node = self.add_node(graph, &frontier, operation)?;
        self.stream(stream)?.capturing = Some(Capturing::new(capture, vec![node]));
        Ok(())
    }

    /// Makes a stream depend on captured nodes, which draws it into their capture.
    pub fn join_capture(&mut self, stream: CUstream, id: u64, nodes: &[CUgraphNode]) -> Result {
        let capture = self.captures.iter().find(|capture| capture.id == id).ok_or(CUresult::INVALID_VALUE)?;
        if capture.broken {
            return Err(CUresult::STREAM_CAPTURE_INVALIDATED);
        }
        if self.is_legacy(stream)? {
            return self.break_captures(CUresult::STREAM_CAPTURE_IMPLICIT, |capture| capture.id == id);
        }
        let own = self.stream(stream)?.capturing.get_or_insert(Capturing::new(id, Vec::new()));
        if own.capture == id {
            own.extend(nodes);
            return Ok(());
        }
        let own = own.capture;
        self.break_captures(CUresult::STREAM_CAPTURE_MERGE, |capture| capture.id == id || capture.id == own)
    }

    pub fn end_capture(&mut self, stream: CUstream) -> Result<CUgraph> {
        let stream = self.resolve(stream)?;
        let capture = self.capture_of(stream)?.ok_or(CUresult::ILLEGAL_STATE)?;
        if capture.origin != stream {
            capture.broken = true;
            return Err(CUresult::STREAM_CAPTURE_UNMATCHED);
        }
        let Capture { id, graph, owns_graph, .. } = *capture;
        let outcome = if capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != thread_id() {
            Err(CUresult::STREAM_CAPTURE_WRONG_THREAD)
        } else {
            self.capture_frontier(stream).and_then(|(_, frontier)| self.check_joined(id, frontier))
        };
        self.captures.retain(|capture| capture.id != id);
        for stream in self.streams.values_mut() {
            stream.capturing.take_if(|capturing| capturing.capture == id);
        }
        if outcome.is_err() && owns_graph {
            self.destroy_graph(graph)?;
        }
        outcome.map(|()| graph)
    }

    pub fn abandon_captures(&mut self, context: CUcontext) {
        self.captures.retain(|capture| capture.context != context);
    }

    /// For a call that a graph could not replay, such as an allocation or a wait on the host. The thread's capture
    /// mode says which captures forbid it.
    pub fn refuse_if_unsafe(&mut self) -> Result {
        let mode = THREAD_MODE.get();
        self.break_captures(CUresult::STREAM_CAPTURE_UNSUPPORTED, |capture| match capture.mode {
            _ if mode == CU_STREAM_CAPTURE_MODE_RELAXED => false,
            CU_STREAM_CAPTURE_MODE_RELAXED => false,
            CU_STREAM_CAPTURE_MODE_GLOBAL if mode == CU_STREAM_CAPTURE_MODE_GLOBAL => true,
            _ => capture.thread == thread_id(),
        })
    }

    /// For a call that no mode allows on a capturing stream.
    pub fn refuse_if_capturing(&mut self, stream: CUstream) -> Result {
        self.break_capture(stream, CUresult::STREAM_CAPTURE_UNSUPPORTED)
    }

    /// Whether using the legacy stream would make it depend on a capturing stream.
    pub fn blocking_captures(&self, context: CUcontext) -> Vec<u64> {
        if self.captures.is_empty() {
            return Vec::new();
        }
        let blocking = self.streams.iter().filter(|(_, stream)| stream.queue.blocking);
        let here = blocking.filter(|(_, stream)| stream.queue.context.handle == context);
        here.filter_map(|(_, stream)| Some(stream.capturing.as_ref()?.capture)).collect()
    }

    pub fn refuse_legacy_stream(&mut self, context: CUcontext) -> Result {
        let ids = self.blocking_captures(context);
        self.break_captures(CUresult::STREAM_CAPTURE_IMPLICIT, |capture| ids.contains(&capture.id))
    }

    /// Breaks the stream's capture and fails with `status`, if there is one.
    pub fn break_capture(&mut self, stream: CUstream, status: CUresult) -> Result {
        let Some(capture) = self.capture_of(stream)? else { return Ok(()) };
        capture.broken = true;
        Err(status)
    }

    /// Breaks each capture that `affected` picks and fails with `status`, if it picks any.
    pub fn break_captures(&mut self, status: CUresult, affected: impl Fn(&Capture) -> bool) -> Result {
        let mut outcome = Ok(());
        for capture in self.captures.iter_mut().filter(|capture| affected(capture)) {
            capture.broken = true;
            outcome = Err(status);
        }
        outcome
    }

    /// Every stream that was drawn in must have been waited for by the origin.
    fn check_joined(&self, id: u64, mut pending: Vec<CUgraphNode>) -> Result {
        let mut ancestors = HashSet::new();
        while let Some(node) = pending.pop() {
            if ancestors.insert(node) {
                pending.extend(&self.nodes.get(node)?.dependencies);
            }
        }
        let members = self.streams.iter().filter_map(|(_, stream)| stream.capturing.as_ref());
        let mut ends = members.filter(|member| member.capture == id).flat_map(|member| &member.frontier);
        if ends.all(|node| ancestors.contains(node)) { Ok(()) } else { Err(CUresult::STREAM_CAPTURE_UNJOINED) }
    }
}
