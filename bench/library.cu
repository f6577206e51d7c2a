// A library of 5,000 kernels, of which a run launches one. The whole run is start-up.
#include <utility>

#include "workloads/bench.h"

template <int kNumber>
__global__ void polynomial(const float* in, float* out, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        out[i] = (in[i] + kNumber) * in[n - 1 - i] + in[i / 2];
    }
}

template <int... kNumbers>
void launch(int number, float* in, float* out, std::integer_sequence<int, kNumbers...>) {
    static void (*const kernels[])(const float*, float*, int) = {polynomial<kNumbers>...};
    kernels[number]<<<1, 32>>>(in, out, 64);
}

int main(int argc, char**) {
    float *in, *out;
    CHECK(cudaMalloc(&in, 256));
    CHECK(cudaMalloc(&out, 256));
    launch(2500 + argc, in, out, std::make_integer_sequence<int, 5000>());
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
}
