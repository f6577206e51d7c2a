// Reductions, scans and the layers of a transformer. No address here depends on loaded data.
#include "scan.cuh"

constexpr int kHead = 32;  // the width of one attention head

// Combines one value from each thread, and gives every thread the result.
template <class Combine>
__device__ float across_block(float value, Combine combine) {
    __shared__ float partial[32];
    for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, partial[warp]);
    __syncthreads();
    return value;
}

__device__ float block_sum(float value) { return across_block(value, [](float a, float b) { return a + b; }); }
__device__ float block_max(float value) { return across_block(value, [](float a, float b) { return fmaxf(a, b); }); }

__global__ void sum_tree(const float* in, float* out, int n) {
    extern __shared__ float sums[];
    float sum = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += in[i];
    sums[threadIdx.x] = sum;
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

void reduction(Bench& bench) {
    int n = bench.size(5000, 200000, 60000000), blocks = bench.size(2, 24, 2000);
    auto values = random_floats(n, 1);
    auto in = bench.input("in", values), partial = bench.output<float>("partial", blocks), total = bench.output<float>("total", 1);
    bench.measure([&] {
        sum_tree<<<blocks, 256, 256 * sizeof(float)>>>(in, partial, n);
        sum_tree<<<1, 256, 256 * sizeof(float)>>>(partial, total, blocks);
    });
    double sum = 0;
    for (float value : values) sum += value;
    bench.verify(total, 1e-4, [&](size_t) { return sum; });
}

void scan(Bench& bench) {
    int n = bench.size(700, 40000, 20000000);
    auto values = generate(n, [](uint32_t i) { return mix(i) % 100; });
    auto in = bench.input("in", values), out = bench.output<unsigned>("out", n);
    auto totals = bench.output<unsigned>("totals", blocks_for(n, kScanBlock));
    bench.measure([&] { exclusive_scan(in, out, totals, n); });
    unsigned sum = 0;
    auto sums = generate(n, [&](uint32_t i) { return (sum += values[i]) - values[i]; });
    bench.verify(out, 0, [&](size_t i) { return sums[i]; });
}

__global__ void softmax_rows(const float* in, float* out, int width) {
    in += blockIdx.x * width;
    out += blockIdx.x * width;
    float peak = -INFINITY, sum = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) peak = fmaxf(peak, in[i]);
    peak = block_max(peak);
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum += __expf(in[i] - peak);
    sum = block_sum(sum);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = __expf(in[i] - peak) / sum;
}

void softmax(Bench& bench) {
    int rows = bench.size(2, 64, 16000), width = bench.size(100, 700, 2000);
    auto values = random_floats(rows * width, 2);
    auto in = bench.input("in", values), out = bench.output<float>("out", values.size());
    bench.measure([&] { softmax_rows<<<rows, 128>>>(in, out, width); });
    std::vector<double> sums(rows);
    bench.verify(out, 1e-6, [&](size_t i) {
        double& sum = sums[i / width];
        for (int k = sum == 0 ? 0 : width; k < width; ++k) sum += std::exp(values[i / width * width + k]);
        return std::exp(values[i]) / sum;
    });
}

__global__ void normalise_rows(const float* in, const float* gain, const float* bias, float* out, int width) {
    in += blockIdx.x * width;
    out += blockIdx.x * width;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum += in[i];
    float mean = block_sum(sum) / width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares += (in[i] - mean) * (in[i] - mean);
    float scale = rsqrtf(block_sum(squares) / width + 1e-5f);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = (in[i] - mean) * scale * gain[i] + bias[i];
}

double normalised(const float* row, int width, int column) {
    double sum = 0, squares = 0;
    for (int k = 0; k < width; ++k) sum += row[k], squares += row[k] * row[k];
    double mean = sum / width;
    return (row[column] - mean) / std::sqrt(squares / width - mean * mean + 1e-5);
}

void layer_norm(Bench& bench) {
    int rows = bench.size(2, 64, 40000), width = bench.size(100, 384, 768);
    auto values = random_floats(rows * width, 3), gain = random_floats(width, 4), bias = random_floats(width, 5);
    auto in = bench.input("in", values), on_gain = bench.input("gain", gain), on_bias = bench.input("bias", bias);
    auto out = bench.output<float>("out", values.size());
    bench.measure([&] { normalise_rows<<<rows, 128>>>(in, on_gain, on_bias, out, width); });
    bench.verify(out, 1e-4, [&](size_t i) {
        return normalised(&values[i / width * width], width, i % width) * gain[i % width] + bias[i % width];
    });
}

// One thread for each query, with keys and values staged in tiles and a running softmax.
__global__ void attend(const float* queries, const float* keys, const float* values, float* out, int length) {
    constexpr int kKeys = 16;
    __shared__ float key_tile[kKeys * kHead], value_tile[kKeys * kHead];
    int head = blockIdx.y * length * kHead, row = min(blockIdx.x * blockDim.x + threadIdx.x, length - 1);
    float query[kHead], sum[kHead] = {}, peak = -INFINITY, weight_sum = 0;
#pragma unroll
    for (int d = 0; d < kHead; ++d) query[d] = queries[head + row * kHead + d];
    for (int start = 0; start < length; start += kKeys) {
        int count = min(kKeys, length - start);
        for (int i = threadIdx.x; i < count * kHead; i += blockDim.x) {
            key_tile[i] = keys[head + start * kHead + i];
            value_tile[i] = values[head + start * kHead + i];
        }
        __syncthreads();
#pragma unroll 1
        for (int key = 0; key < count; ++key) {
            float score = 0;
#pragma unroll
            for (int d = 0; d < kHead; ++d) score += query[d] * key_tile[key * kHead + d];
            float new_peak = fmaxf(peak, score), fade = __expf(peak - new_peak), weight = __expf(score - new_peak);
#pragma unroll
            for (int d = 0; d < kHead; ++d) sum[d] = sum[d] * fade + weight * value_tile[key * kHead + d];
            weight_sum = weight_sum * fade + weight;
            peak = new_peak;
        }
        __syncthreads();
    }
#pragma unroll
    for (int d = 0; d < kHead; ++d) out[head + row * kHead + d] = sum[d] / weight_sum;
}

