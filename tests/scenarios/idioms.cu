// Correct code that looks wrong to a bounds checker.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>

#include "scenario.h"

namespace cg = cooperative_groups;

__global__ void mirror(int* from, int* to, int n) {
    for (int* p = from; p != from + n; ++p) *(p + (to - from)) = *p;
}
SCENARIO(offset_between_buffers, "none") {
    int* to = device_array(9, 0);
    mirror<<<1, 1>>>(device_array(9, 4), to, 9);
    REQUIRE(read_back(to + 8) == 4);
}

__global__ void by_offset(char* base, long long offset) { base[offset] = 5; }
SCENARIO(null_base_with_address_as_offset, "none") {
    char* bytes = device_array(3, 'a');
    by_offset<<<1, 1>>>(nullptr, reinterpret_cast<long long>(bytes + 2));
    REQUIRE(read_back(bytes + 2) == 5);
}

__global__ void branchless(int* a, int* b) {
    uintptr_t mask = -uintptr_t(threadIdx.x % 2);
    int* chosen = reinterpret_cast<int*>((uintptr_t(a) & mask) | (uintptr_t(b) & ~mask));
    chosen[threadIdx.x / 2] = 1;
}
SCENARIO(select_by_mask, "none") {
    int* a = device_array(4, 0);
    branchless<<<1, 8>>>(a, device_array(4, 0));
    REQUIRE(read_back(a + 3) == 1);
}

__global__ void lower_of(int* a, int* b) { *reinterpret_cast<int*>(min(uintptr_t(a), uintptr_t(b))) += 1; *(a > b ? a : b) += 1; }
SCENARIO(ordered_by_address, "none") {
    int* a = device_array(1, 0);
    lower_of<<<1, 1>>>(a, device_array(1, 0));
    REQUIRE(read_back(a) == 1);
}

struct XorLink { uintptr_t both; int value; };
__global__ void walk_xor(XorLink* a, XorLink* b, XorLink* c, int* out) {
    *a = {uintptr_t(b), 1}, *b = {uintptr_t(a) ^ uintptr_t(c), 2}, *c = {uintptr_t(b), 3};
    __threadfence();
    for (XorLink *before = nullptr, *link = a; link;) {
        *out += link->value;
        XorLink* next = reinterpret_cast<XorLink*>(link->both ^ uintptr_t(before));
        before = link, link = next;
    }
}
SCENARIO(xor_list, "none") {
    int* out = device_array(1, 0);
    walk_xor<<<1, 1>>>(device_array(1, XorLink{}), device_array(1, XorLink{}), device_array(1, XorLink{}), out);
    REQUIRE(read_back(out) == 6);
}

__global__ void counted_pointer(unsigned long long* head, int* node) {
    atomicExch(head, uintptr_t(node) | 7ull << 48);
    *reinterpret_cast<int*>(atomicAdd(head, 1ull << 48) << 16 >> 16) = 3;
}
SCENARIO(counter_in_high_bits, "none") {
    int* node = device_array(1, 0);
    counted_pointer<<<1, 1>>>(device_array(1, 0ull), node);
    REQUIRE(read_back(node) == 3);
}

__global__ void bump(unsigned long long* cursor) { *reinterpret_cast<int*>(atomicAdd(cursor, sizeof(int))) = 1; }
SCENARIO(bump_allocator, "none") {
    int* arena = device_array(32, 0);
    bump<<<1, 32>>>(device_array<unsigned long long>(1, uintptr_t(arena)));
    REQUIRE(read_back(arena + 31) == 1);
}

struct Span { int *begin, *end; };
__global__ void last_of(const Span* spans, int* out) { out[threadIdx.x] = spans[threadIdx.x].end[-1]; }
SCENARIO(stored_end_pointers, "none") {
    std::vector<Span> spans;
    for (int size : {1, 64, 128, 1024, 1 << 19}) {
        int* values = device_array(size, size);
        spans.push_back({values, values + size});
    }
    Span* table = device_array(5, Span{});
    CHECK(cudaMemcpy(table, spans.data(), 5 * sizeof(Span), cudaMemcpyHostToDevice));
    int* out = device_array(5, 0);
    last_of<<<1, 5>>>(table, out);
    REQUIRE(read_back(out + 4) == 1 << 19);
}

