// Tensor cores and bulk copies. The matrices hold small integers, so every product is exact in any order.
// nvcc: -gencode arch=compute_90a,code=[sm_90a,compute_90a]
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <mma.h>

#include <cuda/ptx>

#include "check.h"

using namespace nvcuda;
namespace ptx = cuda::ptx;

__host__ __device__ int a_at(int row, int k) { return scramble(row * 1000 + k) % 7 - 3; }
__host__ __device__ int b_at(int k, int column) { return scramble(~(k * 1000 + column)) % 5 - 2; }

template <class T>
void require_product(const T* out, int m, int n, int depth, int addend = 0) {
    finish();
    for (int i = 0; i < m * n; i++) {
        int sum = addend;
        for (int k = 0; k < depth; k++) sum += a_at(i / n, k) * b_at(k, i % n);
        REQUIRE(double(out[i]) == sum);
    }
}

template <int M, int N, int K, class Tag, class Sum, class LayoutA, class LayoutB, class Stored>
__global__ void fragments_kernel(Sum* out, const Stored* a, const Stored* b) {
    wmma::fragment<wmma::matrix_a, M, N, K, Tag, LayoutA> a_fragment;
    wmma::fragment<wmma::matrix_b, M, N, K, Tag, LayoutB> b_fragment;
    wmma::fragment<wmma::accumulator, M, N, K, Sum> sum;
    wmma::fill_fragment(sum, Sum(1));
    wmma::load_matrix_sync(a_fragment, a, 64);
    wmma::load_matrix_sync(b_fragment, b, 64);
    wmma::mma_sync(sum, a_fragment, b_fragment, sum);
    wmma::store_matrix_sync(out, sum, M, wmma::mem_col_major);
    __syncwarp();
    wmma::load_matrix_sync(sum, out, M, wmma::mem_col_major);
    __syncwarp();
    wmma::store_matrix_sync(out, sum, N, wmma::mem_row_major);
}

template <int M, int N, int K, class Tag, class Sum, class LayoutA, class LayoutB, class Stored = Tag>
void fragments_of() {
    Stored *a = zeros<Stored>(64 * 64), *b = zeros<Stored>(64 * 64);
    for (int i = 0; i < 64 * 64; i++) {
        a[i] = Stored(float(std::is_same_v<LayoutA, wmma::row_major> ? a_at(i / 64, i % 64) : a_at(i % 64, i / 64)));
        b[i] = Stored(float(std::is_same_v<LayoutB, wmma::row_major> ? b_at(i / 64, i % 64) : b_at(i % 64, i / 64)));
    }
    Sum* out = zeros<Sum>(M * N);
    fragments_kernel<M, N, K, Tag, Sum, LayoutA, LayoutB><<<1, 32>>>(out, a, b);
    require_product(out, M, N, K, 1);
}

void fragments() {
    using Rows = wmma::row_major;
    using Columns = wmma::col_major;
    fragments_of<16, 16, 16, half, float, Rows, Columns>();
    fragments_of<32, 8, 16, half, half, Columns, Rows>();
    fragments_of<8, 32, 16, __nv_bfloat16, float, Rows, Rows>();
    fragments_of<16, 16, 16, signed char, int, Columns, Columns>();
    fragments_of<16, 16, 8, wmma::precision::tf32, float, Rows, Rows, float>();
    fragments_of<8, 8, 4, double, double, Rows, Columns>();
}

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Writes a 16 by 8 tile of a sum as the ISA lays it out.
template <class T>
__device__ void store_tile(T* out, int width, const T* sum) {
    for (int i = 0; i < 4; i++) out[(threadIdx.x % 32 / 4 + i / 2 * 8) * width + threadIdx.x % 4 * 2 + i % 2] = sum[i];
}

__global__ void halves_kernel(float* out) {
    __shared__ alignas(16) half a[16][16], b[16][8];
    int lane = threadIdx.x;
    for (int i = lane; i < 256; i += 32) a[i / 16][i % 16] = a_at(i / 16, i % 16);
    for (int i = lane; i < 128; i += 32) b[i / 8][i % 8] = b_at(i / 8, i % 8);
    __syncwarp();
    unsigned x[4], y[2];
    float sum[4] = {};
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(&a[lane % 16][lane / 16 * 8]))
                 : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.b16 {%0, %1}, [%2];"
                 : "=r"(y[0]), "=r"(y[1])
                 : "l"(b[lane % 16])
                 : "memory");
    // Transposing the first half of B twice, once in registers and once on the way to memory, changes nothing.
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(y[0]));
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(shared_address(b[lane % 8])),
                 "r"(y[0])
                 : "memory");
    __syncwarp();
    y[0] = ((unsigned*)b)[lane];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
    store_tile(out, 8, sum);
}

template <class Byte, class Sum>
__global__ void bytes_kernel(Sum* out) {
    alignas(4) Byte a[16], b[8];
    int group = threadIdx.x / 4, first = threadIdx.x % 4 * 4;
    for (int i = 0; i < 16; i++) a[i] = Byte(a_at(group + i / 4 % 2 * 8, first + i % 4 + i / 8 * 16));
    for (int i = 0; i < 8; i++) b[i] = Byte(b_at(first + i % 4 + i / 4 * 16, group));
    unsigned x[4], y[2], bits[4] = {};
    memcpy(x, a, sizeof x);
    memcpy(y, b, sizeof y);
#define MMA(types)                                                                                                   \
    asm("mma.sync.aligned.m16n8k32.row.col" types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])                                                 \
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]))
    if (std::is_same_v<Sum, int>) {
        MMA(".s32.s8.s8.s32");
    } else {
        MMA(".f32.e4m3.e4m3.f32");
    }
    Sum sum[4];
    memcpy(sum, bits, sizeof sum);
    store_tile(out, 8, sum);
}

