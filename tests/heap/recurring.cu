// Four threads run far ahead of their streams, with stream-ordered buffers whose sizes recur. Memory and mappings are
// reused all the time, and each buffer must still keep its own bytes. It prints how many did not.
#include <thread>

#include "case.h"

constexpr size_t kSizes[] = {3000, 40000, 300000, 1 << 20, 2 << 20, 3000000, 5000000};
constexpr int kLive = 3;

struct Buffer {
    int* data;
    size_t last;
    int stamp;
};

__global__ void stamp(Buffer buffer) { buffer.data[threadIdx.x * buffer.last] = buffer.stamp; }

__global__ void verify(Buffer buffer, int* wrong) {
    if (buffer.data[threadIdx.x * buffer.last] != buffer.stamp) atomicAdd(wrong, 1);
}

void work(int thread, int rounds, int* wrong) {
    cudaStream_t streams[2];
    cudaEvent_t stamped;
    for (cudaStream_t& stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreateWithFlags(&stamped, cudaEventDisableTiming));
    Buffer live[kLive] = {};
    unsigned random = thread + 1;
    for (int round = 0; round < rounds; ++round) {
        random = random * 1664525 + 1013904223;
        Buffer& buffer = live[(random >> 8) % kLive];
        if (buffer.data) {
            const bool crosses = (random >> 12) % 16 == 0;
            if (crosses) CHECK(cudaEventRecord(stamped, streams[0]));
            if (crosses) CHECK(cudaStreamWaitEvent(streams[1], stamped));
            verify<<<1, 2, 0, streams[crosses]>>>(buffer, wrong);
            CHECK(cudaFreeAsync(buffer.data, streams[crosses]));
        }
        const size_t size = kSizes[(random >> 16) % std::size(kSizes)];
        buffer = {nullptr, size / sizeof(int) - 1, round * 4 + thread};
        CHECK(cudaMallocAsync(&buffer.data, size, streams[0]));
        stamp<<<1, 2, 0, streams[0]>>>(buffer);
        if (round % 200 == 0) CHECK(cudaStreamSynchronize(streams[0]));
    }
}

int main(int, char** argv) {
    int* wrong = device_array(1, 0);
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 4; ++thread) threads.emplace_back(work, thread, std::atoi(argv[1]), wrong);
    for (std::thread& thread : threads) thread.join();
    std::printf("%d\n", read_back(wrong));
}
