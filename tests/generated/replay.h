// Runs the launches in a plan that plans.py wrote, and prints a checksum for each.
#include <cstring>
#include <fstream>

#include "case.h"

struct Strided {
    int stride;
    const int* data;
};

using Kernel = void (*)(const int*, Strided, const int4*, const int*, const unsigned char*, int*, const int* const*,
                        unsigned*, int, int, int);
extern const std::vector<Kernel> kernels;

__device__ inline int total(int4 quad) {
    return quad.x + quad.y + quad.z + quad.w;
}

__device__ __noinline__ int fetch(const int* data, int position) {
    return data[position];
}

enum { A, B, QUADS, INDEX, MASK, OUT, BUFFERS };
const int PERIOD = 16;
const int MOST_THREADS = 1024;

struct Buffer {
    char* base = nullptr;
    long size = 0;
    long offset = 0;

    // A buffer keeps its address for as long as it keeps its size.
    void resize(long bytes) {
        if (base != nullptr && bytes == size) return;
        release();
        size = bytes;
        CHECK(cudaMalloc(&base, size));
    }

    void release() {
        CHECK(cudaFree(base));
        base = nullptr;
    }

    // `value` takes a subscript of the argument, not of the buffer.
    template <class T, class Value>
    void fill(Value value) {
        std::vector<T> host(size / sizeof(T));
        for (long i = 0; i < long(host.size()); ++i) host[i] = value(i - offset / long(sizeof(T)));
        CHECK(cudaMemcpy(base, host.data(), size, cudaMemcpyHostToDevice));
    }
};

int main(int, char** argv) {
    std::ifstream plan(argv[1]);
    Buffer buffers[BUFFERS];
    const int** table = device_array<const int*>(1, nullptr);
    unsigned* sums = device_array(MOST_THREADS, 0u);
    int kernel, grid, block, rows, shared_bytes, n, m, k, index[PERIOD], mask[PERIOD];
    while (plan >> kernel >> grid >> block >> rows >> shared_bytes >> n >> m >> k) {
        for (int& value : index) plan >> value;
        for (int& value : mask) plan >> value;
        char* arguments[BUFFERS];
        for (int which = 0; which < BUFFERS; ++which) {
            Buffer& buffer = buffers[which];
            long size;
            bool freed;
            plan >> size >> buffer.offset >> freed;
            buffer.resize(size);
            if (which == MASK) {
                buffer.fill<unsigned char>([&](long i) { return mask[i & (PERIOD - 1)]; });
            } else {
                buffer.fill<int>([&](long i) { return which == INDEX ? index[i & (PERIOD - 1)] : i * 7 + 1; });
            }
            arguments[which] = buffer.base + buffer.offset;
            if (freed) buffer.release();
        }
        CHECK(cudaMemcpy(table, &arguments[A], sizeof(char*), cudaMemcpyHostToDevice));

        kernels[kernel]<<<grid, dim3(block / rows, rows), shared_bytes>>>(
            (const int*)arguments[A], Strided{m, (const int*)arguments[B]}, (const int4*)arguments[QUADS],
            (const int*)arguments[INDEX], (const unsigned char*)arguments[MASK], (int*)arguments[OUT], table, sums, n,
            m, k);
        CHECK(cudaDeviceSynchronize());

        std::vector<unsigned> results(grid * block);
        CHECK(cudaMemcpy(results.data(), sums, results.size() * sizeof(unsigned), cudaMemcpyDeviceToHost));
        unsigned checksum = 0;
        for (unsigned result : results) checksum = checksum * 33 + result;
        std::printf("%u\n", checksum);
    }
    return 0;
}
