// One kernel that reaches every kind of memory, for the tests of each way of building. `./mixed bug` reads too far.
#include "../cases/case.h"

__constant__ int weights[4] = {1, 2, 3, 4};
__device__ int calls;

struct Shape {
    __device__ virtual int area(const int* sides) const = 0;
};

struct Square : Shape {
    __device__ int area(const int* sides) const override { return sides[0] * sides[0]; }
};

__device__ __noinline__ int measure(const Shape& shape, const int* sides) { return shape.area(sides); }

__device__ __forceinline__ int element(const int* values, int i) {
    return values[i];  // <- fault
}

__global__ void mixed(const int* const* table, int4* out, int shift) {
    __shared__ int tile[32];
    int local[4];
    for (int i = 0; i < 4; ++i) local[(i + shift) % 4] = weights[(i + threadIdx.x) % 4];
    tile[threadIdx.x] = element(table[0], threadIdx.x + shift);  // <- call
    __syncthreads();
    atomicAdd(&calls, 1);
    out[threadIdx.x] = {tile[31 - threadIdx.x], local[threadIdx.x % 4], measure(Square(), tile), 0};
}

int main(int argc, char** argv) {
    int* values = device_array(32, 3);
    int** table = device_array(1, values);
    int4* out = device_array(32, int4{});
    mixed<<<1, 32>>>(table, out, want_bug(argc, argv));
    int4 first = read_back(out);
    REQUIRE(first.x == 3 && first.z == 9);
}
