// Workloads whose addresses come from the data, so that no launch proves the next.
#include <algorithm>

#include "scan.cuh"

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Compressed rows of 1 to 24 columns each. The last entry names the last column.
struct SparsePattern {
    std::vector<int> starts{0}, columns;

    explicit SparsePattern(int n) {
        for (int row = 0; row < n; ++row) {
            for (int count = 1 + mix(row) % 24; count > 0; --count) columns.push_back(mix(columns.size()) % n);
            starts.push_back(columns.size());
        }
        columns[0] = columns.back() = n - 1;
    }
};

__global__ void spmv_rows(const int* starts, const int* columns, const float* values, const float* x, float* y, int n) {
    int row = thread_index();
    if (row >= n) return;
    float sum = 0;
    for (int entry = starts[row]; entry < starts[row + 1]; ++entry) sum += values[entry] * x[columns[entry]];
    y[row] = sum;
}

void spmv(Bench& bench) {
    int n = bench.size(100, 6000, 2000000);
    SparsePattern pattern(n);
    auto values = random_floats(pattern.columns.size(), 1), x = random_floats(n, 2);
    auto starts = bench.input("starts", pattern.starts), columns = bench.input("columns", pattern.columns);
    auto on_values = bench.input("values", values), on_x = bench.input("x", x), y = bench.output<float>("y", n);
    bench.measure([&] { spmv_rows<<<blocks_for(n, 128), 128>>>(starts, columns, on_values, on_x, y, n); });
    bench.verify(y, 1e-5, [&](size_t row) {
        double sum = 0;
        for (int entry = pattern.starts[row]; entry < pattern.starts[row + 1]; ++entry) sum += values[entry] * x[pattern.columns[entry]];
        return sum;
    });
}

// `queue` holds the vertices in the order that they are reached, and this level is the part from `begin` to `end`.
__global__ void expand(const int* starts, const int* edges, int* levels, int* queue, int* tail, int begin, int end, int level) {
    if (begin + thread_index() >= end) return;
    int vertex = queue[begin + thread_index()];
    for (int edge = starts[vertex]; edge < starts[vertex + 1]; ++edge) {
        int next = edges[edge];
        if (levels[next] < 0 && atomicCAS(&levels[next], -1, level) < 0) queue[atomicAdd(tail, 1)] = next;
    }
}

__global__ void visit_source(int* levels, int* queue, int* tail) { levels[0] = queue[0] = 0, *tail = 1; }

void bfs(Bench& bench) {
    int n = bench.size(100, 5000, 2000000);
    SparsePattern graph(n);
    // A binary tree among the edges makes every vertex reachable.
    graph.starts = generate(n + 1, [&](int vertex) { return graph.starts[vertex] + 2 * vertex; });
    graph.columns = generate(graph.starts.back(), [&](uint32_t edge) { return int(mix(edge) % n); });
    for (int child = 1; child < n; ++child) graph.columns[graph.starts[(child - 1) / 2] + child % 2] = child;
    auto starts = bench.input("starts", graph.starts), edges = bench.input("edges", graph.columns);
    auto levels = bench.output<int>("levels", n), queue = bench.output<int>("queue", n), tail = bench.output<int>("tail", 1);
    bench.measure([&] {
        levels.fill_bytes(0xff);
        visit_source<<<1, 1>>>(levels, queue, tail);
        for (int begin = 0, end = 1, level = 1; begin < end; ++level) {
            expand<<<blocks_for(end - begin, 128), 128>>>(starts, edges, levels, queue, tail, begin, end, level);
            begin = end;
            end = tail.read()[0];
        }
    });
    std::vector<int> expected(n, -1), order{0};
    expected[0] = 0;
    for (size_t i = 0; i < order.size(); ++i) {
        for (int edge = graph.starts[order[i]]; edge < graph.starts[order[i] + 1]; ++edge) {
            int next = graph.columns[edge];
            if (expected[next] < 0) expected[next] = expected[order[i]] + 1, order.push_back(next);
        }
    }
    bench.verify(levels, 0, [&](size_t i) { return expected[i]; });
}

