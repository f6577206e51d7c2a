// Ordinary mistakes, written without regard to how capsan finds them.
// nvcc: --extended-lambda
#include <cuda_fp16.h>

#include "scenario.h"

__global__ void poke(int* p, long long i) {
    p[i] = 1;  // <- poke
}

struct Particle { float x, y, z; };
__global__ void last_field(Particle* particles, int i) {
    particles[i].z = 1;  // <- struct_tail
}
SCENARIO(struct_tail, "out-of-bounds") {
    last_field<<<1, 1>>>(reinterpret_cast<Particle*>(device_array<float>(bug ? 29 : 30, 0)), 9);
}

__global__ void pairs_of_halves(half2* values, int pairs) {
    if (threadIdx.x < pairs) values[threadIdx.x] = __hadd2(values[threadIdx.x], values[0]);  // <- odd_halves
}
SCENARIO(odd_halves, "out-of-bounds") {
    pairs_of_halves<<<1, 32>>>(reinterpret_cast<half2*>(device_array<short>(bug ? 21 : 22, 0)), 11);
}

__global__ void length_of(const char* text, int* length) {
    int n = 0;
    while (text[n]) ++n;  // <- unterminated_string
    *length = n;
}
SCENARIO(unterminated_string, "out-of-bounds") {
    char* text = device_array(13, 'a');
    if (!bug) CHECK(cudaMemset(text + 12, 0, 1));
    length_of<<<1, 1>>>(text, device_array(1, 0));
}

__global__ void ping_pong(int* a, int* b, int rounds) {
    for (int round = 0; round < rounds; ++round) {
        b[threadIdx.x] = a[threadIdx.x / 2] + 1;  // <- swapped_buffers
        __syncthreads();
        int* spare = a;
        a = b, b = spare;
    }
}
SCENARIO(swapped_buffers, "out-of-bounds") { ping_pong<<<1, 32>>>(device_array(16, 0), device_array(32, 0), bug ? 2 : 1); }

struct Batch { int* items[4]; int lengths[4]; };
__global__ void clear_batch(Batch batch) {
    if (threadIdx.x < batch.lengths[blockIdx.x]) batch.items[blockIdx.x][threadIdx.x] = 0;  // <- pointer_array_argument
}
SCENARIO(pointer_array_argument, "out-of-bounds") {
    Batch batch;
    for (int i = 0; i < 4; ++i) batch.items[i] = device_array(batch.lengths[i] = 5 + i, 1);
    batch.lengths[2] += bug;
    clear_batch<<<4, 32>>>(batch);
}

__constant__ float taps[5];
__global__ void filter(float* out, int radius) {
    for (int k = -radius; k <= radius; ++k) *out += taps[k + 2];  // <- constant_underflow
}
SCENARIO(constant_underflow, "out-of-bounds") { filter<<<1, 1>>>(device_array(1, 0.0f), 2 + bug); }

__device__ int* workspace;
__global__ void use_workspace(int i) {
    workspace[i] = 1;  // <- symbol_pointer <- symbol_pointer_freed
}
SCENARIO(symbol_pointer, "out-of-bounds") {
    int* values = device_array(10, 0);
    CHECK(cudaMemcpyToSymbol(workspace, &values, sizeof values));
    use_workspace<<<1, 1>>>(9 + bug);
}
SCENARIO(symbol_pointer_freed, "use-after-free") {
    int* values = device_array(10, 0);
    CHECK(cudaMemcpyToSymbol(workspace, &values, sizeof values));
    for (int i = 0; i < 3; ++i) use_workspace<<<1, 1>>>(0);
    if (bug) CHECK(cudaFree(values));
    use_workspace<<<1, 1>>>(0);
}

__device__ int counters[8];
__managed__ int shared_with_host[6];
SCENARIO(symbol_address, "out-of-bounds poke") {
    int* address;
    CHECK(cudaGetSymbolAddress(reinterpret_cast<void**>(&address), counters));
    poke<<<1, 1>>>(address, 7 + bug);
}
SCENARIO(managed_variable, "out-of-bounds poke") { poke<<<1, 1>>>(shared_with_host, 5 + bug); }

SCENARIO(pinned, "out-of-bounds poke") {
    int* values;
    CHECK(cudaMallocHost(&values, 10 * sizeof(int)));
    poke<<<1, 1>>>(values, 9 + bug);
}
SCENARIO(pinned_freed, "use-after-free poke") {
    int* values;
    CHECK(cudaMallocHost(&values, 10 * sizeof(int)));
    if (bug) CHECK(cudaFreeHost(values));
    poke<<<1, 1>>>(values, 0);
}
SCENARIO(registered, "out-of-bounds poke") {
    int *values = new int[2000], *mapped;
    CHECK(cudaHostRegister(values, 1000 * sizeof(int), cudaHostRegisterMapped));
    CHECK(cudaHostGetDevicePointer(&mapped, values, 0));
    poke<<<1, 1>>>(mapped, 999 + bug);
}
SCENARIO(gigabytes_away, "out-of-bounds poke") { poke<<<1, 1>>>(device_array(4, 0), bug ? 1ll << 30 : 0); }
SCENARIO(terabytes_away, "out-of-bounds poke") { poke<<<1, 1>>>(device_array(4, 0), bug ? -(1ll << 40) : 0); }
SCENARIO(power_of_two, "out-of-bounds poke") { poke<<<1, 1>>>(device_array(1 << 19, 0), (1 << 19) - 1 + bug); }