void registers() {
    float* out = zeros<float>(16 * 8);
    halves_kernel<<<1, 32>>>(out);
    require_product(out, 16, 8, 16);
    bytes_kernel<__nv_fp8_e4m3><<<1, 32>>>(out);
    require_product(out, 16, 8, 32);
    bytes_kernel<signed char><<<1, 32>>>((int*)out);
    require_product((int*)out, 16, 8, 32);
}

CUtensorMap map_of(void* address, CUtensorMapDataType type, int size, unsigned width, unsigned height,
                   unsigned box_width, unsigned box_height, CUtensorMapSwizzle swizzle) {
    decltype(&cuTensorMapEncodeTiled) encode;
    REQUIRE(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault) ==
            cudaSuccess);
    CUtensorMap map;
    cuuint64_t sizes[] = {width, height}, stride = width * size;
    cuuint32_t box[] = {box_width, box_height}, steps[] = {1, 1};
    REQUIRE(encode(&map, type, 2, address, sizes, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
    return map;
}

// One block for each 64 rows and each slice of DEPTH along K. The slices add their sums to the result.
template <int DEPTH>
__global__ void pipeline_kernel(const __grid_constant__ CUtensorMap a_map, const __grid_constant__ CUtensorMap b_map,
                                const __grid_constant__ CUtensorMap out_map) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ alignas(1024) half a[64 * DEPTH], b[8 * DEPTH];
    __shared__ alignas(128) float staged[64 * 8];
    __shared__ uint64_t loaded;
    int row = 64 * blockIdx.x, k = DEPTH * blockIdx.y;
    if (threadIdx.x == 0) {
        ptx::mbarrier_init(&loaded, 1);
        ptx::fence_proxy_async();
    }
    __syncthreads();
    if (threadIdx.x == 127) {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, a, &a_map, {k, row}, &loaded);
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, b, &b_map, {k, 0}, &loaded);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded,
                                       sizeof a + sizeof b);
    }
    while (!ptx::mbarrier_try_wait_parity(&loaded, 0)) {
    }
    // Eight rows of DEPTH halves lie between row groups, and the swizzle spans one row.
    uint64_t layout = 1ull << 16 | uint64_t(DEPTH) << 32 | uint64_t(DEPTH == 64 ? 1 : DEPTH == 32 ? 2 : 3) << 62;
    float sum[4] = {};
    for (int step = 0; step < DEPTH; step += 16) {
        asm volatile(
            "wgmma.fence.sync.aligned;\n"
            "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;\n"
            "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "l"(layout | shared_address(a + step) >> 4), "l"(layout | shared_address(b + step) >> 4)
            : "memory");
    }
    store_tile(staged + threadIdx.x / 32 * 16 * 8, 8, sum);
    ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) {
        ptx::cp_reduce_async_bulk_tensor(ptx::space_global, ptx::space_shared, ptx::op_add, &out_map, {0, row}, staged);
        ptx::cp_async_bulk_commit_group();
        ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
    }
#endif
}

template <int DEPTH>
void pipeline_of(CUtensorMapSwizzle swizzle) {
    // Neither size is a multiple of the box, so loads are filled and stores are clipped.
    const int m = 100, k = 72;
    half *a = zeros<half>(m * k), *b = zeros<half>(8 * k);
    for (int i = 0; i < m * k; i++) a[i] = a_at(i / k, i % k);
    for (int i = 0; i < 8 * k; i++) b[i] = b_at(i % k, i / k);
    float* out = zeros<float>(m * 8 + 1);
    pipeline_kernel<DEPTH><<<dim3(2, k / DEPTH + 1), 128>>>(
        map_of(a, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, k, m, DEPTH, 64, swizzle),
        map_of(b, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, k, 8, DEPTH, 8, swizzle),
        map_of(out, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4, 8, m, 8, 64, CU_TENSOR_MAP_SWIZZLE_NONE));
    require_product(out, m, 8, k);
}

void pipeline() {
    pipeline_of<16>(CU_TENSOR_MAP_SWIZZLE_32B);
    pipeline_of<32>(CU_TENSOR_MAP_SWIZZLE_64B);
    pipeline_of<64>(CU_TENSOR_MAP_SWIZZLE_128B);
}

// The first block of a pair loads for both, and each sends the other its rank. Both then add all they have to `out`.
__global__ void __cluster_dims__(2, 1, 1) multicast_kernel(int* out, const int* in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ alignas(16) int staged[68];
    __shared__ uint64_t arrived;
    unsigned rank = __clusterRelativeBlockRank();
    ptx::mbarrier_init(&arrived, 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived, sizeof staged);
    ptx::fence_proxy_async();
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
    if (rank == 0)
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, staged, in, 64 * sizeof(int), &arrived, uint16_t(3));
    int message[4] = {1, 2, 3, int(rank)};
    ptx::st_async((int*)__cluster_map_shared_rank(staged + 64, rank ^ 1), message,
                  (uint64_t*)__cluster_map_shared_rank(&arrived, rank ^ 1));
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &arrived, 0)) {
    }
    ptx::fence_proxy_async();
    ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, out, staged, sizeof staged);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
}

void multicast() {
    int *out = zeros<int>(68), *in = zeros<int>(64);
    for (int i = 0; i < 64; i++) in[i] = i;
    multicast_kernel<<<2, 1>>>(out, in);
    finish();
    for (int i = 0; i < 64; i++) REQUIRE(out[i] == 2 * i);
    REQUIRE(out[64] == 2 && out[66] == 6 && out[67] == 1);
}

int main(int, char** argv) {
    return run_scenario(argv[1], {SCENARIO(fragments), SCENARIO(registers), SCENARIO(pipeline), SCENARIO(multicast)});
}