constexpr int kBins = 200;

__global__ void count_bins(const unsigned char* samples, unsigned* counts, int n) {
    __shared__ unsigned bins[kBins];
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) bins[bin] = 0;
    __syncthreads();
    for (int i = thread_index(); i < n; i += gridDim.x * blockDim.x) atomicAdd(&bins[samples[i]], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) atomicAdd(&counts[bin], bins[bin]);
}

void histogram(Bench& bench) {
    int n = bench.size(1000, 150000, 100000000);
    auto values = generate(n, [](uint32_t i) { return (unsigned char)(mix(i) % kBins); });
    auto samples = bench.input("samples", values);
    auto counts = bench.output<unsigned>("counts", kBins);
    bench.measure([&] {
        counts.fill_bytes(0);
        count_bins<<<blocks_for(n, 32768), 256>>>(samples, counts, n);
    });
    std::vector<unsigned> expected(kBins);
    for (unsigned char value : values) ++expected[value];
    bench.verify(counts, 0, [&](size_t bin) { return expected[bin]; });
}

constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits, kSortBlock = 256;

__global__ void count_digits(const unsigned* keys, unsigned* counts, int n, int shift) {
    __shared__ unsigned bins[kDigits];
    if (threadIdx.x < kDigits) bins[threadIdx.x] = 0;
    __syncthreads();
    if (thread_index() < n) atomicAdd(&bins[(keys[thread_index()] >> shift) % kDigits], 1);
    __syncthreads();
    if (threadIdx.x < kDigits) counts[threadIdx.x * gridDim.x + blockIdx.x] = bins[threadIdx.x];
}

// Keys with the same digit keep their order.
__global__ void scatter_digits(const unsigned* keys, const unsigned* offsets, unsigned* out, int n, int shift) {
    __shared__ unsigned warp_counts[kSortBlock / 32][kDigits];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    bool present = thread_index() < n;
    unsigned key = present ? keys[thread_index()] : 0, digit = (key >> shift) % kDigits;
    unsigned peers = __match_any_sync(~0u, present ? digit : kDigits), rank = __popc(peers & ((1u << lane) - 1));
    if (lane < kDigits) warp_counts[warp][lane] = 0;
    __syncwarp();
    if (present && rank == 0) warp_counts[warp][digit] = __popc(peers);
    __syncthreads();
    for (int earlier = 0; earlier < warp; ++earlier) rank += warp_counts[earlier][digit];
    if (present) out[offsets[digit * gridDim.x + blockIdx.x] + rank] = key;
}

void radix_sort(Bench& bench) {
    int n = bench.size(300, 6000, 8000000), blocks = blocks_for(n, kSortBlock), bins = kDigits * blocks;
    auto values = generate(n, [](uint32_t i) { return mix(i) & 0xffff; });
    values.back() = 0xffff;
    auto keys = bench.input("keys", values), spare = bench.output<unsigned>("spare", n), sorted = bench.output<unsigned>("sorted", n);
    auto counts = bench.output<unsigned>("counts", bins), totals = bench.output<unsigned>("totals", blocks_for(bins, kScanBlock));
    bench.measure([&] {
        unsigned* passes[] = {keys, spare, sorted, spare, sorted};
        for (int pass = 0; pass < 4; ++pass) {
            count_digits<<<blocks, kSortBlock>>>(passes[pass], counts, n, pass * kDigitBits);
            exclusive_scan(counts, counts, totals, bins);
            scatter_digits<<<blocks, kSortBlock>>>(passes[pass], counts, passes[pass + 1], n, pass * kDigitBits);
        }
    });
    std::sort(values.begin(), values.end());
    bench.verify(sorted, 0, [&](size_t i) { return values[i]; });
}

