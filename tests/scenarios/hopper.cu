// Warp-wide and asynchronous instructions. A bad one must be reported, and must not hang the threads that wait for it.
// nvcc: -arch=compute_90a -code=sm_90a,compute_90a
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <cuda/ptx>

#include "scenario.h"

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__global__ void matrix_rows(int load_stride, int store_stride, unsigned* out) {
    __shared__ __align__(16) unsigned from[64], to[64];
    from[threadIdx.x] = from[threadIdx.x + 32] = 7, to[threadIdx.x] = 0;
    __syncwarp();
    // Only the first 16 lanes give a row, so the others may hold anything.
    const unsigned source = shared_address(from) + threadIdx.x * load_stride;
    const unsigned target = shared_address(to) + threadIdx.x * store_stride;
    unsigned a, b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(source));  // <- ldmatrix_row
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(target), "r"(a), "r"(b) : "memory");  // <- stmatrix_row
    __syncwarp();
    out[threadIdx.x] = to[threadIdx.x];
}
unsigned copied_rows(int load_stride, int store_stride) {
    unsigned* out = device_array(32, 1u);
    matrix_rows<<<1, 32>>>(load_stride, store_stride, out);
    return read_back(out);
}
SCENARIO(ldmatrix_row, "out-of-bounds") { REQUIRE(copied_rows(bug ? 1024 : 16, 16) == (bug ? 0 : 7)); }
SCENARIO(stmatrix_row, "out-of-bounds") { REQUIRE(copied_rows(16, bug ? 1024 : 16) == (bug ? 0 : 7)); }

__global__ void square(const half* in, unsigned stride, float* out) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b;
    fragment<accumulator, 16, 16, 16, float> c;
    fill_fragment(c, 0);
    load_matrix_sync(a, in, stride);  // <- wmma_load_last_row
    load_matrix_sync(b, in, 16);
    mma_sync(c, a, b, c);
    store_matrix_sync(out, c, 16, mem_row_major);  // <- wmma_store_last_row
}
SCENARIO(wmma_load_last_row, "out-of-bounds") {
    float* out = device_array(256, 1.0f);
    square<<<1, 32>>>(device_array(15 * 24 + (bug ? 15 : 16), __float2half(1)), 24, out);
    REQUIRE(read_back(out + 255) == (bug ? 0 : 16));
}
SCENARIO(wmma_store_last_row, "out-of-bounds") {
    square<<<1, 32>>>(device_array(256, __float2half(1)), 16, device_array(bug ? 255 : 256, 1.0f));
}

__global__ void bulk_load(const int* in, unsigned bytes, int barrier, int* out) {
    __shared__ __align__(16) int tile[64];
    __shared__ uint64_t barriers[2];
    if (threadIdx.x == 0) {
        tile[0] = 0;
        ptx::mbarrier_init(barriers + barrier, 1);  // <- barrier_past_its_array
        ptx::fence_proxy_async();
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barriers + barrier, bytes);
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, tile, in, bytes, barriers + barrier);  // <- bulk_source
    }
    __syncthreads();
    while (!ptx::mbarrier_try_wait_parity(barriers + barrier, 0)) {}
    *out = tile[0];
}
int bulk_loaded(int elements, unsigned bytes, int barrier) {
    int* out = device_array(1, 1);
    bulk_load<<<1, 64>>>(device_array(elements, 5), bytes, barrier, out);
    return read_back(out);
}
SCENARIO(bulk_source, "out-of-bounds") { REQUIRE(bulk_loaded(bug ? 63 : 64, 256, 0) == (bug ? 0 : 5)); }
SCENARIO(bulk_target, "out-of-bounds bulk_source") { REQUIRE(bulk_loaded(128, bug ? 272 : 256, 0) == (bug ? 0 : 5)); }
SCENARIO(barrier_past_its_array, "out-of-bounds") { REQUIRE(bulk_loaded(64, 256, bug ? 2 : 1) == (bug ? 0 : 5)); }

__global__ void __cluster_dims__(2) broadcast(const int* in, int* out) {
    __shared__ __align__(16) int tile[16];
    __shared__ uint64_t barrier;
    tile[0] = 0;
    ptx::mbarrier_init(&barrier, 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier, 64);
    ptx::fence_proxy_async();
    cg::this_cluster().sync();
    if (blockIdx.x == 0) ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, tile, in, 64, &barrier, uint16_t{3});  // <- multicast_source
    while (!ptx::mbarrier_try_wait_parity(&barrier, 0)) {}
    out[blockIdx.x] = tile[0];
    cg::this_cluster().sync();
}
SCENARIO(multicast_source, "out-of-bounds") {
    int* out = device_array(2, 1);
    broadcast<<<2, 1>>>(device_array(bug ? 15 : 16, 5), out);
    REQUIRE(read_back(out + 1) == (bug ? 0 : 5));
}

__global__ void __cluster_dims__(2) write_to_partner(int index, int* out) {
    __shared__ int first[8], second[8];
    first[7] = second[0] = 0;
    cg::cluster_group cluster = cg::this_cluster();
    cluster.sync();
    cluster.map_shared_rank(first, blockIdx.x ^ 1)[index] = 4;  // <- partners_shared_array
    cluster.sync();
    out[blockIdx.x] = first[7] + 10 * second[0];
}
SCENARIO(partners_shared_array, "out-of-bounds") {
    int* out = device_array(2, 1);
    write_to_partner<<<2, 1>>>(bug ? 8 : 7, out);
    REQUIRE(read_back(out) == (bug ? 0 : 4));
}

// A is 64 by 16 and B is 8 by 16, in core matrices of 128 bytes.
__global__ void warpgroup_product(int a_bytes, float* out) {
    extern __shared__ __align__(128) half tiles[];
    for (int i = threadIdx.x; i < (256 + a_bytes) / 2; i += 128) tiles[i] = __float2half(1);
    ptx::fence_proxy_async();
    __syncthreads();
    const uint64_t layout = uint64_t{256 / 16} << 32 | (128 / 16) << 16;
    const uint64_t b = layout | (shared_address(tiles) & 0x3ffff) >> 4, a = b + 256 / 16;
    float c[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "l"(a), "l"(b));  // <- wgmma_tile
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : "+f"(c[3]) :: "memory");
    out[threadIdx.x] = c[3];
}
SCENARIO(wgmma_tile, "out-of-bounds") {
    float* out = device_array(128, 0.0f);
    const int a_bytes = bug ? 2032 : 2048;
    warpgroup_product<<<1, 128, 256 + a_bytes>>>(a_bytes, out);
    REQUIRE(read_back(out + 127) == 16 || bug);
}
