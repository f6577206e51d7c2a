// Pointers to stack frames: their epochs, and the places where their tags must come off.
#include <cstdio>

#include "scenario.h"

__device__ __noinline__ void publish(int** slot, int value) {
    int local[4] = {value, value, value, value};
    *slot = local;
    asm volatile("" ::"l"(local) : "memory");
}
// Its frame takes the place of the one that `publish` had.
__device__ __noinline__ int read_from_new_frame(int** slot, bool stale, int index) {
    int local[4] = {1, 2, 3, 4};
    if (!stale) *slot = local;
    asm volatile("" ::"l"(local) : "memory");
    return (*slot)[index];  // <- frame_reused
}
__global__ void reuse_frame(int calls, bool stale, int index, int* out) {
    int* slot;
    int* other;
    publish(&slot, 7);
    for (int i = 1; i < calls; ++i) publish(&other, i);
    *out = read_from_new_frame(&slot, stale, index);
}
SCENARIO(frame_reused, "use-after-scope") {
    int* out = device_array(1, 0);
    reuse_frame<<<1, 1>>>(1, bug, 2, out);
    REQUIRE(read_back(out) == (bug ? 0 : 3));
}
// An epoch of up to 16 bits would be back at its first value.
SCENARIO(frame_reused_much_later, "use-after-scope frame_reused") {
    int* out = device_array(1, 0);
    reuse_frame<<<1, 1>>>(1 << 16, bug, 2, out);
    REQUIRE(read_back(out) == (bug ? 0 : 3));
}

__global__ void keep_between_launches(int** slot, bool store, int index, int* out) {
    int local[4] = {5, 6, 7, 8};
    if (store) *slot = local;
    asm volatile("" ::"l"(local) : "memory");
    *out = (*slot)[index];  // <- frame_of_earlier_launch
}
SCENARIO(frame_of_earlier_launch, "use-after-scope") {
    int** slot = device_array<int*>(1, nullptr);
    int* out = device_array(1, 0);
    keep_between_launches<<<1, 1>>>(slot, true, 1, out);
    keep_between_launches<<<1, 1>>>(slot, !bug, 1, out);
    REQUIRE(read_back(out) == (bug ? 0 : 6));
}

__device__ __noinline__ void spell(char* text, int length) {
    for (int i = 0; i < length; ++i) text[i] = 'a' + i;
    text[length] = 0;
}
__global__ void print_local(int length, int* out) {
    char text[8];
    spell(text, length);
    *out = printf("%d %5.1f %lld%% %c %s|%-6s|\n", 1, 2.5, 3LL, 'x', text, text + 1);
}
SCENARIO(printf_of_a_stack_string, "none") {
    int* out = device_array(1, 0);
    print_local<<<1, 1>>>(3, out);
    REQUIRE(read_back(out) >= 0);
}

__device__ __noinline__ int classify(const int* pointer, const int* same) {
    return __isLocal(pointer) + 2 * __isShared(pointer) + 4 * __isGlobal(pointer) + 8 * (pointer == same);
}
__global__ void classify_all(int index, int* out) {
    __shared__ int tile[4];
    int local[4] = {};
    const int* volatile copy = local + index;
    out[0] = classify(local + index, copy);
    out[1] = classify(tile, copy);
    out[2] = classify(out, out);
}
SCENARIO(address_space_queries, "none") {
    int* out = device_array(3, 0);
    classify_all<<<1, 1>>>(1, out);
    REQUIRE(read_back(out) == 9 && read_back(out + 1) == 2 && read_back(out + 2) == 12);
}

struct Range { int* end; int* before; };
__device__ __noinline__ int sum_both_ways(const Range* range, int n) {
    int sum = 0;
    for (int i = 1; i <= n; ++i) sum += range->end[-i] + range->before[i];
    return sum;
}
__global__ void stray_pointers(int n, int* out) {
    __shared__ int low[8], middle[8], high[8];
    int first[8], second[8], third[8];
    for (int i = 0; i < 8; ++i) low[i] = high[i] = first[i] = third[i] = 0, middle[i] = second[i] = 1;
    const Range ranges[] = {{first + n, first - 1}, {second + n, second - 1}, {third + n, third - 1},
                            {low + n, low - 1}, {middle + n, middle - 1}, {high + n, high - 1}};
    for (const Range& range : ranges) *out += sum_both_ways(&range, n);
}
SCENARIO(stored_pointers_that_lie_in_a_neighbour, "none") {
    int* out = device_array(1, 0);
    stray_pointers<<<1, 1>>>(8, out);
    REQUIRE(read_back(out) == 32);
}

struct View { int* data; };
__device__ __noinline__ void put(const View* view, int index) {
    view->data[index] = 9;  // <- stored_stack_pointer_underflow
}
__global__ void through_view(int index, int* out) {
    int first[8] = {}, second[8] = {}, third[8] = {};
    const View views[] = {{first}, {second}, {third}};
    for (int i = 0; i < 3; ++i) put(views + i, i == 1 ? index : 0);
    *out = first[7] + second[0] + third[7];
}
SCENARIO(stored_stack_pointer_underflow, "out-of-bounds") {
    int* out = device_array(1, 0);
    through_view<<<1, 1>>>(bug ? -1 : 0, out);
    REQUIRE(read_back(out) == (bug ? 0 : 9));
}

struct Triple { int values[3]; };
__device__ __noinline__ int element(Triple triple, int index) {
    return triple.values[index];  // <- argument_by_value
}
__global__ void pass_by_value(int index, int* out) { *out = element(Triple{{index, 5, 6}}, index); }
SCENARIO(argument_by_value, "out-of-bounds") {
    int* out = device_array(1, 0);
    pass_by_value<<<1, 1>>>(bug ? 4 : 2, out);
    REQUIRE(read_back(out) == (bug ? 0 : 6));
}

__global__ void dynamic_frame(int n, int index, int* out) {
    int* values = static_cast<int*>(alloca(n * sizeof(int)));
    for (int i = 0; i < n; ++i) values[i] = i;
    *out = values[index];  // <- alloca_block
}
SCENARIO(alloca_block, "out-of-bounds") {
    int* out = device_array(1, 0);
    dynamic_frame<<<1, 1>>>(5, bug ? 5 : 4, out);
    REQUIRE(read_back(out) == (bug ? 0 : 4));
}
