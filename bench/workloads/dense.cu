// Dense linear algebra, stencils and launch-bound loops. No address here depends on loaded data.
#include "bench.h"

constexpr int kTile = 16;

__global__ void gemm_plain(const float* a, const float* b, float* c, int n) {
    int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n || column >= n) return;
    float sum = 0;
    for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
    c[row * n + column] = sum;
}

__global__ void gemm_tiled(const float* a, const float* b, float* c, int n) {
    __shared__ float a_tile[kTile][kTile], b_tile[kTile][kTile];
    int x = threadIdx.x, y = threadIdx.y;
    int row = blockIdx.y * kTile + y, column = blockIdx.x * kTile + x;
    float sum = 0;
    for (int start = 0; start < n; start += kTile) {
        a_tile[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
        b_tile[y][x] = start + y < n && column < n ? b[(start + y) * n + column] : 0;
        __syncthreads();
        for (int k = 0; k < kTile; ++k) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = sum;
}

template <void (*kKernel)(const float*, const float*, float*, int)>
void gemm(Bench& bench) {
    int n = bench.size(20, 90, 3000);
    auto a = random_floats(n * n, 1), b = random_floats(n * n, 2);
    auto on_a = bench.input("a", a), on_b = bench.input("b", b), c = bench.output<float>("c", n * n);
    dim3 grid(blocks_for(n, kTile), blocks_for(n, kTile));
    bench.measure([&] { kKernel<<<grid, dim3(kTile, kTile)>>>(on_a, on_b, c, n); });
    bench.verify(c, 1e-4, [&](size_t i) { return product_element(a, b, n, i); });
}

// One warp for each row.
__global__ void gemv_rows(const float* matrix, const float* x, float* y, int n) {
    int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= n) return;
    float sum = 0;
    for (int k = lane; k < n; k += 32) sum += matrix[size_t(row) * n + k] * x[k];
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
    if (lane == 0) y[row] = sum;
}

void gemv(Bench& bench) {
    int n = bench.size(40, 410, 8200);
    auto matrix = random_floats(n * n, 3), x = random_floats(n, 4);
    auto on_matrix = bench.input("matrix", matrix), on_x = bench.input("x", x), y = bench.output<float>("y", n);
    bench.measure([&] { gemv_rows<<<blocks_for(n, 8), 256>>>(on_matrix, on_x, y, n); });
    bench.verify(y, 1e-4, [&](size_t row) {
        double sum = 0;
        for (int k = 0; k < n; ++k) sum += matrix[row * n + k] * x[k];
        return sum;
    });
}

__global__ void transpose_tiles(const float* in, float* out, int n) {
    __shared__ float tile[32][33];
    int left = blockIdx.x * 32, top = blockIdx.y * 32, x = threadIdx.x;
    for (int y = threadIdx.y; y < 32; y += blockDim.y) {
        if (left + x < n && top + y < n) tile[y][x] = in[(top + y) * n + left + x];
    }
    __syncthreads();
    for (int y = threadIdx.y; y < 32; y += blockDim.y) {
        if (top + x < n && left + y < n) out[(left + y) * n + top + x] = tile[x][y];
    }
}

void transpose(Bench& bench) {
    int n = bench.size(40, 250, 6000);
    auto values = random_floats(n * n, 5);
    auto in = bench.input("in", values), out = bench.output<float>("out", n * n);
    bench.measure([&] { transpose_tiles<<<dim3(blocks_for(n, 32), blocks_for(n, 32)), dim3(32, 8)>>>(in, out, n); });
    bench.verify(out, 0, [&](size_t i) { return values[i % n * n + i / n]; });
}

__global__ void triad_vectors(const float4* a, const float4* b, float4* out, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        float4 p = a[i], q = b[i];
        out[i] = make_float4(p.x + 3 * q.x, p.y + 3 * q.y, p.z + 3 * q.z, p.w + 3 * q.w);
    }
}

void triad(Bench& bench) {
    int n = bench.size(1000, 1 << 17, 1 << 25);
    auto a = random_floats(n, 6), b = random_floats(n, 7);
    auto on_a = bench.input("a", a), on_b = bench.input("b", b), out = bench.output<float>("out", n);
    auto vectors = [](float* floats) { return reinterpret_cast<float4*>(floats); };
    bench.measure([&] { triad_vectors<<<blocks_for(n, 8192), 256>>>(vectors(on_a), vectors(on_b), vectors(out), n / 4); });
    bench.verify(out, 0, [&](size_t i) { return a[i] + 3 * b[i]; });
}

// The mean of a cell and its four neighbours. The edge is copied.
__host__ __device__ inline float relaxed(const float* grid, int n, int x, int y) {
    const float* cell = grid + y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1) return *cell;
    return (cell[0] + cell[-1] + cell[1] + cell[-n] + cell[n]) * 0.2f;
}

__global__ void jacobi(const float* in, float* out, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < n && y < n) out[y * n + x] = relaxed(in, n, x, y);
}

