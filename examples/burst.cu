// Frees the same memory in one of three patterns, for `capsan model` to compare:
//   steady   one buffer at a time, at an even pace
//   burst    the same number, in a few bursts
//   flood    as fast as it can, and so faster than addresses can be swept
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

constexpr size_t kBufferBytes = 4 << 20;
constexpr int kBurstBuffers = 48;
constexpr int kBursts = 4;
constexpr int kFloodBuffers = 20000;
constexpr auto kPausePerBuffer = std::chrono::milliseconds(1);

static bool allocate(std::vector<void*>& buffers) {
    for (void*& buffer : buffers) {
        if (cudaMalloc(&buffer, kBufferBytes) != cudaSuccess) {
            return false;
        }
    }
    return true;
}

int main(int argc, char** argv) {
    const char* pattern = argc > 1 ? argv[1] : "burst";
    const bool flood = std::strcmp(pattern, "flood") == 0;
    const int at_once = std::strcmp(pattern, "burst") == 0 ? kBurstBuffers : 1;
    const int total = flood ? kFloodBuffers : kBursts * kBurstBuffers;

    std::vector<void*> buffers(at_once);
    for (int done = 0; done < total; done += at_once) {
        if (!allocate(buffers)) {
            std::fprintf(stderr, "out of memory\n");
            return 2;
        }
        if (!flood) {
            std::this_thread::sleep_for(at_once * kPausePerBuffer);
        }
        for (void* buffer : buffers) {
            cudaFree(buffer);
        }
    }
    std::printf("freed %d buffers, %d at a time\n", total, at_once);
}