constexpr int kBag = 8;

// One block sums the rows that one bag names.
__global__ void sum_bags(const float* table, const long long* ids, float* out, int width) {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        float sum = 0;
        for (int i = 0; i < kBag; ++i) sum += table[ids[blockIdx.x * kBag + i] * width + column];
        out[blockIdx.x * width + column] = sum;
    }
}

void embedding(Bench& bench) {
    int rows = bench.size(20, 1000, 250000), bags = bench.size(2, 200, 60000), width = bench.size(32, 96, 192);
    auto table = random_floats(rows * width, 3);
    auto ids = generate(bags * kBag, [&](uint32_t i) { return (long long)(i == 0 ? rows - 1 : mix(i) % rows); });
    auto on_table = bench.input("table", table), out = bench.output<float>("out", bags * width);
    auto on_ids = bench.input("ids", ids);
    bench.measure([&] { sum_bags<<<bags, 64>>>(on_table, on_ids, out, width); });
    bench.verify(out, 0, [&](size_t i) {
        double sum = 0;
        for (int k = 0; k < kBag; ++k) sum += table[ids[i / width * kBag + k] * width + i % width];
        return sum;
    });
}

// Open addressing with linear probing. Key 0 marks an empty slot.
struct HashTable {
    unsigned* keys;
    int* values;
    unsigned slots;

    __device__ unsigned next(unsigned slot) const { return slot + 1 == slots ? 0 : slot + 1; }
};

__global__ void insert_keys(HashTable table, const unsigned* keys, int n) {
    if (thread_index() >= n) return;
    unsigned key = keys[thread_index()], slot = key % table.slots;
    while (atomicCAS(&table.keys[slot], 0, key) != 0) slot = table.next(slot);
    table.values[slot] = thread_index();
}

__global__ void find_keys(HashTable table, const unsigned* keys, int* found, int n) {
    if (thread_index() >= n) return;
    unsigned key = keys[thread_index()], slot = key % table.slots;
    while (table.keys[slot] != key && table.keys[slot] != 0) slot = table.next(slot);
    found[thread_index()] = table.keys[slot] == key ? table.values[slot] : -1;
}

void hash_table(Bench& bench) {
    unsigned n = bench.size(100, 20000, 8000000), slots = 2 * n + 1;
    // Distinct keys whose low bits collide. Half are inserted, and the first belongs in the last slot.
    auto values = generate(2 * n, [&](uint32_t i) { return i == 0 ? slots - 1 : (i + slots) * 64 + mix(i) % 64; });
    auto keys = bench.input("keys", values), table_keys = bench.output<unsigned>("table-keys", slots);
    auto table_values = bench.output<int>("table-values", slots), found = bench.output<int>("found", 2 * n);
    HashTable table{table_keys, table_values, slots};
    bench.measure([&] {
        table_keys.fill_bytes(0);
        insert_keys<<<blocks_for(n, 256), 256>>>(table, keys, n);
        find_keys<<<blocks_for(2 * n, 256), 256>>>(table, keys, found, 2 * n);
    });
    bench.verify(found, 0, [&](size_t i) { return i < n ? int(i) : -1; });
}

struct Node {
    const Node *left, *right;
    int key, value;
};

__global__ void walk_tree(const Node* root, const int* keys, int* found, int n) {
    if (thread_index() >= n) return;
    int key = keys[thread_index()];
    const Node* node = root;
    while (node && node->key != key) node = key < node->key ? node->left : node->right;
    found[thread_index()] = node ? node->value : -1;
}

// Links the nodes from `begin` to `end` into a balanced tree of addresses on the device.
const Node* link(std::vector<Node>& nodes, const Node* on_device, int begin, int end) {
    if (begin == end) return nullptr;
    int middle = (begin + end) / 2;
    nodes[middle] = {link(nodes, on_device, begin, middle), link(nodes, on_device, middle + 1, end), 2 * middle, middle};
    return on_device + middle;
}

