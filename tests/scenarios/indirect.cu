// Calls through pointers, for which the whole module is replaced.
#include "scenario.h"

__constant__ int weights[4] = {1, 2, 3, 4};
__device__ int total;

struct Shape {
    __device__ virtual int read(const int* data, int index) const = 0;
};
struct Direct : Shape {
    __device__ int read(const int* data, int index) const override {
        return data[index];  // <- virtual_call
    }
};
struct Weighted : Shape {
    __device__ int read(const int*, int index) const override {
        return weights[index];  // <- constant_in_whole_module
    }
};
__global__ void dispatch(const int* data, bool weighted, int index) {
    const Direct direct;
    const Weighted other;
    const Shape* volatile shape = weighted ? static_cast<const Shape*>(&other) : &direct;
    total += shape->read(data, index);
}
int dispatched(const int* data, bool weighted, int index) {
    int sum = 100;
    CHECK(cudaMemcpyToSymbol(total, &sum, sizeof sum));
    dispatch<<<1, 1>>>(data, weighted, index);
    CHECK(cudaMemcpyFromSymbol(&sum, total, sizeof sum));
    return sum - 100;
}
// The index leads into the middle of another buffer, so only the capability that the call passes can show it.
SCENARIO(virtual_call, "out-of-bounds") {
    const int *data = device_array(64, 5), *other = device_array(64, 6);
    REQUIRE(dispatched(data, false, bug ? other + 3 - data : 63) == (bug ? 0 : 5));
}
SCENARIO(constant_in_whole_module, "out-of-bounds") { REQUIRE(dispatched(nullptr, true, bug ? 4 : 3) == (bug ? 0 : 4)); }
SCENARIO(biased_argument_in_whole_module, "none") { REQUIRE(dispatched(device_array(4, 5) - 3000000, false, 3000003) == 5); }
