// CUB's device algorithms, whose blocks look back at each other's results.
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <numeric>
#include <vector>

#include "check.h"

constexpr int COUNT = 100003;

template <class Algorithm>
void with_workspace(Algorithm algorithm) {
    size_t bytes;
    REQUIRE(algorithm(nullptr, bytes) == cudaSuccess);
    REQUIRE(algorithm(zeros<char>(bytes), bytes) == cudaSuccess);
    finish();
}

template <class T>
T* input() {
    T* values = zeros<T>(COUNT);
    for (int i = 0; i < COUNT; i++) values[i] = T(int(scramble(i)) / 4096);
    return values;
}

void sort() {
    float *in = input<float>(), *out = zeros<float>(COUNT);
    with_workspace(
        [&](void* space, size_t& bytes) { return cub::DeviceRadixSort::SortKeys(space, bytes, in, out, COUNT); });
    std::sort(in, in + COUNT);
    REQUIRE(std::equal(in, in + COUNT, out));
}

void scan() {
    long *in = input<long>(), *out = zeros<long>(COUNT);
    with_workspace(
        [&](void* space, size_t& bytes) { return cub::DeviceScan::InclusiveSum(space, bytes, in, out, COUNT); });
    std::partial_sum(in, in + COUNT, in);
    REQUIRE(std::equal(in, in + COUNT, out));
}

struct IsOdd {
    __host__ __device__ bool operator()(short value) const { return value & 1; }
};

void filter() {
    short *in = input<short>(), *out = zeros<short>(COUNT);
    int* kept = zeros<int>(1);
    with_workspace(
        [&](void* space, size_t& bytes) { return cub::DeviceSelect::If(space, bytes, in, out, kept, COUNT, IsOdd()); });
    REQUIRE(std::equal(in, std::stable_partition(in, in + COUNT, IsOdd()), out, out + *kept));
}

int main(int, char** argv) { return run_scenario(argv[1], {SCENARIO(sort), SCENARIO(scan), SCENARIO(filter)}); }
