// The driver API, with no runtime in between.
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>

#include "scenarios.h"

static const std::string HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n";

static const std::string KERNELS = HEADER + R"(
.visible .global .align 4 .u32 counter = 11;
.visible .entry put(.param .u64 target, .param .u32 value) {
    .reg .b64 %a;
    .reg .b32 %v;
    ld.param.u64 %a, [target];
    ld.param.u32 %v, [value];
    cvta.to.global.u64 %a, %a;
    st.global.u32 [%a], %v;
    ret;
}
.visible .entry hungry() .maxnreg 128 { ret; }
)";

static const size_t PAGE = 2 << 20;

static CUcontext start() {
    CUcontext context;
    OK(CU(cuInit)(0));
    OK(CU(cuDevicePrimaryCtxRetain)(&context, 0));
    OK(CU(cuCtxSetCurrent)(context));
    return context;
}

static CUfunction load(const char* name, const void* image = KERNELS.c_str()) {
    CUmodule module;
    CUfunction function;
    OK(CU(cuModuleLoadData)(&module, image));
    OK(CU(cuModuleGetFunction)(&function, module, name));
    return function;
}

static CUresult put(CUfunction function, CUdeviceptr target, unsigned value) {
    void* arguments[] = {&target, &value};
    OK(CU(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
    return CU(cuCtxSynchronize)();
}

static unsigned word_at(CUdeviceptr address) {
    unsigned word;
    OK(CU(cuMemcpyDtoH)(&word, address, sizeof word));
    return word;
}

static CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address;
    OK(CU(cuMemAlloc)(&address, bytes));
    return address;
}

static CUmemGenericAllocationHandle create(size_t bytes, CUresult wanted = CUDA_SUCCESS) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    CUmemGenericAllocationHandle handle = 0;
    EXPECT(wanted, CU(cuMemCreate)(&handle, bytes, &properties, 0));
    return handle;
}

static CUdeviceptr reserve(size_t bytes, CUdeviceptr hint = 0) {
    CUdeviceptr address;
    OK(CU(cuMemAddressReserve)(&address, bytes, 0, hint, 0));
    return address;
}

static void map(CUdeviceptr address, CUmemGenericAllocationHandle handle, bool writable = true) {
    auto flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, flags};
    OK(CU(cuMemMap)(address, PAGE, 0, handle, 0));
    OK(CU(cuMemSetAccess)(address, PAGE, &access, 1));
}

