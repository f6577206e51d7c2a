// Pools and scopes that a program declares itself. `./declared NAME bug` makes the mistake marked with that name.
#include <nvtx3/nvToolsExtMem.h>

#include <cstring>

#include "../device/scenarios.h"
#include "capsan.h"

static bool bug;

__global__ void store(int* data, int index) { data[index] = 1; }                   // <- store
__global__ void load(const int* data, int* out) { *out = *data; }                  // <- load
__global__ void store_through(int** table, int index) { table[0][index] = 1; }     // <- through
__global__ void poll_through(int* volatile* table, int index) { table[0][index] = 1; }
__global__ void step_through(int** table) { ++table[0][0]; }
__global__ void load_through(int** table, int* out) { *out = table[0][0]; }

struct Record {
    int name[4];
    int balance;
};

__global__ void write_name(Record* record, int index) {
    capsan::narrow(record->name, 4)[index] = 1;  // <- field
}

__global__ void narrow_twice(int* data, int inner) {
    capsan::narrow(capsan::narrow(data, 4), inner)[inner - 1] = 1;  // <- widened
}

__global__ void drop_write(int* data, bool write) {
    int* reader = capsan::permit<CAPSAN_READ>(data);
    if (write) reader[1] = 2;  // <- dropped
    data[0] = reader[2];
}

static int* device_ints(size_t count) {
    int* memory;
    OK(cudaMalloc(&memory, count * sizeof(int)));
    OK(cudaMemset(memory, 0, count * sizeof(int)));
    return memory;
}

// The recipe for an arena in docs/pools.md.
struct Arena {
    char* base;
    size_t used = 0;

    explicit Arena(size_t size) {
        OK(cudaMalloc(&base, size));
        capsan_pool_create(base, size);
    }
    int* take(size_t size, const char* name) {
        char* block = base + used;
        used += (size + 255) / 256 * 256;
        capsan_block_alloc(block, size);
        capsan_name(block, name);
        return reinterpret_cast<int*>(block);
    }
    void reset() {
        capsan_pool_reset(base);
        used = 0;
    }
};

SCENARIO(arena_overflow) {
    Arena arena(4096);
    int* weights = arena.take(64 * sizeof(int), "weights");
    arena.take(64, "bias");
    store<<<1, 1>>>(weights, bug ? 64 : 63);
}

SCENARIO(arena_reset) {
    Arena arena(4096);
    arena.take(16, "first");
    int* second = arena.take(16, "second");
    arena.reset();
    int* fresh = arena.take(16, "fresh");
    store<<<1, 1>>>(bug ? second : fresh, 0);
}

SCENARIO(loaded_pointer_has_its_blocks_bounds) {
    int *pool = device_ints(1024), *block = pool + 100, **table = reinterpret_cast<int**>(device_ints(2));
    capsan_block_alloc(block, 10 * sizeof(int));
    OK(cudaMemcpy(table, &block, sizeof block, cudaMemcpyHostToDevice));
    store_through<<<1, 1>>>(table, bug ? 10 : 9);
}

// For a policy that lets only `store` and `step_through` write the weights: an allocation, a block and managed memory.
SCENARIO(weights_behind_a_table) {
    Arena arena(4096);
    int *managed, *out = device_ints(1), **table = reinterpret_cast<int**>(device_ints(4));
    OK(cudaMallocManaged(&managed, 4 * sizeof(int)));
    // It ends where the block of weights starts.
    int* end_of_other = arena.take(256, "other") + 64;
    for (int* weights : {device_ints(4), arena.take(16, "block"), managed}) {
        int *both[] = {weights, end_of_other}, found;
        OK(cudaMemcpy(table, both, sizeof both, cudaMemcpyHostToDevice));
        store_through<<<1, 1>>>(table, 0);
        capsan_name(weights, "weights");
        step_through<<<1, 1>>>(table);
        store_through<<<1, 1>>>(table + 1, -1);
        if (bug) store_through<<<1, 1>>>(table, 0);
        load_through<<<1, 1>>>(table, out);
        OK(cudaMemcpy(&found, out, sizeof found, cudaMemcpyDeviceToHost));
        EXPECT(2, found);
    }
}

