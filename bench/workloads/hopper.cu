// Tensor cores, asynchronous copies and the tensor memory accelerator. These need compute capability 9.0.
#include <cuda.h>
#include <cuda_fp16.h>

#include "bench.h"

void require_hopper() {
    int major;
    CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    if (major < 9) std::exit(4);
}

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr int kSide = 64, kDepth = 32, kPitch = kDepth + 8;

// Four warps make a 64 x 64 tile of a * transpose(b), from operands that cp.async stages one step ahead.
__global__ void __launch_bounds__(128) gemm_mma(const half* a, const half* b, float* c, int n) {
#if __CUDA_ARCH__ >= 900
    __shared__ alignas(16) half a_tiles[2][kSide][kPitch], b_tiles[2][kSide][kPitch];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, top = blockIdx.y * kSide, left = blockIdx.x * kSide;
    auto stage = [&](int step) {
        for (int chunk = threadIdx.x; chunk < kSide * kDepth / 8; chunk += 128) {
            int row = chunk / 4, k = chunk % 4 * 8;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&a_tiles[step % 2][row][k])),
                         "l"(a + (top + row) * n + step * kDepth + k));
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&b_tiles[step % 2][row][k])),
                         "l"(b + (left + row) * n + step * kDepth + k));
        }
    };
    float sums[kSide / 8][4] = {};
    stage(0);
    for (int step = 0; step < n / kDepth; ++step) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (step + 1 < n / kDepth) stage(step + 1);
#pragma unroll
        for (int k = 0; k < kDepth; k += 16) {
            unsigned p[4], q[2];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                         : "r"(shared_address(&a_tiles[step % 2][warp * 16 + lane % 16][k + lane / 16 * 8])));
#pragma unroll
            for (int part = 0; part < kSide / 8; ++part) {
                asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                             : "=r"(q[0]), "=r"(q[1])
                             : "r"(shared_address(&b_tiles[step % 2][part * 8 + lane % 8][k + lane / 8 % 2 * 8])));
                float* sum = sums[part];
                asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                             : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                             : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[0]), "r"(q[1]));
            }
        }
    }
#pragma unroll
    for (int part = 0; part < kSide / 8; ++part) {
        float* out = c + (top + warp * 16 + lane / 4) * n + left + part * 8 + lane % 4 * 2;
        *reinterpret_cast<float2*>(out) = {sums[part][0], sums[part][1]};
        *reinterpret_cast<float2*>(out + 8 * n) = {sums[part][2], sums[part][3]};
    }
#endif
}

void gemm_tensor_cores(Bench& bench) {
    require_hopper();
    int n = bench.size(64, 128, 4096);
    auto a = random_floats(n * n, 1), b = random_floats(n * n, 2);
    auto on_a = bench.input("a", generate(n * n, [&](int i) { return half(a[i]); }));
    auto on_b = bench.input("b", generate(n * n, [&](int i) { return half(b[i % n * n + i / n]); }));
    auto c = bench.output<float>("c", n * n);
    bench.measure([&] { gemm_mma<<<dim3(n / kSide, n / kSide), 128>>>(on_a, on_b, c, n); });
    bench.verify(c, 1e-3, [&](size_t i) { return product_element(a, b, n, i); });
}

constexpr int kBoxWidth = 128, kBoxHeight = 16, kStages = 3;

// Each block sums a strip of columns, which arrives box by box through a ring of buffers.
__global__ void __launch_bounds__(kBoxWidth) sum_columns(const __grid_constant__ CUtensorMap map, float* out, int boxes) {
#if __CUDA_ARCH__ >= 900
    __shared__ alignas(128) float ring[kStages][kBoxHeight][kBoxWidth];
    __shared__ uint64_t arrived[kStages];
    auto request = [&](int box) {
        unsigned barrier = shared_address(&arrived[box % kStages]);
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(sizeof ring[0]) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     :: "r"(shared_address(ring[box % kStages])), "l"(&map), "r"(blockIdx.x * kBoxWidth),
                        "r"((blockIdx.y * boxes + box) * kBoxHeight), "r"(barrier)
                     : "memory");
    };
    if (threadIdx.x == 0) {
        for (uint64_t& barrier : arrived) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&barrier)) : "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
        for (int box = 0; box < min(kStages, boxes); ++box) request(box);
    }
    __syncthreads();
    float sum = 0;
    for (int box = 0; box < boxes; ++box) {
        asm volatile("{ .reg .pred done; wait: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra wait; }"
                     :: "r"(shared_address(&arrived[box % kStages])), "r"(box / kStages % 2) : "memory");
        for (int row = 0; row < kBoxHeight; ++row) sum += ring[box % kStages][row][threadIdx.x];
        __syncthreads();
        if (threadIdx.x == 0 && box + kStages < boxes) request(box + kStages);
    }
    out[(blockIdx.y * gridDim.x + blockIdx.x) * kBoxWidth + threadIdx.x] = sum;
#endif
}

CUtensorMap map_matrix(float* matrix, size_t width, size_t height) {
    void* encode;
#if CUDART_VERSION >= 12050
    CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
#else
    CHECK(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encode, cudaEnableDefault));
#endif
    CUtensorMap map;
    cuuint64_t shape[] = {width, height}, pitch[] = {width * sizeof(float)};
    cuuint32_t box[] = {kBoxWidth, kBoxHeight}, steps[] = {1, 1};
    CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
        &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, matrix, shape, pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    check_status(cudaError_t(status), "cuTensorMapEncodeTiled");
    return map;
}

void tma_pipeline(Bench& bench) {
    require_hopper();
    int width = bench.size(128, 256, 8192), bands = bench.size(1, 2, 16), boxes = bench.size(2, 12, 32), band = boxes * kBoxHeight;
    auto values = random_floats(width * band * bands, 3);
    auto matrix = bench.input("matrix", values), out = bench.output<float>("out", width * bands);
    CUtensorMap map = map_matrix(matrix, width, band * bands);
    bench.measure([&] { sum_columns<<<dim3(width / kBoxWidth, bands), kBoxWidth>>>(map, out, boxes); });
    bench.verify(out, 0, [&](size_t i) {
        double sum = 0;
        for (int row = 0; row < band; ++row) sum += values[(i / width * band + row) * width + i % width];
        return sum;
    });
}

int main(int argc, char** argv) {
    return run_workloads(argc, argv, {
        {"gemm-tensor-cores", kIndependent, gemm_tensor_cores},
        {"tma-pipeline", kIndependent, tma_pipeline},
    });
}
