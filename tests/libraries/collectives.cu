// With LIBRARY, a stand-in for NCCL in which this is rank 1 of 4. Without, a program that calls it.
// With STATIC, both in one file.
#include <cstdio>

using Collective = int(const void*, void*, size_t, int, void*, cudaStream_t);
using Rooted = int(const void*, void*, size_t, int, int, void*, cudaStream_t);

#if defined(LIBRARY) || defined(STATIC)
__global__ void closed_kernel() {}

static int launch() { return closed_kernel<<<1, 1>>>(), 0; }

extern "C" {
int ncclCommCount(void*, int* count) { return *count = 4, 0; }
int ncclCommUserRank(void*, int* rank) { return *rank = 1, 0; }
int ncclAllGather(const void*, void*, size_t, int, void*, cudaStream_t) { return launch(); }
int ncclBroadcast(const void*, void*, size_t, int, int, void*, cudaStream_t) { return 0; }
int ncclGroupEnd() { return launch(); }
#ifdef STATIC
int cublasCreate_v2(void**) { return 0; }
#endif
}
#endif

#ifndef LIBRARY
extern "C" Collective ncclAllGather;
extern "C" Rooted ncclBroadcast;
extern "C" int ncclGroupEnd();

int main(int argc, char**) {
    constexpr int kFloat = 7;
    void *part, *whole, *communicator = &argc;
    cudaMalloc(&part, 8 * sizeof(float));
    cudaMalloc(&whole, 32 * sizeof(float));
    const int gathered = ncclAllGather(part, whole, 7 + argc, kFloat, communicator, nullptr);  // <- gather
    // Only the root sends.
    const int received = ncclBroadcast(nullptr, part, 8, kFloat, argc - 1, communicator, nullptr);  // <- broadcast
    std::printf("%d %d %d\n", gathered, received, ncclGroupEnd());
}
#endif