// Element `d` of what `query` reads from `length` keys and values that lie `stride` apart.
double attended(const float* query, const float* keys, const float* values, int length, int stride, int d) {
    double sum = 0, weight_sum = 0;
    for (int key = 0; key < length; ++key) {
        double score = 0;
        for (int k = 0; k < kHead; ++k) score += query[k] * keys[key * stride + k];
        sum += std::exp(score) * values[key * stride + d];
        weight_sum += std::exp(score);
    }
    return sum / weight_sum;
}

void attention(Bench& bench) {
    int heads = bench.size(1, 2, 96), length = bench.size(20, 60, 1000), n = heads * length * kHead;
    auto queries = random_floats(n, 6), keys = random_floats(n, 7), values = random_floats(n, 8);
    auto q = bench.input("queries", queries), k = bench.input("keys", keys), v = bench.input("values", values);
    auto out = bench.output<float>("out", n);
    bench.measure([&] { attend<<<dim3(blocks_for(length, 64), heads), 64>>>(q, k, v, out, length); });
    bench.verify(out, 1e-3, [&](size_t i) {
        size_t head = i / (length * kHead) * length * kHead;
        return attended(&queries[i / kHead * kHead], &keys[head], &values[head], length, kHead, i % kHead);
    });
}

// One block for each element of the result.
__global__ void project(const float* weights, const float* x, float* out, int width, int position) {
    float sum = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum += weights[blockIdx.x * width + i] * x[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) out[position * width + blockIdx.x] = sum / width;
}

// One block for each head. It attends to the cache up to `position`.
__global__ void attend_cached(const float* query, const float* keys, const float* values, float* out, int width, int position) {
    extern __shared__ float weights[];
    int head = blockIdx.x * kHead;
    float sum = 0;
    for (int key = threadIdx.x; key <= position; key += blockDim.x) {
        float score = 0;
        for (int d = 0; d < kHead; ++d) score += query[head + d] * keys[key * width + head + d];
        sum += weights[key] = __expf(score);
    }
    sum = block_sum(sum);
    if (threadIdx.x >= kHead) return;
    float result = 0;
    for (int key = 0; key <= position; ++key) result += weights[key] * values[key * width + head + threadIdx.x];
    out[position * width + head + threadIdx.x] = result / sum;
}

// Generates one token at a time, so the position is an argument that changes at every launch.
void decode(Bench& bench) {
    int width = bench.size(32, 64, 768), length = bench.size(2, 12, 256), square = width * width;
    auto tokens = random_floats(length * width, 9), weights = random_floats(3 * square, 10);
    auto on_tokens = bench.input("tokens", tokens), on_weights = bench.input("weights", weights);
    auto gain = bench.input("gain", std::vector<float>(width, 1)), bias = bench.input("bias", std::vector<float>(width));
    auto x = bench.output<float>("x", width), query = bench.output<float>("query", width);
    auto keys = bench.output<float>("keys", tokens.size()), values = bench.output<float>("values", tokens.size());
    auto out = bench.output<float>("out", tokens.size());
    bench.measure([&] {
        for (int position = 0; position < length; ++position) {
            normalise_rows<<<1, 128>>>(on_tokens + position * width, gain, bias, x, width);
            project<<<width, 64>>>(on_weights, x, query, width, 0);
            project<<<width, 64>>>(on_weights + square, x, keys, width, position);
            project<<<width, 64>>>(on_weights + 2 * square, x, values, width, position);
            attend_cached<<<width / kHead, 64, length * sizeof(float)>>>(query, keys, values, out, width, position);
        }
    });
    auto normal = generate(tokens.size(), [&](int i) { return normalised(&tokens[i / width * width], width, i % width); });
    auto projected = [&](int matrix) {
        return generate(tokens.size(), [&](int i) {
            double sum = 0;
            for (int k = 0; k < width; ++k) sum += weights[matrix * square + i % width * width + k] * normal[i / width * width + k];
            return float(sum / width);
        });
    };
    auto q = projected(0), k = projected(1), v = projected(2);
    bench.verify(out, 1e-4, [&](size_t i) {
        int head = i % width / kHead * kHead;
        return attended(&q[i / kHead * kHead], &k[head], &v[head], i / width + 1, width, i % kHead);
    });
}

int main(int argc, char** argv) {
    return run_workloads(argc, argv, {
        {"reduction", kIndependent, reduction},
        {"scan", kIndependent, scan},
        {"softmax", kIndependent, softmax},
        {"layer-norm", kIndependent, layer_norm},
        {"attention", kIndependent, attention},
        {"decode", kIndependent, decode},
    });
}
