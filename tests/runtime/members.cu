// `members INDEX` uses one index for every array. Each has 4 elements, and the comments name those with their own bounds.
#include "../cases/case.h"

struct Inner { float weights[4]; int count; };
struct Base { char tag[4]; int spare; };
struct Outer : Base {
    int first[4];
    Inner inner[4];
    short rows[4][2];
    Inner* next;
    int open[4];
};
struct Truncated { int length; int values[64]; int checksum; };

__device__ Outer global[2];

__device__ void set_first(Outer& given, int i) { given.first[i] = 1; }  // Outer::first

__global__ void poke(Outer* given, Truncated* truncated, int i) {
    __shared__ Outer shared;
    Outer local;
    const int one = threadIdx.x + 1;
    shared.first[i] = 1;                     // Outer::first
    local.rows[i][one] = 1;                  // Outer::rows
    global[one].inner[one].weights[i] = 1;   // Inner::weights
    given->inner[i].count = 1;               // Outer::inner
    given[one].tag[i] = 1;                   // Base::tag
    given->next = given[1].inner;
    given->next->weights[i] = 1;             // Inner::weights
    set_first(*given, i);
    given->open[i] = 1;
    truncated->values[i] = 1;
}

struct Spaced { int before; Inner one; short rows[4][2]; int after[4]; int last; };

template <int kIndex>
__global__ void poke_constant(Outer* given, Spaced* spaced) {
    __shared__ Outer shared;
    Outer local;
    given->first[kIndex] = 1;                // Outer::first
    shared.first[3 - kIndex] = 1;            // Outer::first
    local.inner[kIndex].count = 1;           // Outer::inner
    spaced->last = spaced->rows[3][kIndex - 2];  // Spaced::rows
    global[1].first[kIndex] = 1;             // Outer::first
    (given->first + 4)[-1] = 1;
    // Each of these adds the same numbers as an index of 4 would.
    given->spare = given->inner[1].count = spaced->one.count = 1;
}

int main(int, char** argv) {
    (atoi(argv[1]) < 4 ? poke_constant<3> : poke_constant<4>)<<<1, 1>>>(device_array(1, Outer{}), device_array(1, Spaced{}));
    poke<<<1, 1>>>(device_array(2, Outer{}), reinterpret_cast<Truncated*>(device_array(8, 0)), atoi(argv[1]));
    CHECK(cudaDeviceSynchronize());
}