SCENARIO(table_in_a_graph) {
    int *data = device_ints(1), **table = reinterpret_cast<int**>(device_ints(2));
    OK(cudaMemcpy(table, &data, sizeof data, cudaMemcpyHostToDevice));
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    store_through<<<1, 1, 0, cudaStreamPerThread>>>(table, 0);
    OK(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    OK(cudaGraphInstantiate(&exec, graph, 0));
    OK(cudaGraphLaunch(exec, 0));
}

SCENARIO(owner_resizes_and_permits) {
    int* pool = device_ints(1024);
    capsan_block_alloc(pool, 4);
    capsan_block_permit(pool, CAPSAN_READ);
    capsan_block_resize(pool, 400);
    if (!bug) capsan_block_permit(pool, CAPSAN_ALL);
    store<<<1, 1>>>(pool, 99);
}

SCENARIO(block_outside_its_parent) {
    int* pool = device_ints(64);
    capsan_block_alloc(pool + 32, (bug ? 33 : 32) * sizeof(int));  // <- outside
}

SCENARIO(block_freed_twice) {
    int* pool = device_ints(64);
    capsan_block_alloc(pool + 8, 4);
    capsan_block_free(pool + 8);
    if (bug) capsan_block_free(pool + 8);  // <- twice
}

SCENARIO(freeing_the_parent_ends_its_blocks) {
    int* pool = device_ints(64);
    capsan_block_alloc(pool + 8, 64);
    capsan_block_alloc(pool + 10, 4);
    if (bug) capsan_block_free(pool + 8);
    store<<<1, 1>>>(pool + 10, 0);
}

// By the time that the fault is read, the block has been replaced and its pool freed.
SCENARIO(block_is_long_gone) {
    int* pool = device_ints(64);
    store<<<1, 1>>>(pool, 0);
    Gate gate;
    gate.close(nullptr);
    capsan_block_alloc(pool + 8, 16);
    capsan_name(pool + 8, "temporary");
    store<<<1, 1>>>(pool + 8, bug ? 4 : 3);
    capsan_block_free(pool + 8);
    capsan_block_alloc(pool + 4, 64);
    gate.open();
    OK(cudaFree(pool));
}

// Each kernel is still queued when the next block is freed, and keeps the blocks that it was launched with.
template <class Kernel>
static void free_between_queued_kernels(Kernel kernel) {
    int *pool = device_ints(64), **table = reinterpret_cast<int**>(device_ints(6));
    int* blocks[] = {pool + 8, pool + 16, pool + 24};
    OK(cudaMemcpy(table, blocks, sizeof blocks, cudaMemcpyHostToDevice));
    for (int* block : blocks) capsan_block_alloc(block, 16);
    kernel<<<1, 1>>>(table, 0);
    OK(cudaDeviceSynchronize());
    Gate gate;
    gate.close(nullptr);
    for (int i = 0; i < 3; ++i) {
        kernel<<<1, 1>>>(table + i - (bug && i == 2), 0);
        capsan_block_free(blocks[i]);
    }
    gate.open();
    OK(cudaDeviceSynchronize());
}

SCENARIO(stored_pointer_to_a_block_that_an_earlier_kernel_keeps) { free_between_queued_kernels(store_through); }
SCENARIO(kernel_that_may_wait) { free_between_queued_kernels(poll_through); }

SCENARIO(free_on_another_stream) {
    int* pool = device_ints(64);
    cudaStream_t user, other;
    OK(cudaStreamCreate(&user));
    OK(cudaStreamCreate(&other));
    capsan_block_alloc_on(pool + 8, 4, user);
    store<<<1, 1, 0, user>>>(pool + 8, 0);
    capsan_block_free_on(pool + 8, bug ? other : user);
}

SCENARIO(scope_lasts_for_its_lifetime) {
    int *data = device_ints(64), *out = device_ints(1);
    {
        capsan::scope reading(data + 8, 4 * sizeof(int), CAPSAN_READ);
        load<<<1, 1>>>(data + 8, out);
        if (bug) store<<<1, 1>>>(data + 8, 0);
    }
    store<<<1, 1>>>(data + 8, 20);
}

SCENARIO(scope_cannot_regain_a_permission) {
    int* data = device_ints(64);
    capsan_scope_begin(data, 64, CAPSAN_READ);
    capsan_scope_begin(data + 4, 4, bug ? CAPSAN_ALL : CAPSAN_READ);  // <- regained
}

SCENARIO(field_overflows_into_the_next) { write_name<<<1, 1>>>(reinterpret_cast<Record*>(device_ints(5)), bug ? 4 : 3); }
SCENARIO(kernel_cannot_widen) { narrow_twice<<<1, 1>>>(device_ints(64), bug ? 8 : 2); }
SCENARIO(kernel_drops_a_permission) { drop_write<<<1, 1>>>(device_ints(4), bug); }

// A block that is allocated and freed during a capture stays the graph's, even once another block overlaps it.
SCENARIO(graph_keeps_its_blocks) {
    int* pool = device_ints(1024);
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    capsan_block_alloc_on(pool, 64 * sizeof(int), stream);
    store<<<1, 1, 0, stream>>>(pool, bug ? 64 : 63);
    capsan_block_free_on(pool, stream);
    capsan_block_alloc_on(pool, 4, stream);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph, 0));
    OK(cudaGraphLaunch(executable, stream));
    store<<<1, 1, 0, stream>>>(pool, 63);
    capsan_block_free_on(pool, stream);
}

