//! Streams, events and capture.

use capsan_cuda_abi::*;

type Nodes = *mut CUgraphNode;

exports! {
    cuda needs Context;
    cudaStreamCreate(stream: *mut CUstream) => cuda.cuStreamCreate(stream, CU_STREAM_DEFAULT);
    cudaEventCreate(event: *mut CUevent) => cuda.cuEventCreate(event, CU_EVENT_DEFAULT);
}

forwards! {
    Context;
    cudaStreamCreateWithFlags = cuStreamCreate(stream: *mut CUstream, flags: u32);
    cudaStreamCreateWithPriority = cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32);
    cudaStreamDestroy = cuStreamDestroy_v2(stream: CUstream);
    cudaStreamSynchronize | cudaStreamSynchronize_ptsz = cuStreamSynchronize(stream: CUstream);
    cudaStreamQuery | cudaStreamQuery_ptsz = cuStreamQuery(stream: CUstream);
    cudaStreamWaitEvent | cudaStreamWaitEvent_ptsz = cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cudaStreamGetPriority | cudaStreamGetPriority_ptsz = cuStreamGetPriority(stream: CUstream, priority: *mut i32);
    cudaStreamGetFlags | cudaStreamGetFlags_ptsz = cuStreamGetFlags(stream: CUstream, flags: *mut u32);
    cudaStreamGetId | cudaStreamGetId_ptsz = cuStreamGetId(stream: CUstream, id: *mut u64);
    cudaStreamGetDevice | cudaStreamGetDevice_ptsz = cuStreamGetDevice(stream: CUstream, device: *mut CUdevice);
    cudaStreamCopyAttributes | cudaStreamCopyAttributes_ptsz = cuStreamCopyAttributes(to: CUstream, from: CUstream);
    cudaStreamGetAttribute | cudaStreamGetAttribute_ptsz =
        cuStreamGetAttribute(stream: CUstream, attribute: u32, value: *mut CUlaunchAttributeValue);
    cudaStreamSetAttribute | cudaStreamSetAttribute_ptsz =
        cuStreamSetAttribute(stream: CUstream, attribute: u32, value: *const CUlaunchAttributeValue);
    cudaStreamAddCallback | cudaStreamAddCallback_ptsz =
        cuStreamAddCallback(stream: CUstream, callback: CUstreamCallback, data: *mut c_void, flags: u32);
    cudaLaunchHostFunc | cudaLaunchHostFunc_ptsz =
        cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void);

    cudaEventCreateWithFlags = cuEventCreate(event: *mut CUevent, flags: u32);
    cudaEventDestroy = cuEventDestroy_v2(event: CUevent);
    cudaEventRecord | cudaEventRecord_ptsz = cuEventRecord(event: CUevent, stream: CUstream);
    cudaEventRecordWithFlags | cudaEventRecordWithFlags_ptsz =
        cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: u32);
    cudaEventQuery = cuEventQuery(event: CUevent);
    cudaEventSynchronize = cuEventSynchronize(event: CUevent);
    cudaEventElapsedTime = cuEventElapsedTime_v2(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cudaEventElapsedTime_v2 = cuEventElapsedTime_v2(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cudaIpcGetEventHandle = cuIpcGetEventHandle(handle: *mut CUipcEventHandle, event: CUevent);
    cudaIpcOpenEventHandle = cuIpcOpenEventHandle(event: *mut CUevent, handle: CUipcEventHandle);

    cudaStreamBeginCapture | cudaStreamBeginCapture_ptsz = cuStreamBeginCapture_v2(stream: CUstream, mode: u32);
    cudaStreamBeginCaptureToGraph | cudaStreamBeginCaptureToGraph_ptsz = cuStreamBeginCaptureToGraph(stream: CUstream,
        graph: CUgraph, dependencies: Nodes, edges: *const CUgraphEdgeData, count: usize, mode: u32);
    cudaStreamEndCapture | cudaStreamEndCapture_ptsz = cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cudaStreamIsCapturing | cudaStreamIsCapturing_ptsz = cuStreamIsCapturing(stream: CUstream, status: *mut u32);
    cudaThreadExchangeStreamCaptureMode = cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    cudaStreamGetCaptureInfo_12 | cudaStreamGetCaptureInfo_12_ptsz =
        cuStreamGetCaptureInfo(stream: CUstream, status: *mut u32, id: *mut u64);
    cudaStreamGetCaptureInfo_v2 | cudaStreamGetCaptureInfo_v2_ptsz = cuStreamGetCaptureInfo_v2(stream: CUstream,
        status: *mut u32, id: *mut u64, graph: *mut CUgraph, dependencies: *mut *const CUgraphNode, count: *mut usize);
    cudaStreamGetCaptureInfo_v3 | cudaStreamGetCaptureInfo_v3_ptsz = cuStreamGetCaptureInfo_v3(stream: CUstream,
        status: *mut u32, id: *mut u64, graph: *mut CUgraph, dependencies: *mut *const CUgraphNode,
        edges: *mut *const CUgraphEdgeData, count: *mut usize);
    cudaStreamUpdateCaptureDependencies_12 | cudaStreamUpdateCaptureDependencies_12_ptsz =
        cuStreamUpdateCaptureDependencies(stream: CUstream, dependencies: Nodes, count: usize, flags: u32);
    cudaStreamUpdateCaptureDependencies_v2 | cudaStreamUpdateCaptureDependencies_v2_ptsz =
        cuStreamUpdateCaptureDependencies_v2(stream: CUstream, dependencies: Nodes, edges: *const CUgraphEdgeData,
            count: usize, flags: u32);
}
