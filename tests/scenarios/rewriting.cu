// Shapes that take special paths through the rewriter. A bad access must be stopped, and its good neighbours must not.
#include "scenario.h"

__global__ void blend(int* a, int* b) {
    const uintptr_t distance = reinterpret_cast<uintptr_t>(b) - reinterpret_cast<uintptr_t>(a);
    a[1] = 2;
    *reinterpret_cast<int*>(reinterpret_cast<char*>(a) + threadIdx.x * distance) = 1;
}
SCENARIO(select_by_scaled_distance, "none") {
    int* b = device_array(2, 0);
    blend<<<1, 2>>>(device_array(2, 0), b);
    REQUIRE(read_back(b) == 1);
}

__global__ void row_of_eight(const int* offsets, int* data) {
    int* row = data + offsets[0];
#pragma unroll
    for (int i = 0; i < 8; ++i) row[i] += i + 1;  // <- last_of_the_neighbours
}
SCENARIO(last_of_the_neighbours, "out-of-bounds") {
    int* data = device_array(10, 0);
    row_of_eight<<<1, 1>>>(device_array(1, bug ? 3 : 2), data);
    REQUIRE(read_back(data + 9) == (bug ? 7 : 8));
}

__global__ void sum_segment(const int* bounds, const int* values, int* out) {
    int sum = 0;
    for (int i = bounds[0]; i < bounds[1]; ++i) sum += values[i];  // <- last_iteration
    *out = sum;
}
SCENARIO(last_iteration, "out-of-bounds") {
    for (int first = 0; first < 5; ++first) {
        const int host[] = {first, bug ? 101 : 100};
        int* bounds = device_array(2, 0);
        int* out = device_array(1, 0);
        CHECK(cudaMemcpy(bounds, host, sizeof host, cudaMemcpyHostToDevice));
        sum_segment<<<1, 1>>>(bounds, device_array(100, 1), out);
        REQUIRE(read_back(out) == 100 - first);
    }
}

__global__ void walk_column(const long long* stride, char* image, int rows) {
    char* cell = image + 64;
    const long long step = *stride;
#pragma unroll 1
    for (int row = 0; row < rows; ++row, cell += step) *cell = 1;  // <- stride_that_comes_back
}
// The first and the last iteration are at the same byte, and the others are far away.
SCENARIO(stride_that_comes_back, "out-of-bounds") {
    char* image = device_array<char>(128, 0);
    walk_column<<<1, 1>>>(device_array(1, bug ? 1LL << 61 : -8LL), image, 9);
    REQUIRE(read_back(image + 64) == 1);
}

struct Node { Node* next; int value; int tail; };
__global__ void sum_list(const Node* node, int* out) {
    int sum = 0;
    for (; node != nullptr; node = node->next) sum += node->value + node->tail;  // <- short_node_after_whole_ones
    *out = sum;
}
SCENARIO(short_node_after_whole_ones, "out-of-bounds") {
    Node host[4] = {};
    Node* pool = device_array(4, Node{});
    Node* last = reinterpret_cast<Node*>(device_array<char>(bug ? 12 : 16, 0));
    for (int i = 0; i < 4; ++i) host[i] = Node{i < 3 ? pool + i + 1 : last, 1, 1};
    CHECK(cudaMemcpy(pool, host, sizeof host, cudaMemcpyHostToDevice));
    int* out = device_array(1, 0);
    sum_list<<<1, 1>>>(pool, out);
    REQUIRE(read_back(out) == 8);
}

template <int Bytes>
struct Bulky { int* data; char filler[Bytes - 8]; };
template <int Bytes>
__global__ void bulky_argument(const __grid_constant__ Bulky<Bytes> argument) {
    argument.data[threadIdx.x] = argument.filler[Bytes - 9];  // <- no_room_for_bounds
}
template <int Bytes>
void launch_bulky(bool bug) {
    Bulky<Bytes> argument{device_array(4, 0), {}};
    argument.filler[Bytes - 9] = 3;
    bulky_argument<<<1, bug ? 5 : 4>>>(argument);
    REQUIRE(read_back(argument.data + 3) == 3);
}
SCENARIO(no_room_for_bounds, "out-of-bounds") { launch_bulky<32744>(bug); }
SCENARIO(no_room_at_all, "out-of-bounds no_room_for_bounds") { launch_bulky<32760>(bug); }