static CUstream new_stream() {
    CUstream stream;
    OK(CU(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

SCENARIO(contexts) {
    CUdeviceptr address;
    int count;
    EXPECT(CUDA_ERROR_NOT_INITIALIZED, CU(cuDeviceGetCount)(&count));
    OK(CU(cuInit)(0));
    EXPECT(CUDA_ERROR_INVALID_CONTEXT, CU(cuMemAlloc)(&address, 4));
    CUcontext primary = start(), own, current;
    std::thread([&] { EXPECT(CUDA_ERROR_INVALID_CONTEXT, CU(cuMemAlloc)(&address, 4)); }).join();
#if CUDA_VERSION >= 13000
    OK(CU(cuCtxCreate)(&own, nullptr, 0, 0));
#else
    OK(CU(cuCtxCreate)(&own, 0, 0));
#endif
    address = allocate(4);
    OK(put(load("put"), address, 5));
    EXPECT(5, word_at(address));
    OK(CU(cuCtxDestroy)(own));
    OK(CU(cuCtxGetCurrent)(&current));
    TRUE(current == primary);
}

SCENARIO(entry_points_are_the_exported_symbols) {
    void* found;
    CUdriverProcAddressQueryResult status;
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    OK(CU(cuGetProcAddress)("cuMemAlloc", &found, 12000, 0, &status));
    TRUE(found == dlsym(library, "cuMemAlloc_v2"));
    OK(CU(cuGetProcAddress)("cuLaunchKernel", &found, 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, &status));
    TRUE(found == dlsym(library, "cuLaunchKernel_ptsz"));
    OK(CU(cuGetProcAddress)("cuNoSuchCall", &found, 12000, 0, &status));
    TRUE(found == nullptr && status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

SCENARIO(kernel_in_place_of_a_function) {
    start();
    CUlibrary library;
    CUkernel kernel;
    const char* name;
    size_t offset, size;
    CUdeviceptr counter;
    OK(CU(cuLibraryLoadData)(&library, KERNELS.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    EXPECT(CUDA_ERROR_NOT_FOUND, CU(cuLibraryGetKernel)(&kernel, library, "absent"));
    OK(CU(cuLibraryGetKernel)(&kernel, library, "put"));
    TRUE(CU(cuFuncGetName)(&name, CUfunction(kernel)) != CUDA_SUCCESS);
    OK(CU(cuKernelGetName)(&name, kernel));
    OK(std::strcmp(name, "put"));
    OK(CU(cuKernelGetParamInfo)(kernel, 1, &offset, &size));
    TRUE(offset == 8 && size == 4);
    OK(CU(cuLibraryGetGlobal)(&counter, &size, library, "counter"));
    EXPECT(11, word_at(counter));
    OK(put(CUfunction(kernel), counter, 12));
    EXPECT(12, word_at(counter));
    OK(CU(cuLibraryUnload)(library));
}

SCENARIO(arguments_in_one_buffer) {
    start();
    struct {
        CUdeviceptr target;
        unsigned value;
    } packed = {allocate(4), 77};
    size_t size = 12;
    void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    OK(CU(cuLaunchKernel)(load("put"), 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
    EXPECT(77, word_at(packed.target));
}

SCENARIO(linked_at_run_time) {
    start();
    std::string pieces[] = {HEADER + R"(
.visible .func store(.param .u64 target) {
    .reg .b64 %a;
    ld.param.u64 %a, [target];
    st.u32 [%a], 9;
    ret;
})",
                            HEADER + R"(
.extern .func store(.param .u64 target);
.visible .entry put(.param .u64 target, .param .u32 unused) {
    .reg .b64 %a;
    ld.param.u64 %a, [target];
    {
    .param .u64 argument;
    st.param.u64 [argument], %a;
    call store, (argument);
    }
    ret;
})"};
    CUlinkState linker;
    void* image;
    size_t size;
    OK(CU(cuLinkCreate)(0, nullptr, nullptr, &linker));
    for (auto& text : pieces) {
        OK(CU(cuLinkAddData)(linker, CU_JIT_INPUT_PTX, text.data(), text.size() + 1, "piece", 0, nullptr, nullptr));
    }
    OK(CU(cuLinkComplete)(linker, &image, &size));
    CUfunction function = load("put", image);
    OK(CU(cuLinkDestroy)(linker));
    CUdeviceptr target = allocate(4);
    OK(put(function, target, 0));
    EXPECT(9, word_at(target));
}

SCENARIO(mapped_memory) {
    start();
    create(PAGE / 2, CUDA_ERROR_INVALID_VALUE);
    CUdeviceptr range = reserve(4 * PAGE), base;
    CUmemGenericAllocationHandle one = create(PAGE), two = create(2 * PAGE), imported;
    EXPECT(CUDA_ERROR_NOT_SUPPORTED, CU(cuMemMap)(range, PAGE, 0, two, 0));
    map(range, one);
    map(range + PAGE, one);
    OK(put(load("put"), range + 8, 3));
    EXPECT(3, word_at(range + PAGE + 8));
    size_t size;
    OK(CU(cuMemGetAddressRange)(&base, &size, range + PAGE + 8));
    TRUE(base == range + PAGE && size == PAGE);
    CUipcMemHandle ipc;
    TRUE(CU(cuIpcGetMemHandle)(&ipc, range) != CUDA_SUCCESS);

    long descriptor = 0;
    OK(CU(cuMemExportToShareableHandle)(&descriptor, one, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(CU(cuMemImportFromShareableHandle)(&imported, (void*)descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    OK(close(descriptor));
    OK(CU(cuMemRelease)(one));
    map(range + 2 * PAGE, imported);
    OK(CU(cuMemsetD32)(range + PAGE - 4, 6, 2));
    EXPECT(6, word_at(range + 2 * PAGE));
    EXPECT(3, word_at(range + 2 * PAGE + 8));
    for (int page = 0; page < 3; page++) OK(CU(cuMemUnmap)(range + page * PAGE, PAGE));
    OK(CU(cuMemAddressFree)(range, 4 * PAGE));
}

SCENARIO(stream_waits_for_a_value) {
    start();
    CUdeviceptr words = allocate(16);
    OK(CU(cuMemsetD32)(words, 0, 4));
    OK(CU(cuCtxSynchronize)());
    CUstream waiter = new_stream(), writer = new_stream();
    OK(CU(cuStreamWaitValue32)(waiter, words, 2, CU_STREAM_WAIT_VALUE_GEQ));
    OK(CU(cuStreamWriteValue64)(waiter, words + 8, 5, 0));
    OK(CU(cuStreamWriteValue32)(writer, words, 1, 0));
    OK(CU(cuStreamSynchronize)(writer));
    EXPECT(CUDA_ERROR_NOT_READY, CU(cuStreamQuery)(waiter));
    OK(CU(cuStreamWriteValue32)(writer, words, 3, 0));
    OK(CU(cuStreamSynchronize)(waiter));
    EXPECT(5, word_at(words + 8));
}

SCENARIO(loading_waits_and_mapping_does_not) {
    start();
    CUdeviceptr range = reserve(2 * PAGE);
    Gate gate;
    OK(CU(cuLaunchHostFunc)(new_stream(), Gate::hold, &gate));
    CUmemGenericAllocationHandle handle = create(PAGE);
    map(range, handle);
    OK(CU(cuMemUnmap)(range, PAGE));
    OK(CU(cuMemRelease)(handle));
    std::thread opener([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(30));
        gate.open();
    });
    load("put");
    TRUE(gate.is_open.load());
    opener.join();
}

SCENARIO(capture_survives_loading_and_mapping) {
    start();
    CUstream stream = new_stream();
    CUgraph graph;
    OK(CU(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    load("put");
    map(reserve(2 * PAGE), create(PAGE));
    OK(CU(cuStreamEndCapture)(stream, &graph));
}

SCENARIO(allocations_are_packed_and_reused) {
    start();
    CUdeviceptr first = allocate(1000), second = allocate(1000);
    TRUE(first % 512 == 0 && second == first + 1024);
    char bytes[1001];
    EXPECT(CUDA_ERROR_INVALID_VALUE, CU(cuMemcpyDtoH)(bytes, first, sizeof bytes));
    OK(put(load("put"), first + 1024, 8));
    EXPECT(8, word_at(second));
    EXPECT(CUDA_ERROR_INVALID_VALUE, CU(cuMemFree)(first + 4));
    OK(CU(cuMemFree)(first));
    EXPECT(CUDA_ERROR_INVALID_VALUE, CU(cuMemFree)(first));
    EXPECT(first, allocate(1000));
}

SCENARIO(hints_are_only_hints) {
    start();
    const CUdeviceptr zone = CUdeviceptr(1) << 41;
    EXPECT(5 * zone, reserve(zone, 5 * zone));
    TRUE(reserve(zone, 5 * zone) != 5 * zone);
    TRUE(reserve(PAGE, 7 * zone) != 7 * zone);
}

SCENARIO(read_only_mapping_faults) {
    start();
    CUdeviceptr range = reserve(2 * PAGE);
    map(range, create(PAGE), false);
    EXPECT(CUDA_ERROR_ILLEGAL_ADDRESS, put(load("put"), range, 1));
}

SCENARIO(misaligned_store_faults) {
    start();
    EXPECT(CUDA_ERROR_MISALIGNED_ADDRESS, put(load("put"), allocate(8) + 1, 1));
}

SCENARIO(high_addresses_are_refused) {
    start();
    CUdeviceptr address;
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, CU(cuMemAddressReserve)(&address, size_t(1) << 41, 0, size_t(1) << 41, 0));
    reserve(4 * PAGE);
}

SCENARIO(too_many_registers) {
    start();
    CUfunction function = load("hungry");
    OK(CU(cuLaunchKernel)(function, 1, 1, 1, 512, 1, 1, 0, nullptr, nullptr, nullptr));
    EXPECT(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
           CU(cuLaunchKernel)(function, 1, 1, 1, 1024, 1, 1, 0, nullptr, nullptr, nullptr));
}

SCENARIO(untouched_memory_is_free) {
    start();
    const rlimit few = {32, 32};
    OK(setrlimit(RLIMIT_NOFILE, &few));
    CUdeviceptr large = allocate(size_t(4) << 30), range = reserve(2000 * PAGE);
    OK(put(load("put"), large + (size_t(4) << 30) - 4, 1));
    for (int page = 0; page < 2000; page++) map(range + page * PAGE, create(PAGE));
    for (int index = 0; index < 100000; index++) allocate(16);
    rusage usage;
    OK(getrusage(RUSAGE_SELF, &usage));
    TRUE(usage.ru_maxrss < 200 << 10);
}

SCENARIO(loads_malformed_ptx) {
    start();
    CUmodule module;
    EXPECT(CUDA_ERROR_INVALID_PTX, CU(cuModuleLoadData)(&module, (HEADER + ".entry (").c_str()));
}

int main(int argc, char** argv) { return run_scenario(argc, argv); }
