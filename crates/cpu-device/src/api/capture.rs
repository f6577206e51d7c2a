//! Beginning, inspecting and ending a stream capture.

use crate::capture::{Capture, Capturing, THREAD_MODE};
use crate::context::thread_id;
use crate::graph::Graph;
use crate::state::{State, state};
use crate::{Result, unique_id, valid};
use capsan_cuda_abi::*;

fn begin(stream: CUstream, mode: u32, given: Option<CUgraph>, frontier: &[CUgraphNode]) -> Result {
    let mut state = state()?;
    let (origin, context) = (state.resolve(stream)?, state.stream_context(stream)?);
    context.health()?;
    valid(mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
    if state.is_legacy(origin)? {
        return Err(CUresult::STREAM_CAPTURE_UNSUPPORTED);
    }
    if state.is_capturing(origin)? {
        return Err(CUresult::ILLEGAL_STATE);
    }
    let graph = given.unwrap_or_else(|| state.graphs.insert(Graph::default()));
    check_members(&state, graph, frontier)?;
    let (id, thread, owns_graph) = (unique_id(), thread_id(), given.is_none());
    state.captures.push(Capture {
        id,
        mode,
        thread,
        context: context.handle,
        origin,
        graph,
        owns_graph,
        broken: false,
    });
    state.stream(origin)?.capturing = Some(Capturing::new(id, frontier.to_vec()));
    Ok(())
}

fn check_members(state: &State, graph: CUgraph, nodes: &[CUgraphNode]) -> Result {
    state.graphs.get(graph)?;
    nodes.iter().try_for_each(|node| valid(state.nodes.get(*node)?.graph == graph))
}

pub fn cuStreamBeginCapture(stream: CUstream) -> Result {
    begin(stream, CU_STREAM_CAPTURE_MODE_GLOBAL, None, &[])
}

pub fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32) -> Result {
    begin(stream, mode, None, &[])
}

pub fn cuStreamBeginCaptureToGraph(
    stream: CUstream,
    graph: CUgraph,
    dependencies: Ptr<CUgraphNode>,
    _edges: Ptr<CUgraphEdgeData>,
    count: usize,
    mode: u32,
) -> Result {
    begin(stream, mode, Some(graph), dependencies.slice(count)?)
}

pub fn cuStreamEndCapture(stream: CUstream, graph: Ptr<CUgraph>) -> Result {
    let outcome = state()?.end_capture(stream);
    graph.write_optional(outcome.unwrap_or_default());
    outcome.map(drop)
}

pub fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) -> Result {
    valid(mode.read()? <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
    mode.write(THREAD_MODE.replace(mode.read()?))
}

pub fn cuStreamIsCapturing(stream: CUstream, status: Ptr<u32>) -> Result {
    cuStreamGetCaptureInfo(stream, status, Ptr::NULL)
}

pub fn cuStreamGetCaptureInfo(stream: CUstream, status: Ptr<u32>, id: Ptr<u64>) -> Result {
    cuStreamGetCaptureInfo_v2(stream, status, id, Ptr::NULL, Ptr::NULL, Ptr::NULL)
}

pub fn cuStreamGetCaptureInfo_v2(
    stream: CUstream,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<CUgraph>,
    dependencies: Ptr<*const CUgraphNode>,
    count: Ptr<usize>,
) -> Result {
    cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, Ptr::NULL, count)
}

/// Asking about the legacy stream while a blocking stream captures is an error, but breaks nothing.
pub fn cuStreamGetCaptureInfo_v3(
    stream: CUstream,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<CUgraph>,
    dependencies: Ptr<*const CUgraphNode>,
    edges: Ptr<*const CUgraphEdgeData>,
    count: Ptr<usize>,
) -> Result {
    let mut state = state()?;
    let context = state.stream_context(stream)?.handle;
    if state.is_legacy(stream)? && !state.blocking_captures(context).is_empty() {
        return Err(CUresult::STREAM_CAPTURE_IMPLICIT);
    }
    let Some(capture) = state.capture_of(stream)? else { return status.write(CU_STREAM_CAPTURE_STATUS_NONE) };
    status.write(if capture.broken {
        CU_STREAM_CAPTURE_STATUS_INVALIDATED
    } else {
        CU_STREAM_CAPTURE_STATUS_ACTIVE
    })?;
    id.write_optional(capture.id);
    graph.write_optional(capture.graph);
    let capturing = state.stream(stream)?.capturing.as_mut().ok_or(CUresult::ILLEGAL_STATE)?;
    capturing.edges.resize(capturing.frontier.len(), CUgraphEdgeData::default());
    dependencies.write_optional(capturing.frontier.as_ptr());
    edges.write_optional(capturing.edges.as_ptr());
    count.write_optional(capturing.frontier.len());
    Ok(())
}

pub fn cuStreamUpdateCaptureDependencies(
    stream: CUstream,
    nodes: Ptr<CUgraphNode>,
    count: usize,
    flags: u32,
) -> Result {
    valid(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES)?;
    // The array may be the one that `cuStreamGetCaptureInfo` lent out.
    let nodes = nodes.slice(count)?.to_vec();
    let mut state = state()?;
    let graph = state.capture_of(stream)?.ok_or(CUresult::ILLEGAL_STATE)?.graph;
    check_members(&state, graph, &nodes)?;
    let capturing = state.stream(stream)?.capturing.as_mut().ok_or(CUresult::ILLEGAL_STATE)?;
    if flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES {
        capturing.frontier.clear();
    }
    capturing.extend(&nodes);
    Ok(())
}

pub fn cuStreamUpdateCaptureDependencies_v2(
    stream: CUstream,
    nodes: Ptr<CUgraphNode>,
    _edges: Ptr<CUgraphEdgeData>,
    count: usize,
    flags: u32,
) -> Result {
    cuStreamUpdateCaptureDependencies(stream, nodes, count, flags)
}
