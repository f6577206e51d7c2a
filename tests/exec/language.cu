// Ordinary CUDA C++: the maths library, short floats, intrinsics, calls, the heap and cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cassert>
#include <cmath>
#include <cuda/atomic>
#include <cuda/barrier>

#include "check.h"

namespace cg = cooperative_groups;

constexpr int FUNCTIONS = 16, SAMPLES = 256;

template <class T>
__host__ __device__ void evaluate(int sample, T* out) {
    T x = T(scramble(sample) % 20000 + 1) / 1024, big = x * 65536;
    T values[FUNCTIONS] = {exp(-x),         log(x),        sin(x),        cos(big), tan(x / 16), pow(x, T(2.5)),
                           atan2(x, T(-3)), tanh(x / 8),   erf(x / 8),    cbrt(x),  log1p(x),    round(x),
                           fmod(big, T(7)), tgamma(x / 4), hypot(x, big), asinh(x)};
    for (int i = 0; i < FUNCTIONS; i++) out[sample * FUNCTIONS + i] = values[i];
}

template <class T>
__global__ void evaluate_all(T* out) {
    evaluate(threadIdx.x, out);
}

template <class T>
void compare_maths(T tolerance) {
    T *device = zeros<T>(SAMPLES * FUNCTIONS), *host = zeros<T>(SAMPLES * FUNCTIONS);
    evaluate_all<<<1, SAMPLES>>>(device);
    finish();
    for (int sample = 0; sample < SAMPLES; sample++) evaluate(sample, host);
    for (int i = 0; i < SAMPLES * FUNCTIONS; i++) REQUIRE(fabs(device[i] - host[i]) <= tolerance * fabs(host[i]));
}

void maths() {
    compare_maths<float>(1e-6f);
    compare_maths<double>(3e-15);
}

// The headers do each of these in software on the host, and with PTX on the device.
__host__ __device__ void short_floats_of(int sample, float* out) {
    float x = int(scramble(sample) % 4001 - 2000) / 37.0f, y = int(scramble(~sample) % 999 + 1) / 61.0f;
    __half2 h = __floats2half2_rn(x, y);
    __nv_bfloat162 b = __floats2bfloat162_rn(x, y);
    float values[FUNCTIONS] = {__low2float(h * h),
                               __high2float(h + __lowhigh2highlow(h)),
                               __hmax(h.x, h.y),
                               __habs(h.x),
                               float(h.x < h.y),
                               __float2half_rd(x),
                               __double2half(x),
                               __int2half_rn(sample * 97),
                               __low2float(b * b),
                               __high2float(b - __lowhigh2highlow(b)),
                               __float2bfloat16_rz(y),
                               float(__half2int_rz(h.x)),
                               float(__nv_fp8_e4m3(x * 9)),
                               float(__nv_fp8_e5m2(y)),
                               float2(__nv_fp8x2_e4m3(h)).y,
                               __hneg(b.x)};
    for (int i = 0; i < FUNCTIONS; i++) out[sample * FUNCTIONS + i] = values[i];
}

__global__ void short_floats_kernel(float* out, __half* half_sum, __nv_bfloat162* brain_sum) {
    short_floats_of(threadIdx.x, out);
    atomicAdd(half_sum, __half(2));
    atomicAdd(brain_sum, __floats2bfloat162_rn(1, -1));
}

void short_floats() {
    float *device = zeros<float>(SAMPLES * FUNCTIONS), *host = zeros<float>(SAMPLES * FUNCTIONS);
    auto half_sum = zeros<__half>(2);
    auto brain_sum = zeros<__nv_bfloat162>(1);
    short_floats_kernel<<<1, SAMPLES>>>(device, half_sum, brain_sum);
    finish();
    for (int sample = 0; sample < SAMPLES; sample++) short_floats_of(sample, host);
    for (int i = 0; i < SAMPLES * FUNCTIONS; i++) REQUIRE(device[i] == host[i]);
    REQUIRE(float(*half_sum) == 2 * SAMPLES && float(brain_sum->y) == -SAMPLES);
}

struct Shape {
    __device__ virtual int area() const = 0;
    __device__ virtual ~Shape() {}
};

struct Square : Shape {
    int side;
    __device__ Square(int side) : side(side) {}
    __device__ int area() const override { return side * side; }
};

struct Strip : Shape {
    char length;
    __device__ Strip(int length) : length(length) {}
    __device__ int area() const override { return length; }
};

struct Mixed {
    char tag;
    short counts[3];
    double weight;
};

__host__ __device__ __noinline__ Mixed step(Mixed mixed, int depth) {
    mixed.counts[depth % 3] += mixed.tag;
    mixed.weight *= 2;
    return depth ? step(mixed, depth - 1) : mixed;
}

__constant__ int PRIMES[] = {2, 3, 5, 7, 11};

__host__ __device__ long long churn(int i, Mixed start, const int* primes) {
    unsigned __int128 wide = (unsigned __int128)scramble(i) << 77 | i;
    Mixed end = step(start, i % 5);
    long long total = end.counts[i % 3] + (long long)end.weight + (long long)(wide % 1000003);
    for (int turn = 0; turn < i % 7; turn++) {
        switch (scramble(i + turn) % 9) {
            case 0: total *= primes[turn % 5]; break;
            case 1: total /= -3; continue;
            case 2: total ^= 0x55; [[fallthrough]];
            case 3: total = (signed char)total; break;
            case 4: return total;
            default: total += turn;
        }
        total++;
    }
    return total;
}