void stencil_2d(Bench& bench) {
    int n = bench.size(40, 200, 5000);
    auto start = random_floats(n * n, 8);
    auto in = bench.input("in", start), middle = bench.output<float>("middle", n * n), out = bench.output<float>("out", n * n);
    dim3 grid(blocks_for(n, 32), blocks_for(n, 8)), block(32, 8);
    bench.measure([&] {
        jacobi<<<grid, block>>>(in, middle, n);
        jacobi<<<grid, block>>>(middle, out, n);
    });
    auto once = generate(n * n, [&](int i) { return relaxed(start.data(), n, i % n, i / n); });
    bench.verify(out, 1e-5, [&](size_t i) { return relaxed(once.data(), n, i % n, i / n); });
}

__host__ __device__ inline float cell_or_zero(const float* grid, int n, int x, int y, int z) {
    return x < 0 || y < 0 || z < 0 || x >= n || y >= n || z >= n ? 0 : grid[(z * n + y) * n + x];
}

// Marches along z, with one plane and its halo in shared memory.
__global__ void laplacian(const float* in, float* out, int n) {
    __shared__ float plane[kTile][kTile];
    int tx = threadIdx.x, ty = threadIdx.y;
    int x = blockIdx.x * (kTile - 2) + tx - 1, y = blockIdx.y * (kTile - 2) + ty - 1;
    float below = 0, here = cell_or_zero(in, n, x, y, 0);
    for (int z = 0; z < n; ++z) {
        float above = cell_or_zero(in, n, x, y, z + 1);
        plane[ty][tx] = here;
        __syncthreads();
        if (tx > 0 && ty > 0 && tx < kTile - 1 && ty < kTile - 1 && x < n && y < n) {
            float around = plane[ty][tx - 1] + plane[ty][tx + 1] + plane[ty - 1][tx] + plane[ty + 1][tx];
            out[(z * n + y) * n + x] = around + below + above - 6 * here;
        }
        __syncthreads();
        below = here;
        here = above;
    }
}

void stencil_3d(Bench& bench) {
    int n = bench.size(9, 40, 330);
    auto values = random_floats(n * n * n, 9);
    auto in = bench.input("in", values), out = bench.output<float>("out", values.size());
    dim3 grid(blocks_for(n, kTile - 2), blocks_for(n, kTile - 2));
    bench.measure([&] { laplacian<<<grid, dim3(kTile, kTile)>>>(in, out, n); });
    bench.verify(out, 1e-5, [&](int i) {
        auto at = [&](int dx, int dy, int dz) { return cell_or_zero(values.data(), n, i % n + dx, i / n % n + dy, i / n / n + dz); };
        return at(-1, 0, 0) + at(1, 0, 0) + at(0, -1, 0) + at(0, 1, 0) + at(0, 0, -1) + at(0, 0, 1) - 6 * at(0, 0, 0);
    });
}

// Each block stages bodies through dynamic shared memory.
__global__ void potentials(const float4* bodies, float* out, int n) {
    extern __shared__ float4 staged[];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float4 self = bodies[min(i, n - 1)];
    float sum = 0;
    for (int start = 0; start < n; start += blockDim.x) {
        staged[threadIdx.x] = start + threadIdx.x < n ? bodies[start + threadIdx.x] : float4{};
        __syncthreads();
        for (int j = 0; j < blockDim.x; ++j) {
            float4 other = staged[j];
            float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
            sum += other.w * rsqrtf(dx * dx + dy * dy + dz * dz + 1);
        }
        __syncthreads();
    }
    if (i < n) out[i] = sum;
}

void n_body(Bench& bench) {
    int n = bench.size(50, 500, 60000);
    auto fields = random_floats(4 * n, 10);
    auto bodies = generate(n, [&](int i) { return float4{fields[4 * i], fields[4 * i + 1], fields[4 * i + 2], fields[4 * i + 3] + 1}; });
    auto in = bench.input("bodies", bodies);
    auto out = bench.output<float>("out", n);
    bench.measure([&] { potentials<<<blocks_for(n, 128), 128, 128 * sizeof(float4)>>>(in, out, n); });
    bench.verify(out, 1e-3, [&](size_t i) {
        double sum = 0;
        for (float4 other : bodies) {
            float dx = other.x - bodies[i].x, dy = other.y - bodies[i].y, dz = other.z - bodies[i].z;
            sum += other.w / std::sqrt(dx * dx + dy * dy + dz * dz + 1);
        }
        return sum;
    });
}

__global__ void add_step(float* state, int n, float step) {
    if (threadIdx.x < n) state[threadIdx.x] += step;
}

void tiny_launches(Bench& bench) {
    int launches = bench.size(2, 200, 10000), n = bench.size(8, 48, 64);
    auto state = bench.output<float>("state", n);
    bench.measure([&] {
        state.fill_bytes(0);
        for (int i = 0; i < launches; ++i) add_step<<<1, 64>>>(state, n, i % 2);
    });
    bench.verify(state, 0, [&](size_t) { return launches / 2; });
}

int main(int argc, char** argv) {
    return run_workloads(argc, argv, {
        {"gemm", kIndependent, gemm<gemm_plain>},
        {"gemm-tiled", kIndependent, gemm<gemm_tiled>},
        {"gemv", kIndependent, gemv},
        {"transpose", kIndependent, transpose},
        {"triad", kIndependent, triad},
        {"stencil-2d", kIndependent, stencil_2d},
        {"stencil-3d", kIndependent, stencil_3d},
        {"n-body", kIndependent, n_body},
        {"tiny-launches", kIndependent, tiny_launches},
    });
}