template <class Description>
static Description described() {
    return {NVTX_EXT_COMPATID_MEM, sizeof(Description)};
}

// A heap with two regions, and their handles.
struct Heap {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("test");
    int* base = device_ints(1024);
    nvtxMemHeapHandle_t handle;
    nvtxMemRegionHandle_t regions[2];

    explicit Heap(uint32_t usage) {
        const nvtxMemVirtualRangeDesc_t whole{4096, base}, ranges[] = {{40, base}, {40, base + 64}};
        auto heap = described<nvtxMemHeapDesc_t>();
        heap.usage = usage, heap.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
        heap.typeSpecificDescSize = sizeof whole, heap.typeSpecificDesc = &whole;
        handle = nvtxMemHeapRegister(domain, &heap);
        auto batch = described<nvtxMemRegionsRegisterBatch_t>();
        batch.regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS, batch.heap = handle, batch.regionHandleElementsOut = regions;
        batch.regionCount = 2, batch.regionDescElementSize = sizeof ranges[0], batch.regionDescElements = ranges;
        nvtxMemRegionsRegister(domain, &batch);
    }
    void name_second(uint32_t kind, nvtxMessageValue_t name) {
        nvtxMemRegionNameDesc_t naming{NVTX_MEM_REGION_REF_TYPE_HANDLE, kind, {regions[1]}, name};
        auto batch = described<nvtxMemRegionsNameBatch_t>();
        batch.regionCount = 1, batch.regionElementSize = sizeof naming, batch.regionElements = &naming;
        nvtxMemRegionsName(domain, &batch);
    }
    void unregister_second() {
        const nvtxMemRegionRef_t reference{regions[1]};
        auto batch = described<nvtxMemRegionsUnregisterBatch_t>();
        batch.refType = NVTX_MEM_REGION_REF_TYPE_HANDLE;
        batch.refCount = 1, batch.refElementSize = sizeof reference, batch.refElements = &reference;
        nvtxMemRegionsUnregister(domain, &batch);
    }
};

SCENARIO(nvtx_wide_name) {
    Heap heap(NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR);
    nvtxMessageValue_t name;
    name.unicode = L"gr\u00f6\u00dfe";
    heap.name_second(NVTX_MESSAGE_TYPE_UNICODE, name);
    store<<<1, 1>>>(heap.base + 64, bug ? 10 : 9);
}

SCENARIO(nvtx_registered_name_and_reset) {
    Heap heap(NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR);
    nvtxMessageValue_t name;
    name.registered = nvtxDomainRegisterStringA(heap.domain, "keys");
    heap.name_second(NVTX_MESSAGE_TYPE_REGISTERED, name);
    if (bug) nvtxMemHeapReset(heap.domain, heap.handle);
    store<<<1, 1>>>(heap.base + 64, 0);
}

// Only a sub-allocator's memory is freed with its regions.
SCENARIO(nvtx_layout_stays_usable) {
    Heap heap(bug ? NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR : NVTX_MEM_HEAP_USAGE_TYPE_LAYOUT);
    heap.unregister_second();
    store<<<1, 1>>>(heap.base + 64, 0);
}

int main(int argc, char** argv) {
    bug = argc > 2 && std::strcmp(argv[2], "bug") == 0;
    run_scenario(argc, argv);
    OK(cudaDeviceSynchronize());
}