__global__ void two_tiles(int rounds, int last, int* out) {
    __shared__ int big[16], small[8];
    int *from = big, *to = small;
    for (int i = 0; i < 8; ++i) big[i] = 1;
    for (int round = 0; round < rounds; ++round) {
        for (int i = 0; i <= last; ++i) to[i] = from[i % 8] + 1;  // <- swapped_shared_tiles
        int* old = from;
        from = to, to = old;
    }
    *out = from[7];
}
SCENARIO(swapped_shared_tiles, "out-of-bounds") {
    int* out = device_array(1, 0);
    two_tiles<<<1, 1>>>(5, bug ? 8 : 7, out);
    REQUIRE(read_back(out) == 6);
}

__global__ void churn(int rounds, size_t bytes, int* failures) {
    for (int round = 0; round < rounds; ++round) {
        char* block = static_cast<char*>(malloc(bytes));
        if (block == nullptr) return void(atomicAdd(failures, 1));
        block[bytes - 1] = round;
        free(block);
    }
}
// The blocks add up to many times the heap, so the quarantine must be given back while other threads allocate.
SCENARIO(device_heap_turns_over, "none") {
    int* failures = device_array(1, 0);
    churn<<<4, 8>>>(100, 64 << 10, failures);
    REQUIRE(read_back(failures) == 0);
}

__global__ void free_inside(int offset) {
    char* block = static_cast<char*>(__nv_aligned_device_malloc(100, 256));
    block[99] = 1;
    free(block + offset);  // <- device_free_of_interior
}
SCENARIO(device_free_of_interior, "invalid-free") { free_inside<<<1, 1>>>(bug ? 16 : 0); }

__global__ void three_of_four(const int* in, int* out) {
    int x, y, z, w;
    asm("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(in));  // <- unused_element
    *out = x + y + z;
}
SCENARIO(unused_element, "out-of-bounds") {
    int* out = device_array(1, 0);
    three_of_four<<<1, 1>>>(device_array(bug ? 2 : 3, 2), out);
    REQUIRE(read_back(out) == (bug ? 0 : 6));
}

__global__ void print_name(const char* name) {
    printf("%.2s %5s %s\n", "cut", name, static_cast<const char*>(nullptr));  // <- printed_string_never_ends
}
SCENARIO(printed_string_never_ends, "out-of-bounds") {
    char* name = device_array(4, 'x');
    CHECK(cudaMemset(name + 3, bug ? 'x' : 0, 1));
    print_name<<<1, 1>>>(name);
}
__global__ void print_start(const char* name) {
    printf("%020.12s %.0s\n", name, name + 99);  // <- precision_exceeds_the_string
}
SCENARIO(precision_exceeds_the_string, "out-of-bounds") {
    print_start<<<1, 1>>>(device_array(bug ? 11 : 12, 'x'));
}
SCENARIO(printed_string_was_freed, "use-after-free printed_string_never_ends") {
    char* name = device_array(4, '\0');
    if (bug) CHECK(cudaFree(name));
    print_name<<<1, 1>>>(name);
}

// The register that the address came from has moved on, into the buffer, by the time that the loop starts.
__global__ void moved_origin(int* data, const int* numbers) {
    asm volatile(".reg .b64 origin, cell; .reg .b32 left; .reg .pred again;");
    asm volatile("mad.wide.s32 origin, %1, 4, %0; add.s64 cell, origin, 4; mov.b64 origin, %0; mov.b32 left, %2;"
                 :: "l"(data), "r"(numbers[0]), "r"(numbers[1]));
    asm volatile("top: st.u32 [cell], left; add.s32 left, left, -1; setp.ne.s32 again, left, 0; @again bra top;");  // <- origin_reused
}
SCENARIO(origin_reused, "out-of-bounds") { moved_origin<<<1, 1>>>(device_array(8, 0), device_array(2, bug ? 7 : 6)); }