__global__ void calls_kernel(long long* out, Mixed start) {
    int i = threadIdx.x;
    Shape* shape = i % 3 ? (Shape*)new Square(i) : new Strip(i);
    out[i] = churn(i, start, PRIMES) + shape->area();
    delete shape;
}

void calls() {
    long long* out = zeros<long long>(100);
    Mixed start{-3, {1, 2, 3}, 1.5};
    int primes[] = {2, 3, 5, 7, 11};
    calls_kernel<<<1, 100>>>(out, start);
    finish();
    for (int i = 0; i < 100; i++) REQUIRE(out[i] == churn(i, start, primes) + (i % 3 ? i * i : i));
}

__global__ void groups_kernel(int* out, const int* in, int* total) {
    __shared__ int staged[128];
    cg::grid_group grid = cg::this_grid();
    cg::thread_block block = cg::this_thread_block();
    cg::memcpy_async(block, staged, in + 128 * blockIdx.x, sizeof staged);
    cg::wait(block);
    int value = staged[127 - threadIdx.x], i = grid.thread_rank();
    int result = cg::reduce(cg::tiled_partition<64>(block), value, cg::plus<int>());
    result += cg::inclusive_scan(cg::tiled_partition<8>(block), 1);
    result += cg::labeled_partition(cg::tiled_partition<32>(block), i % 4).size();
    for (int round = 1; round <= 3; round++) {
        atomicAdd(total, 1);
        grid.sync();
        result += *total;
        grid.sync();
    }
    out[i] = result;
}

void groups() {
    const int threads = 24 * 128;
    int *out = zeros<int>(threads), *in = zeros<int>(threads), *total = zeros<int>(1);
    for (int i = 0; i < threads; i++) in[i] = i / 64;
    void* arguments[] = {&out, &in, &total};
    REQUIRE(cudaLaunchCooperativeKernel((void*)groups_kernel, threads / 128, 128, arguments) == cudaSuccess);
    finish();
    for (int i = 0; i < threads; i++) REQUIRE(out[i] == 64 * (i / 64 ^ 1) + i % 8 + 1 + 8 + 6 * threads);
}

__global__ void __cluster_dims__(2, 1, 1) cluster_kernel(int* out, const int4* in) {
    __shared__ int4 staged[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    cg::cluster_group cluster = cg::this_cluster();
    if (threadIdx.x == 0) init(&barrier, blockDim.x);
    __syncthreads();
    cuda::memcpy_async(cg::this_thread_block(), staged, in + 64 * blockIdx.x, cuda::aligned_size_t<16>(sizeof staged),
                       barrier);
    barrier.arrive_and_wait();
    cluster.sync();
    out[64 * blockIdx.x + threadIdx.x] = cluster.map_shared_rank(staged, cluster.block_rank() ^ 1)[threadIdx.x].z;
    cluster.sync();
}

void clusters() {
    int* out = zeros<int>(256);
    int4* in = zeros<int4>(256);
    for (int i = 0; i < 256; i++) in[i].z = i;
    cluster_kernel<<<4, 64>>>(out, in);
    finish();
    for (int i = 0; i < 256; i++) REQUIRE(out[i] == (i ^ 64));
}

__global__ void locks_kernel(int* state) {
    cuda::atomic_ref<int, cuda::thread_scope_system> go(state[0]);
    go.wait(0);
    while (atomicCAS(&state[1], 0, 1) != 0) {
    }
    __threadfence();
    *(volatile int*)&state[2] += 1;
    __threadfence();
    atomicExch(&state[1], 0);
}

void locks() {
    int* state;
    REQUIRE(cudaMallocHost(&state, 3 * sizeof(int)) == cudaSuccess);
    memset(state, 0, 3 * sizeof(int));
    locks_kernel<<<8, 96>>>(state);
    __atomic_store_n(state, 1, __ATOMIC_SEQ_CST);
    finish();
    REQUIRE(state[2] == 8 * 96);
}

__global__ void print_kernel(int seven) {
    char word[] = {'o', char('d' + seven), 0};
    printf("%d|%5.2f|%-4s|%c|%#llx|%hu|%*d|%.1s|%e|100%%\n", -seven, 2.5f, word, 'z', 1ull << 40, 65537, 3, seven, "ab",
           1e10);
    assert(seven == 7);
}

void print() {
    print_kernel<<<1, 2>>>(7);
    finish();
}

void assertion() {
    print_kernel<<<1, 1>>>(8);
    REQUIRE(cudaDeviceSynchronize() == cudaErrorAssert);
}

int main(int, char** argv) {
    return run_scenario(argv[1], {SCENARIO(maths), SCENARIO(short_floats), SCENARIO(calls), SCENARIO(groups),
                                  SCENARIO(clusters), SCENARIO(locks), SCENARIO(print), SCENARIO(assertion)});
}