void tree_walk(Bench& bench) {
    int size = bench.size(30, 4000, 3000000), n = bench.size(100, 12000, 8000000);
    std::vector<Node> nodes(size);
    auto on_nodes = bench.output<Node>("nodes", size);
    const Node* root = link(nodes, on_nodes, 0, size);
    CHECK(cudaMemcpy(on_nodes, nodes.data(), on_nodes.allocated * sizeof(Node), cudaMemcpyHostToDevice));
    auto values = generate(n, [&](uint32_t i) { return int(i == 0 ? 2 * size - 2 : mix(i) % (2 * size)); });
    auto keys = bench.input("keys", values), found = bench.output<int>("found", n);
    bench.measure([&] { walk_tree<<<blocks_for(n, 128), 128>>>(root, keys, found, n); });
    bench.verify(found, 0, [&](size_t i) { return values[i] % 2 ? -1 : values[i] / 2; });
}

// A batched call, whose operands come as a table of pointers.
__global__ void scale_batch(float* const* pairs, int n) {
    const float* in = pairs[2 * blockIdx.y];
    float* out = pairs[2 * blockIdx.y + 1];
    for (int i = thread_index(); i < n; i += gridDim.x * blockDim.x) out[i] = 2 * in[i];
}

void pointer_table(Bench& bench) {
    int batch = bench.size(2, 16, 500), n = bench.size(100, 6000, 60000);
    auto values = random_floats(batch * n, 4);
    auto in = bench.input("in", values), out = bench.output<float>("out", values.size());
    auto pairs = bench.input("pairs", generate(2 * batch, [&](int i) { return (i % 2 ? out : in) + i / 2 * n; }));
    bench.measure([&] { scale_batch<<<dim3(blocks_for(n, 2048), batch), 256>>>(pairs, n); });
    bench.verify(out, 0, [&](size_t i) { return 2 * values[i]; });
}

// Portability layers such as Kokkos copy a large functor to constant memory, so its pointers are loaded, not passed.
__constant__ unsigned long long functor_bytes[64];

template <class Functor>
__global__ void parallel_for(int n) {
    if (thread_index() < n) (*reinterpret_cast<const Functor*>(functor_bytes))(thread_index());
}

struct View {
    float* data;
    size_t rows;

    __device__ float& operator()(int row, int column) const { return data[row + column * rows]; }
};

struct Push {
    View before, velocity, after;
    float time;

    __device__ void operator()(int i) const {
        for (int axis = 0; axis < 3; ++axis) after(i, axis) = before(i, axis) + time * velocity(i, axis);
    }
};

void constant_functor(Bench& bench) {
    size_t n = bench.size(100, 30000, 10000000);
    auto before = random_floats(3 * n, 5), velocity = random_floats(3 * n, 6);
    auto after = bench.output<float>("after", 3 * n);
    Push push{{bench.input("before", before), n}, {bench.input("velocity", velocity), n}, {after, n}, 0.5f};
    bench.measure([&] {
        CHECK(cudaMemcpyToSymbolAsync(functor_bytes, &push, sizeof push));
        parallel_for<Push><<<blocks_for(n, 256), 256>>>(n);
    });
    bench.verify(after, 0, [&](size_t i) { return before[i] + 0.5 * velocity[i]; });
}

int main(int argc, char** argv) {
    return run_workloads(argc, argv, {
        {"spmv", kDataDependent, spmv},
        {"bfs", kDataDependent, bfs},
        {"histogram", kDataDependent, histogram},
        {"radix-sort", kDataDependent, radix_sort},
        {"embedding", kDataDependent, embedding},
        {"hash-table", kDataDependent, hash_table},
        {"tree-walk", kDataDependent, tree_walk},
        {"pointer-table", kDataDependent, pointer_table},
        {"constant-functor", kDataDependent, constant_functor},
    });
}
