//! Executable graphs: making, changing and launching them.

use crate::graph::{Executable, Operation, Step};
use crate::state::{State, state};
use crate::{Result, lacks, valid};
use capsan_cuda_abi::*;

pub use cuGraphInstantiate_v2 as cuGraphInstantiate;

pub fn cuGraphInstantiateWithFlags(executable: Ptr<CUgraphExec>, graph: CUgraph, flags: u64) -> Result {
    if flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0 {
        return lacks("launching a graph from a kernel");
    }
    let mut state = state()?;
    state.current()?;
    let plan = state.plan(graph)?;
    executable.required()?.write(state.executables.insert(Executable { plan, flags, last_launch: None }))
}

pub fn cuGraphInstantiate_v2(
    executable: Ptr<CUgraphExec>,
    graph: CUgraph,
    _culprit: Ptr<CUgraphNode>,
    _log: Ptr<c_char>,
    _log_size: usize,
) -> Result {
    cuGraphInstantiateWithFlags(executable, graph, 0)
}

pub fn cuGraphInstantiateWithParams(
    executable: Ptr<CUgraphExec>,
    graph: CUgraph,
    parameters: Ptr<CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Result {
    let given = parameters.read()?;
    let outcome = cuGraphInstantiateWithFlags(executable, graph, given.flags);
    let (hErrNode_out, result_out) = (CUgraphNode::NULL, outcome.is_err().into());
    parameters.write(CUDA_GRAPH_INSTANTIATE_PARAMS { hErrNode_out, result_out, ..given }).and(outcome)
}

pub fn cuGraphExecDestroy(executable: CUgraphExec) -> Result {
    state()?.executables.remove(executable).map(drop)
}

pub fn cuGraphExecGetFlags(executable: CUgraphExec, flags: Ptr<u64>) -> Result {
    flags.write(state()?.executables.get(executable)?.flags & !u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD))
}

pub fn cuGraphUpload(executable: CUgraphExec, stream: CUstream) -> Result {
    let mut state = state()?;
    state.executables.get(executable)?;
    state.refuse_if_capturing(stream)
}

pub fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) -> Result {
    let mut state = state()?;
    state.refuse_if_capturing(stream)?;
    let end = state.launch_graph(executable, stream)?;
    drop(state);
    end.throttle();
    Ok(())
}

/// The step that was instantiated from a node, which must still exist.
fn step(state: &mut State, executable: CUgraphExec, node: CUgraphNode) -> Result<&mut Step> {
    let id = state.nodes.get(node)?.id;
    let steps = &mut state.executables.get_mut(executable)?.plan.steps;
    // Steps are in order of creation, and so of id.
    let index = steps.binary_search_by_key(&id, |step| step.node).map_err(|_| CUresult::INVALID_VALUE)?;
    Ok(&mut steps[index])
}

/// Changes later launches only.
pub(super) fn set_step(executable: CUgraphExec, node: CUgraphNode, operation: Operation) -> Result {
    let mut state = state()?;
    let child = if let Operation::Child(child) = operation { Some(state.plan(child)?) } else { None };
    let step = step(&mut state, executable, node)?;
    valid(step.child.as_ref().zip(child.as_ref()).is_none_or(|(old, new)| old.obstacle(new).is_none()))?;
    step.operation = step.operation.replaced_by(operation)?;
    step.child = child;
    Ok(())
}

fn switchable(state: &mut State, executable: CUgraphExec, node: CUgraphNode) -> Result<&mut bool> {
    let step = step(state, executable, node)?;
    valid(step.operation.kind() <= CU_GRAPH_NODE_TYPE_MEMSET).map(|()| &mut step.enabled)
}

pub fn cuGraphNodeSetEnabled(executable: CUgraphExec, node: CUgraphNode, enabled: u32) -> Result {
    *switchable(&mut *state()?, executable, node)? = enabled != 0;
    Ok(())
}

pub fn cuGraphNodeGetEnabled(executable: CUgraphExec, node: CUgraphNode, enabled: Ptr<u32>) -> Result {
    enabled.write((*switchable(&mut *state()?, executable, node)?).into())
}

pub fn cuGraphExecUpdate(
    executable: CUgraphExec,
    graph: CUgraph,
    culprit: Ptr<CUgraphNode>,
    result: Ptr<u32>,
) -> Result {
    let mut state = state()?;
    let (new, nodes) = (state.plan(graph)?, state.graphs.get(graph)?.nodes.clone());
    let plan = &mut state.executables.get_mut(executable)?.plan;
    let obstacle = plan.obstacle(&new);
    culprit.write_optional(obstacle.and_then(|(_, index)| index).map_or(CUgraphNode::NULL, |index| nodes[index]));
    result.write(obstacle.map_or(CU_GRAPH_EXEC_UPDATE_SUCCESS, |(reason, _)| reason))?;
    if obstacle.is_some() {
        return Err(CUresult::GRAPH_EXEC_UPDATE_FAILURE);
    }
    plan.update(new);
    Ok(())
}

pub fn cuGraphExecUpdate_v2(executable: CUgraphExec, graph: CUgraph, info: Ptr<CUgraphExecUpdateResultInfo>) -> Result {
    info.write(CUgraphExecUpdateResultInfo::default())?;
    let culprit = info.cast::<u8>().at(std::mem::offset_of!(CUgraphExecUpdateResultInfo, errorNode));
    cuGraphExecUpdate(executable, graph, culprit.cast(), info.cast())
}
