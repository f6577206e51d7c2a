//! The rest of the public API. Each call is exported, so that a program which links to it starts, and each says its
//! own name if it is ever made.

use crate::{Result, lacks};
use capsan_cuda_abi::*;

/// For calls in the table of entry points.
macro_rules! refuse {
    ($($name:ident($($type:ty),*);)*) => {$(
        pub fn $name($(_: $type),*) -> Result {
            lacks(stringify!($name))
        }
    )*};
}

refuse! {
    cuCtxDetach(CUcontext);
    cuCtxFromGreenCtx(Ptr<CUcontext>, CUgreenCtx);
    cuExternalMemoryGetMappedBuffer(Ptr<u64>, Ptr<c_void>, Ptr<CUDA_EXTERNAL_MEMORY_BUFFER_DESC>);
    cuGraphicsResourceGetMappedPointer_v2(Ptr<u64>, Ptr<usize>, CUgraphicsResource);
    cuGraphicsUnregisterResource(CUgraphicsResource);
    cuGreenCtxCreate(Ptr<CUgreenCtx>, Ptr<c_void>, CUdevice, u32);
    cuGreenCtxDestroy(CUgreenCtx);
    cuGreenCtxRecordEvent(CUgreenCtx, CUevent);
    cuGreenCtxStreamCreate(Ptr<CUstream>, CUgreenCtx, u32, i32);
    cuGreenCtxWaitEvent(CUgreenCtx, CUevent);
    cuLaunch(CUfunction);
    cuLaunchGrid(CUfunction, i32, i32);
    cuLaunchGridAsync(CUfunction, i32, i32, CUstream);
    cuLaunchCooperativeKernelMultiDevice(Ptr<CUDA_LAUNCH_PARAMS>, u32, u32);
    cuMemPoolExportPointer(Ptr<CUmemPoolPtrExportData>, u64);
    cuMemPoolExportToShareableHandle(Ptr<c_void>, CUmemoryPool, u32, u64);
    cuMemPoolImportFromShareableHandle(Ptr<CUmemoryPool>, Ptr<c_void>, u32, u64);
    cuMemPoolImportPointer(Ptr<u64>, CUmemoryPool, Ptr<CUmemPoolPtrExportData>);
    cuMemRangeGetAttribute(Ptr<c_void>, usize, u32, u64, usize);
    cuMemRangeGetAttributes(Ptr<*mut c_void>, Ptr<usize>, Ptr<u32>, usize, u64, usize);
    cuWaitExternalSemaphoresAsync(Ptr<c_void>, Ptr<c_void>, u32, CUstream);
    cuTensorMapEncodeIm2colWide(
        Ptr<CUtensorMap>, u32, u32, Ptr<c_void>, Ptr<u64>, Ptr<u64>, i32, i32, u32, u32, Ptr<u32>, u32, u32, u32, u32,
        u32
    );
}

/// For the others. A C function may ignore the arguments that it is given.
macro_rules! export_refusals {
    ($($name:ident)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name() -> CUresult {
                lacks(stringify!($name)).into()
            }
        )*

        /// By the name that `cuGetProcAddress` takes.
        pub(super) fn address_of(base_name: &str) -> Option<*mut c_void> {
            const ALL: &[(&str, extern "C" fn() -> CUresult)] = &[$((stringify!($name), $name)),*];
            let found = ALL.iter().find(|(name, _)| name.split('_').next() == Some(base_name));
            found.map(|(_, function)| *function as *mut c_void)
        }
    };
}

export_refusals! {
    cuArrayGetMemoryRequirements cuArrayGetPlane cuArrayGetSparseProperties cuCheckpointProcessCheckpoint
    cuCheckpointProcessGetRestoreThreadId cuCheckpointProcessGetState cuCheckpointProcessLock cuCheckpointProcessRestore
    cuCheckpointProcessUnlock cuCoredumpGetAttribute cuCoredumpGetAttributeGlobal cuCoredumpSetAttribute
    cuCoredumpSetAttributeGlobal cuCtxAttach cuCtxGetDevResource cuCtxGetExecAffinity cuDestroyExternalMemory
    cuDestroyExternalSemaphore cuDevResourceGenerateDesc cuDevSmResourceSplitByCount cuDeviceGetDevResource
    cuDeviceGetExecAffinitySupport cuDeviceGetHostAtomicCapabilities cuDeviceGetLuid cuDeviceGetNvSciSyncAttributes
    cuDeviceGetP2PAtomicCapabilities cuDeviceGetProperties cuDeviceGetTexture1DLinearMaxWidth
    cuDeviceRegisterAsyncNotification cuDeviceUnregisterAsyncNotification cuExternalMemoryGetMappedMipmappedArray
    cuFlushGPUDirectRDMAWrites cuFuncSetBlockShape cuFuncSetSharedSize cuGraphAddExternalSemaphoresSignalNode
    cuGraphAddExternalSemaphoresWaitNode cuGraphExecExternalSemaphoresSignalNodeSetParams
    cuGraphExecExternalSemaphoresWaitNodeSetParams cuGraphExternalSemaphoresSignalNodeGetParams
    cuGraphExternalSemaphoresSignalNodeSetParams cuGraphExternalSemaphoresWaitNodeGetParams
    cuGraphExternalSemaphoresWaitNodeSetParams cuGraphicsMapResources cuGraphicsResourceGetMappedMipmappedArray
    cuGraphicsResourceSetMapFlags_v2 cuGraphicsSubResourceGetMappedArray cuGraphicsUnmapResources
    cuGreenCtxGetDevResource cuGreenCtxGetId cuImportExternalMemory cuImportExternalSemaphore
    cuLibraryGetUnifiedFunction cuLogsCurrent cuLogsDumpToFile cuLogsDumpToMemory cuMemBatchDecompressAsync
    cuMemDiscardAndPrefetchBatchAsync cuMemDiscardBatchAsync cuMemGetHandleForAddressRange cuMemMapArrayAsync
    cuMemPrefetchBatchAsync cuMipmappedArrayGetMemoryRequirements cuMipmappedArrayGetSparseProperties cuModuleGetSurfRef
    cuModuleGetTexRef cuMulticastAddDevice cuMulticastBindAddr cuMulticastBindMem cuMulticastCreate
    cuMulticastGetGranularity cuMulticastUnbind cuParamSetSize cuParamSetTexRef cuParamSetf cuParamSeti cuParamSetv
    cuSignalExternalSemaphoresAsync cuStreamGetCtx_v2 cuStreamGetGreenCtx cuSurfRefGetArray cuSurfRefSetArray
    cuTexObjectGetResourceViewDesc cuTexRefCreate cuTexRefDestroy cuTexRefGetAddressMode cuTexRefGetAddress_v2
    cuTexRefGetArray cuTexRefGetBorderColor cuTexRefGetFilterMode cuTexRefGetFlags cuTexRefGetFormat
    cuTexRefGetMaxAnisotropy cuTexRefGetMipmapFilterMode cuTexRefGetMipmapLevelBias cuTexRefGetMipmapLevelClamp
    cuTexRefGetMipmappedArray cuTexRefSetAddress2D_v3 cuTexRefSetAddressMode cuTexRefSetAddress_v2 cuTexRefSetArray
    cuTexRefSetBorderColor cuTexRefSetFilterMode cuTexRefSetFlags cuTexRefSetFormat cuTexRefSetMaxAnisotropy
    cuTexRefSetMipmapFilterMode cuTexRefSetMipmapLevelBias cuTexRefSetMipmapLevelClamp cuTexRefSetMipmappedArray
}