SCENARIO(smaller_after_clean_launches, "out-of-bounds poke") {
    for (int size : {10, 10, 10, 10, 10 - bug}) {
        int* values = device_array(size, 0);
        poke<<<1, 1>>>(values, 9);
        CHECK(cudaFree(values));
    }
}
SCENARIO(late_step, "out-of-bounds poke") {
    int* values = device_array(300, 0);
    for (int step = 0; step < 300 + bug; ++step) {
        poke<<<1, 1>>>(values, step);
        CHECK(cudaDeviceSynchronize());
    }
}

__global__ void append_if(const int* flags, int* out) {
    if (flags[threadIdx.x]) out[threadIdx.x] = 1;  // <- mask_changes
}
SCENARIO(mask_changes, "out-of-bounds") {
    int *flags = device_array(32, 0), *out = device_array(16, 0);
    for (int round = 0; round < 5; ++round) {
        if (round == 4) CHECK(cudaMemset(flags, 1, (16 + bug) * sizeof(int)));
        append_if<<<1, 32>>>(flags, out);
        CHECK(cudaDeviceSynchronize());
    }
}

__global__ void fold(int* out) {
    __shared__ int partial[64];
    partial[threadIdx.x] = threadIdx.x;  // <- block_grows
    __syncthreads();
    *out = partial[63 - threadIdx.x % 64];
}
SCENARIO(block_grows, "out-of-bounds") {
    int* out = device_array(1, 0);
    for (int threads : {64, 64, 64, 64, 64 + bug}) {
        fold<<<1, threads>>>(out);
        CHECK(cudaDeviceSynchronize());
    }
}

__global__ void halo(int* out, int first) {
    __shared__ int tile[8][8];
    tile[threadIdx.y][threadIdx.x] = 1;
    __syncthreads();
    if (threadIdx.y >= first) *out = tile[int(threadIdx.y) - 1][threadIdx.x];  // <- shared_row_before
}
SCENARIO(shared_row_before, "out-of-bounds") { halo<<<1, dim3(8, 8)>>>(device_array(1, 0), !bug); }

__global__ void bin(const int* samples, int* out) {
    __shared__ int bins[10];
    atomicAdd(&bins[samples[threadIdx.x]], 1);  // <- shared_atomic
    __syncthreads();
    *out = bins[0];
}
SCENARIO(shared_atomic, "out-of-bounds") { bin<<<1, 4>>>(device_array(4, 9 + bug), device_array(1, 0)); }

__global__ void doubles_after_ints(double* out, int ints) {
    extern __shared__ int carved[];
    double* values = reinterpret_cast<double*>(carved + ints);
    values[threadIdx.x] = 1;  // <- shared_misaligned
    __syncthreads();
    *out = values[1];
}
SCENARIO(shared_misaligned, "misaligned") { doubles_after_ints<<<1, 2, 64>>>(device_array(1, 0.0), 4 - bug); }

__global__ void traverse(int* out, int depth) {
    int stack[6], top = 0;
    for (int i = 0; i < depth; ++i) stack[top++] = out[0] + i;  // <- traversal_stack
    while (top > 0) out[1] = out[1] * 3 + stack[--top];
}
SCENARIO(traversal_stack, "out-of-bounds") { traverse<<<1, 1>>>(device_array(2, 0), 6 + bug); }

__device__ __noinline__ void fill_bytes(char* bytes, int count) {
    for (int i = 0; i < count; ++i) bytes[i] = i;  // <- callers_bytes
}
__global__ void format(int* out, int count) {
    char digits[16];
    fill_bytes(digits, count);
    *out = digits[*out];
}
SCENARIO(callers_bytes, "out-of-bounds") { format<<<1, 1>>>(device_array(1, 0), 16 + bug); }

__global__ void copy_bytes(char* to, const char* from, int count) {
    memcpy(to, from, count);  // <- device_memcpy
}
SCENARIO(device_memcpy, "out-of-bounds") { copy_bytes<<<1, 1>>>(device_array(10, 'a'), device_array(20, 'b'), 10 + bug); }

