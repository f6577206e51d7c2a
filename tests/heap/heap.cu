// What a program can see of the heap. The first argument picks the scenario.
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <string>

#include "case.h"

const size_t MIB = 1 << 20;
char** arguments;

__global__ void store(char* data, long index) {
    data[index] = 7;  // <- fault
}

__global__ void store_stored(char* const* slot, long index) {
    (*slot)[index] = 7;  // <- stored
}

// The tests filter this kernel out, so that it stands for one with no PTX.
__global__ void library(char* data, long index) {
    data[index] = 7;
}

long number(int position) {
    return std::atol(arguments[position]);
}

char* allocate(size_t size) {
    char* data;
    CHECK(cudaMalloc(&data, size));
    return data;
}

// Leaves a program with no claim to wide margins, and with `size` known to recur.
void churn(size_t size) {
    for (int i = 0; i < 2000; ++i) CHECK(cudaFree(allocate(size)));
}

void unchecked_write() {
    char* data = allocate(number(2));
    library<<<1, 1>>>(data, number(3));
    if (number(4) == 1) CHECK(cudaFree(data));
    if (number(4) == 2) CHECK(cudaFreeAsync(data, 0));
}

// The header of a buffer in a 16 MiB slot is at the start of its zone, indexed by the slot.
void overwritten_header() {
    char* data = allocate(100);
    char** slot = device_array(1, data);
    store_stored<<<1, 1>>>(slot, 0);
    const long address = reinterpret_cast<long>(data);
    library<<<1, 1>>>(data, (address >> 41 << 41) + (address >> 24 & 0x1ffff) * 16 + 8 - address);
    CHECK(cudaDeviceSynchronize());
    store_stored<<<1, 1>>>(slot, 99);
    REQUIRE(read_back(data + 99) == 7);
}

// Buffers of every class are written at both ends by unchecked code, and each keeps its own bytes.
void neighbours() {
    std::vector<std::pair<char*, size_t>> buffers;
    for (int i = 0; i < 1500; ++i) {
        const size_t size = (size_t(1) << i % 22) + i % 3;
        buffers.emplace_back(allocate(size), size);
        REQUIRE(reinterpret_cast<uintptr_t>(buffers.back().first) % 512 == 0);
        library<<<1, 1>>>(buffers.back().first, 0);
        library<<<1, 1>>>(buffers.back().first, size - 1);
        if (i % 4 == 0) continue;
        const size_t victim = i * 7 % buffers.size();
        REQUIRE(read_back(buffers[victim].first + buffers[victim].second - 1) == 7);
        CHECK(cudaFree(buffers[victim].first));
        buffers.erase(buffers.begin() + victim);
    }
}

// A pointer loaded from memory has exact bounds whichever way its buffer is mapped.
void loaded() {
    const size_t size = number(2);
    churn(size);
    for (int i = 0; i < 40; ++i) {
        char* data = allocate(size);
        char** slot = device_array(1, data);
        store_stored<<<1, 1>>>(slot, 0);
        store_stored<<<1, 1>>>(slot, size - 1);
        store_stored<<<1, 1>>>(slot, i % 2 ? size : -1);
    }
    CHECK(cudaDeviceSynchronize());
}

void biased() {
    const long bias = number(2);
    std::vector<char*> buffers;
    for (int i = 0; i < 100; ++i) buffers.push_back(allocate(i % 2 ? 1000 : 3 * MIB));
    for (char* data : buffers) {
        store<<<1, 1>>>(data - bias, bias);
        store_stored<<<1, 1>>>(device_array(1, data + bias), 1 - bias);
        REQUIRE(read_back(data) == 7 && read_back(data + 1) == 7);
    }
}

// Nearly all the memory that was free at first can be had again, in any kind, after it has been through the quarantine.
void refill() {
    size_t before, after, total;
    CHECK(cudaFree(allocate(1)));
    CHECK(cudaMemGetInfo(&before, &total));
    for (size_t size : {size_t(70000), MIB, 6 * MIB}) {
        std::vector<char*> buffers;
        while (buffers.size() < 60 * MIB / size) buffers.push_back(allocate(size));
        for (char* data : buffers) CHECK(cudaFreeAsync(data, 0));
        churn(size);
        CHECK(cudaDeviceSynchronize());
        CHECK(cudaMemGetInfo(&after, &total));
        std::printf("%zu bytes free, of %zu\n", after, before);
        REQUIRE(after + 4 * MIB >= before);
        CHECK(cudaFree(allocate(before - 8 * MIB)));
    }
    char* none;
    REQUIRE(cudaMalloc(&none, total + 1) == cudaErrorMemoryAllocation);
}

