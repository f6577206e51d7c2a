// What the host pays for each launch and allocation. It prints the microseconds of each, as JSON.
#include <algorithm>
#include <chrono>
#include <string>

#include "workloads/bench.h"

__global__ void store(float* out, const float* in, int step) {
    if (threadIdx.x == 0) out[step % 64] = in[0];
}

const char* separator = "{";

// The fastest of several batches, which leaves out compilation and most noise.
template <class Call>
void report(const std::string& name, int calls, Call call) {
    double best = INFINITY;
    for (int batch = 0; batch < 9; ++batch) {
        CHECK(cudaDeviceSynchronize());
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < calls; ++i) call(batch * calls + i);
        std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
        best = std::min(best, taken.count() / calls);
    }
    CHECK(cudaGetLastError());
    std::printf("%s\"%s\": %.3f", separator, name.c_str(), best);
    separator = ", ";
}

void cycle(size_t bytes) {
    void* buffer;
    CHECK(cudaMalloc(&buffer, bytes));
    CHECK(cudaFree(buffer));
}

int main() {
    float *out, *in;
    CHECK(cudaMalloc(&out, 256));
    CHECK(cudaMalloc(&in, 256));
    // A batch is shorter than the driver's queue, so that no launch waits for the device.
    report("launch, repeated", 500, [&](int) { store<<<1, 32>>>(out, in, 0); });
    report("launch, new argument each time", 500, [&](int i) { store<<<1, 32>>>(out, in, i); });
    int live = 0;
    for (int wanted : {1000, 1000000}) {
        for (void* kept; live < wanted; ++live) CHECK(cudaMalloc(&kept, 64));
        report("malloc and free, 64 bytes, among " + std::to_string(live), 20000, [](int) { cycle(64); });
    }
    std::printf("}\n");
}