__global__ void ghost_rows(int* const* rows, int first, int* out) { *out = rows[0][first]; }
SCENARIO(stored_biased_pointer, "none") {
    for (int first : {1, 100, 100000}) {
        int* out = device_array(1, 0);
        ghost_rows<<<1, 1>>>(device_array(1, device_array(64, 8) - first), first, out);
        REQUIRE(read_back(out) == 8);
    }
}

__global__ void add_byte(unsigned char* bytes, int i) {
    unsigned* word = reinterpret_cast<unsigned*>(uintptr_t(bytes + i) & ~uintptr_t(3));
    unsigned shift = uintptr_t(bytes + i) % 4 * 8, seen = *word, assumed;
    do seen = atomicCAS(word, assumed = seen, seen + (1u << shift));
    while (seen != assumed);
}
SCENARIO(byte_atomic_at_the_end, "none") {
    unsigned char* bytes = device_array<unsigned char>(5, 0);
    add_byte<<<1, 32>>>(bytes, 4);
    REQUIRE(read_back(bytes + 4) == 32);
}

__global__ void optional(const int* bias, const int* unused, int* out) { *out = bias ? *bias : unused ? 2 : 1; }
SCENARIO(null_and_freed_arguments_unused, "none") {
    int *freed = device_array(1, 0), *out = device_array(1, 0);
    CHECK(cudaFree(freed));
    optional<<<1, 1>>>(nullptr, freed, out);
    REQUIRE(read_back(out) == 2);
}

__device__ __noinline__ int total(const int* values, int n) { return n ? values[0] + total(values + 1, n - 1) : 0; }
__constant__ int fixed[3] = {1, 1, 1};
struct Three { int values[3]; };
__global__ void every_space(const int* global, const __grid_constant__ Three given, int* out) {
    __shared__ int shared[3];
    int local[3];
    for (int i = 0; i < 3; ++i) shared[i] = local[i] = global[i];
    __syncthreads();
    const int* all[] = {global, shared, local, fixed, given.values};
    atomicAdd(out, total(all[threadIdx.x], 3));
}
SCENARIO(table_of_every_space, "none") {
    int* out = device_array(1, 0);
    every_space<<<1, 5>>>(device_array(3, 1), Three{{1, 1, 1}}, out);
    REQUIRE(read_back(out) == 15);
}

struct Entry { int key; struct Hook { Hook* next; } hook; };
__device__ __noinline__ int key_of(Entry::Hook* hook) {
    return reinterpret_cast<Entry*>(reinterpret_cast<char*>(hook) - offsetof(Entry, hook))->key;
}
__global__ void container(int* out) {
    Entry entry{*out + 4, {}};
    *out = key_of(&entry.hook);
}
SCENARIO(container_of_a_stack_field, "none") {
    int* out = device_array(1, 0);
    container<<<1, 1>>>(out);
    REQUIRE(read_back(out) == 4);
}

struct Small { int head[3]; int tail[5]; };
__device__ __noinline__ void touch(int* values, int i) { values[i] += 1; }
__global__ void whole_and_parts(int* out, int n) {
    Small small = {};
    touch(small.tail, n % 5);
    touch(small.head, n % 3);
    for (int i = 0; i < n; ++i) *out += reinterpret_cast<int*>(&small)[i];
    int rows[4][4] = {};
    touch(rows[2], n % 4);
    for (int* cell = &rows[3][3]; cell >= rows[0]; cell -= n / 8) *out += *cell;
}
SCENARIO(stack_object_whole_and_in_parts, "none") {
    int* out = device_array(1, 0);
    whole_and_parts<<<1, 1>>>(out, 8);
    REQUIRE(read_back(out) == 3);
}

__global__ void scoped(int* out, int n) {
    {
        int small[2];
        for (int i = 0; i < 2; ++i) small[i] = 0;
        touch(small, n % 2);
        *out += small[n % 2];
    }
    {
        int large[12];
        for (int i = 0; i < 12; ++i) large[i] = 0;
        touch(large, n);
        *out += large[n];
    }
}
SCENARIO(arrays_sharing_a_stack_slot, "none") {
    int* out = device_array(1, 0);
    scoped<<<1, 1>>>(out, 11);
    REQUIRE(read_back(out) == 2);
}