void stale_after_churn() {
    char* stale = allocate(1000);
    char** slot = device_array(1, stale);
    CHECK(cudaFree(stale));
    churn(1000);
    allocate(1000);
    store<<<1, 1>>>(stale, 0);
    store_stored<<<1, 1>>>(slot, 0);
    CHECK(cudaDeviceSynchronize());
}

// A child process writes the last byte of each buffer, plus `number(2)`.
const size_t shared_sizes[] = {100, MIB, MIB, 5 * MIB};

void share() {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    std::vector<char*> buffers;
    for (size_t size : shared_sizes) {
        cudaIpcMemHandle_t handle;
        buffers.push_back(device_array<char>(size, 0));
        CHECK(cudaIpcGetMemHandle(&handle, buffers.back()));
        REQUIRE(write(ends[1], &handle, sizeof handle) == sizeof handle);
    }
    if (fork() == 0) {
        dup2(ends[0], 0);
        execl(arguments[0], arguments[0], "borrow", arguments[2], nullptr);
        _exit(4);
    }
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    for (size_t i = 0; i < buffers.size(); ++i) REQUIRE(read_back(buffers[i] + shared_sizes[i] - 1) == (number(2) ? 0 : 7));
}

void borrow() {
    for (size_t size : shared_sizes) {
        cudaIpcMemHandle_t handle;
        void* data;
        REQUIRE(read(0, &handle, sizeof handle) == sizeof handle);
        CHECK(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess));
        store<<<1, 1>>>(static_cast<char*>(data), size - 1 + number(2));
        CHECK(cudaDeviceSynchronize());
        CHECK(cudaIpcCloseMemHandle(data));
    }
}

// Device 1 follows stored pointers into device 0's buffers, one older than the permission and one newer.
void peer() {
    char* older = allocate(100);
    CHECK(cudaSetDevice(1));
    CHECK(cudaDeviceEnablePeerAccess(0, 0));
    CHECK(cudaSetDevice(0));
    char* newer = allocate(40 * MIB);
    CHECK(cudaSetDevice(1));
    store_stored<<<1, 1>>>(device_array(1, older), 99);
    store_stored<<<1, 1>>>(device_array(1, newer), 40 * MIB - 1 + number(2));
    REQUIRE(read_back(older + 99) == 7);
}

void reset() {
    char* old = nullptr;
    for (int round = 0; round < 3; ++round) {
        CHECK(cudaDeviceReset());
        char* data = allocate(100);
        store_stored<<<1, 1>>>(device_array(1, old != nullptr && number(2) ? old : data), 99);
        CHECK(cudaDeviceSynchronize());
        old = data;
    }
}

// A size recurs in stream order until its mappings are used again. One pointer to an early buffer is kept in device
// memory alone, and one in host memory alone.
void recurring() {
    const size_t size = number(2);
    char **on_device = device_array<char*>(1, nullptr), *on_host = nullptr;
    for (int round = 0; round < number(3); ++round) {
        char* data;
        CHECK(cudaMallocAsync(&data, size, 0));
        if (round == 1000) CHECK(cudaMemcpy(on_device, &data, sizeof data, cudaMemcpyHostToDevice));
        if (round == 2000) on_host = data;
        if (round % 97 == 0) {
            store<<<1, 1>>>(data, size - 1);
            REQUIRE(read_back(data + size - 1) == 7);
        }
        REQUIRE(round == 2000 || data != on_host);
        CHECK(cudaFreeAsync(data, 0));
    }
    char* last;
    CHECK(cudaMallocAsync(&last, size, 0));
    store<<<1, 1>>>(on_host, 0);
    store_stored<<<1, 1>>>(on_device, 0);
    store_stored<<<1, 1>>>(device_array(1, last), size);
}

int main(int, char** argv) {
    arguments = argv;
    const std::map<std::string, void (*)()> scenarios = {
        {"unchecked-write", unchecked_write}, {"neighbours", neighbours}, {"loaded", loaded}, {"biased", biased},
        {"refill", refill}, {"stale", stale_after_churn}, {"share", share}, {"borrow", borrow}, {"peer", peer},
        {"reset", reset}, {"header", overwritten_header}, {"recurring", recurring}};
    scenarios.at(argv[1])();
    return 0;
}
