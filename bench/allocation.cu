// Allocates and frees one size again and again. It prints the mean microseconds of a pair, sweeps included, as JSON.
//
//     PROGRAM plain|ordered|launched BYTES PAIRS FRAMES
//
// `launched` is `ordered` with a kernel between the two calls. FRAMES deepens the stack that capsan captures.
#include <chrono>
#include <string>

#include "workloads/bench.h"

constexpr int kEarlyPairs = 10000;

__global__ void touch(char* buffer) { buffer[threadIdx.x] = 1; }

// The microseconds of some pairs.
__attribute__((noinline)) double run(const std::string& way, size_t bytes, int pairs, int frames) {
    if (frames > 0) {
        volatile double taken = run(way, bytes, pairs, frames - 1);
        return taken;
    }
    const bool plain = way == "plain", launched = way == "launched";
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < pairs; ++i) {
        char* buffer;
        CHECK(plain ? cudaMalloc(&buffer, bytes) : cudaMallocAsync(&buffer, bytes, 0));
        if (launched) touch<<<1, 32>>>(buffer);
        CHECK(plain ? cudaFree(buffer) : cudaFreeAsync(buffer, 0));
    }
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

int main(int argc, char** argv) {
    if (argc != 5) return 2;
    const size_t bytes = std::stoull(argv[2]);
    const int pairs = std::stoi(argv[3]), frames = std::stoi(argv[4]), early = std::min(kEarlyPairs, pairs / 2);
    // Programs that use the pool in earnest let it keep its memory.
    cudaMemPool_t pool;
    uint64_t threshold = UINT64_MAX;
    CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    run(argv[1], bytes, 1, frames);

    const double first = run(argv[1], bytes, early, frames), second = run(argv[1], bytes, pairs / 2 - early, frames);
    const double last = run(argv[1], bytes, pairs / 2, frames);
    CHECK(cudaDeviceSynchronize());
    std::printf("{\"early\": %.3f, \"late\": %.3f, \"whole\": %.3f}\n", first / early, last / (pairs / 2),
                (first + second + last) / pairs);
}