__global__ void read_only(const float* in, float* out, int i) {
    *out = __ldg(in + i);  // <- read_only_cache
}
SCENARIO(read_only_cache, "out-of-bounds") { read_only<<<1, 1>>>(device_array(7, 0.0f), device_array(1, 0.0f), 6 + bug); }

template <class Body>
__global__ void each(Body body) { body(threadIdx.x); }
SCENARIO(captured_pointer, "out-of-bounds") {
    int* values = device_array(31, 0);
    each<<<1, 31 + bug>>>([=] __device__(int i) { values[i] = i; });  // <- captured_pointer
}

__global__ void through_integer(uintptr_t address, int i) {
    *reinterpret_cast<int*>(address + i * sizeof(int)) = 1;  // <- integer_argument
}
SCENARIO(integer_argument, "out-of-bounds") { through_integer<<<1, 1>>>(uintptr_t(device_array(5, 0)), 4 + bug); }

__global__ void broadcast(int* values, int extra) {
    __shared__ int* row;
    if (threadIdx.x == 0) row = values + extra;
    __syncthreads();
    row[threadIdx.x] = 1;  // <- pointer_through_shared
}
SCENARIO(pointer_through_shared, "out-of-bounds") { broadcast<<<1, 32>>>(device_array(32, 0), bug); }

struct Link { Link* next; int value; };
__global__ void sum_list(const Link* link, int* out) {
    for (; link; link = link->next) *out += link->value;  // <- freed_link
}
SCENARIO(freed_link, "use-after-free") {
    Link* middle = device_array(1, Link{device_array(1, Link{nullptr, 3}), 2});
    Link* head = device_array(1, Link{middle, 1});
    if (bug) CHECK(cudaFree(middle));
    sum_list<<<1, 1>>>(head, device_array(1, 0));
}

struct Matrix { int* cells; };
__global__ void first_cell(Matrix* matrix) {
    matrix->cells[0] = 1;  // <- shallow_copy <- garbage_pointer
}
SCENARIO(shallow_copy, "wild-pointer") { first_cell<<<1, 1>>>(device_array(1, Matrix{bug ? new int[4] : device_array(4, 0)})); }
SCENARIO(garbage_pointer, "wild-pointer") {
    Matrix* matrix = device_array(1, Matrix{device_array(4, 0)});
    if (bug) CHECK(cudaMemset(matrix, 0xcd, sizeof(Matrix)));
    first_cell<<<1, 1>>>(matrix);
}

__global__ void new_array(int* out, int i, bool twice) {
    int* volatile values = new int[5];
    values[i] = 1;  // <- device_new
    *out = values[0];
    delete[] values;
    if (twice) delete[] values;  // <- device_double_delete
}
SCENARIO(device_new, "out-of-bounds") { new_array<<<1, 4>>>(device_array(1, 0), 4 + bug, false); }
SCENARIO(device_double_delete, "double-free") { new_array<<<1, 1>>>(device_array(1, 0), 0, bug); }

SCENARIO(memset_too_long, "out-of-bounds") {
    int* values = device_array(10, 0);
    cudaMemsetAsync(values + 1, 0, (9 + bug) * sizeof(int));  // <- memset_too_long
}
SCENARIO(copy_from_short, "out-of-bounds") {
    int *to = device_array(11, 0), *from = device_array(10, 0);
    cudaMemcpy(to, from, (10 + bug) * sizeof(int), cudaMemcpyDefault);  // <- copy_from_short
}
SCENARIO(copy_to_short_pinned, "out-of-bounds") {
    int *from = device_array(11, 0), *to;
    CHECK(cudaMallocHost(&to, 10 * sizeof(int)));
    cudaMemcpyAsync(to, from, (10 + bug) * sizeof(int), cudaMemcpyDeviceToHost);  // <- copy_to_short_pinned
}
SCENARIO(free_async_twice, "double-free") {
    int* values;
    CHECK(cudaMallocAsync(&values, 40, 0));
    CHECK(cudaFreeAsync(values, 0));
    if (bug) cudaFreeAsync(values, 0);  // <- free_async_twice
}
SCENARIO(pinned_freed_as_device, "invalid-free") {
    int* values;
    CHECK(cudaMallocHost(&values, 40));
    bug ? cudaFree(values) : cudaFreeHost(values);  // <- pinned_freed_as_device
}
SCENARIO(launch_after_free_async, "use-after-free poke") {
    int* values;
    CHECK(cudaMallocAsync(&values, 40, cudaStreamPerThread));
    if (bug) CHECK(cudaFreeAsync(values, cudaStreamPerThread));
    poke<<<1, 1, 0, cudaStreamPerThread>>>(values, 0);
}
SCENARIO(after_reset, "use-after-free poke") {
    int* values = device_array(4, 0);
    CHECK(cudaDeviceReset());
    int* fresh = device_array(4, 0);
    poke<<<1, 1>>>(bug ? values : fresh, 0);
}