__global__ void aligned_dynamic(int* out) {
    __shared__ char before[3];
    extern __shared__ char raw[];
    before[threadIdx.x % 3] = 0;
    int* values = reinterpret_cast<int*>((uintptr_t(raw) + 127) / 128 * 128);
    values[threadIdx.x ^ 5] = threadIdx.x;
    __syncthreads();
    *out = values[31] + before[*out % 3];
}
SCENARIO(dynamic_shared_rounded_up, "none") { aligned_dynamic<<<1, 32, 32 * sizeof(int) + 127>>>(device_array(1, 0)); }

__global__ void grid_sum(const int* in, int* partial, int* out) {
    __shared__ int staged[64];
    cg::thread_block block = cg::this_thread_block();
    cg::memcpy_async(block, staged, in + blockIdx.x * 64, sizeof staged);
    cg::wait(block);
    atomicAdd(&partial[blockIdx.x], cg::reduce(cg::tiled_partition<32>(block), staged[threadIdx.x], cg::plus<int>()));
    cg::this_grid().sync();
    *out = partial[0] + partial[1];
}
SCENARIO(cooperative_groups, "none") {
    int *in = device_array(128, 1), *partial = device_array(2, 0), *out = device_array(1, 0);
    void* arguments[] = {&in, &partial, &out};
    CHECK(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(grid_sum), 2, 64, arguments));
    REQUIRE(read_back(out) == 128 * 32);
}

__global__ void slow_maths(double* values) { values[0] = sin(values[0]) + pow(values[1], 0.5) + sinf(values[2]) + tgamma(values[1]); }
SCENARIO(maths_library_tables, "none") {
    double* values = device_array(3, 1e22);
    slow_maths<<<1, 1>>>(values);
    REQUIRE(read_back(values) > 1e10);
}

__global__ void prefetching(const int* in, int* out) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(in + 4096));
    *out = *in;
}
SCENARIO(prefetch_past_the_end, "none") { prefetching<<<1, 1>>>(device_array(1, 0), device_array(1, 0)); }

__global__ void zero_filled(const int* in, int* out, int n) {
    __shared__ int4 staged[4];
    int bytes = max(0, min(16, 4 * (n - 4 * int(threadIdx.x))));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
                 :: "r"(unsigned(__cvta_generic_to_shared(&staged[threadIdx.x]))), "l"(in + 4 * threadIdx.x), "r"(bytes) : "memory");
    atomicAdd(out, staged[threadIdx.x].x + staged[threadIdx.x].y);
}
SCENARIO(async_copy_with_zero_fill, "none") {
    int* out = device_array(1, 0);
    zero_filled<<<1, 4>>>(device_array(5, 1), out, 5);
    REQUIRE(read_back(out) == 3);
}

SCENARIO(ordered_by_an_event, "none") {
    cudaStream_t producer, consumer;
    cudaEvent_t done;
    CHECK(cudaStreamCreateWithFlags(&producer, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&consumer, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&done));
    for (int round = 0; round < 50; ++round) {
        char* bytes;
        CHECK(cudaMallocAsync(&bytes, 100, producer));
        by_offset<<<1, 1, 0, producer>>>(bytes, 99);
        CHECK(cudaEventRecord(done, producer));
        if (round % 3 == 0) CHECK(cudaStreamWaitEvent(consumer, done));
        if (round % 3 == 1) CHECK(cudaEventSynchronize(done));
        while (round % 3 == 2 && cudaStreamQuery(producer) != cudaSuccess) {}
        CHECK(cudaFreeAsync(bytes, consumer));
    }
}

SCENARIO(empty_calls, "none") {
    char *bytes = device_array(4, 'a'), *empty;
    CHECK(cudaMalloc(&empty, 0));
    CHECK(cudaMemcpy(empty, bytes, 0, cudaMemcpyDefault));
    CHECK(cudaMemset(bytes + 4, 0, 0));
    CHECK(cudaMemcpy2D(bytes, 64, bytes + 2, 64, 2, 1, cudaMemcpyDeviceToDevice));
    CHECK(cudaFree(empty));
    CHECK(cudaFree(nullptr));
    REQUIRE(cudaMalloc(&empty, size_t(1) << 50) == cudaErrorMemoryAllocation);
}
