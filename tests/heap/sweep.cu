// Keeps one stale pointer in each sort of place, churns until addresses have wrapped many times, and then uses them all.
// It prints the name of each pointer whose address was issued again. `disguised` is kept where no sweep can see it, so
// its return shows that nothing but the named place protects each of the others.
#include <atomic>
#include <chrono>
#include <thread>

#include "case.h"

enum Place { DEVICE, VARIABLE, MANAGED, DEVICE_HEAP, PINNED, HOST, THREAD, GRAPH, DISGUISED, PLACES };
const char* const names[PLACES] = {"device", "variable", "managed", "device-heap", "pinned",
                                   "host",   "thread",   "graph",   "disguised"};

__device__ int* variable;
__device__ int** block;

template <int place>
__global__ void use_stored(int* const* slot) {
    **(place == VARIABLE ? &variable : place == DEVICE_HEAP ? block : slot) = 1;
}

template <int place>
__global__ void use(int* data) {
    *data = 1;
}

__global__ void keep(int** slot, int place, uintptr_t inverted) {
    *(place == VARIABLE ? &variable : slot) = reinterpret_cast<int*>(~inverted);
}

__global__ void keep_in_block(uintptr_t inverted) {
    block = static_cast<int**>(malloc(sizeof(int*)));
    *block = reinterpret_cast<int*>(~inverted);
}

__attribute__((noinline)) uintptr_t allocate_inverted() {
    int* data;
    CHECK(cudaMalloc(&data, 2 << 20));
    return ~reinterpret_cast<uintptr_t>(data);
}

__attribute__((noinline)) int* plain(uintptr_t inverted) {
    return reinterpret_cast<int*>(~inverted);
}

// Overwrites the copies that finished calls left on the stack.
__attribute__((noinline)) void scrub_stack() {
    volatile char junk[1 << 16];
    for (volatile char& byte : junk) byte = 0;
}

int main(int argc, char** argv) {
    // Sweeps are slower once a kernel has called malloc.
    const bool with_device_heap = argc > 2;
    const long cycles = std::atol(argv[1]);
    uintptr_t inverted[PLACES];
    for (uintptr_t& each : inverted) each = allocate_inverted();

    int** slots[PLACES] = {};
    slots[DEVICE] = device_array<int*>(10000, nullptr) + 9999;
    CHECK(cudaMallocManaged(&slots[MANAGED], sizeof(int*)));
    CHECK(cudaMallocHost(&slots[PINNED], sizeof(int*)));
    for (int place : {DEVICE, VARIABLE, MANAGED, PINNED}) keep<<<1, 1>>>(slots[place], place, inverted[place]);
    if (with_device_heap) keep_in_block<<<1, 1>>>(inverted[DEVICE_HEAP]);
    slots[HOST] = new int*(plain(inverted[HOST]));

    std::atomic<int> stage{0};
    std::thread holder([&] {
        int* held = plain(inverted[THREAD]);
        // This keeps the compiler from working it out later.
        asm volatile("" : "+r"(held));
        stage = 1;
        while (stage != 2) std::this_thread::sleep_for(std::chrono::milliseconds(20));
        use<THREAD><<<1, 1>>>(held);
    });
    while (stage != 1) std::this_thread::yield();

    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    use<GRAPH><<<1, 1, 0, stream>>>(plain(inverted[GRAPH]));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&exec, graph));

    for (uintptr_t each : inverted) CHECK(cudaFree(plain(each)));
    scrub_stack();
    bool reissued[PLACES] = {};
    for (long cycle = 0; cycle < cycles; ++cycle) {
        const uintptr_t fresh = allocate_inverted();
        bool stays = false;
        for (int place = 0; place < PLACES; ++place) {
            if (fresh != inverted[place] || reissued[place]) continue;
            std::puts(names[place]);
            stays = reissued[place] = true;
        }
        if (!stays) CHECK(cudaFree(plain(fresh)));
    }

    use_stored<DEVICE><<<1, 1>>>(slots[DEVICE]);
    use_stored<VARIABLE><<<1, 1>>>(nullptr);
    use_stored<MANAGED><<<1, 1>>>(slots[MANAGED]);
    if (with_device_heap) use_stored<DEVICE_HEAP><<<1, 1>>>(nullptr);
    use_stored<PINNED><<<1, 1>>>(slots[PINNED]);
    use<HOST><<<1, 1>>>(*slots[HOST]);
    stage = 2;
    holder.join();
    CHECK(cudaGraphLaunch(exec, stream));
    CHECK(cudaDeviceSynchronize());
    return 0;
}
