// PyTorch's real caching allocator, from its wheel. `./torch_allocator NAME bug` makes that scenario's mistake.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <type_traits>

#include "../device/scenarios.h"

namespace allocator = c10::cuda::CUDACachingAllocator;

// The rest of PyTorch calls this as it is loaded.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

// What the hook takes for granted, beyond the names that it looks up.
static_assert(sizeof(c10::DataPtr) == 32 && sizeof(c10::Device) == 2 && sizeof(c10::cuda::CUDAStream) == 16);
static_assert(std::is_trivially_copyable_v<c10::Device> && std::is_trivially_copyable_v<c10::cuda::CUDAStream>);
static_assert(static_cast<int>(c10::DeviceType::CUDA) == 1);

static bool bug;

__global__ void store(void* tensor, int index) { static_cast<char*>(tensor)[index] = 1; }  // <- store

static c10::DataPtr tensor(size_t bytes) { return allocator::get()->allocate(bytes); }

SCENARIO(exact_bounds) {
    c10::DataPtr first = tensor(1000), second = tensor(1000);
    store<<<1, 1>>>(first.get(), bug ? 1000 : 999);
}

// Natively the second tensor gets the address of the first.
SCENARIO(stale_after_another_allocation) {
    void* stale = tensor(1000).get();
    c10::DataPtr next = tensor(1000);
    store<<<1, 1>>>(bug ? stale : next.get(), 0);
}

SCENARIO(segments_come_and_go) {
    c10::DataPtr small = tensor(3000000), large = tensor(50000001);
    tensor(70000000);
    allocator::emptyCache();
    store<<<1, 1>>>(large.get(), 50000000);
    store<<<1, 1>>>(small.get(), bug ? 3000000 : 2999999);
}

// The graph's output is freed, as after taking a weak reference, and a later graph in the same pool overlaps it.
SCENARIO(graph_pool) {
    const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    const c10::cuda::CUDAStreamGuard guard(stream);
    const c10::MempoolId_t pool{1, 0};
    auto capture = [&](size_t bytes, int index, c10::DataPtr& output) {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        allocator::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        output = tensor(bytes);
        store<<<1, 1, 0, stream>>>(output.get(), index);
        OK(cudaStreamEndCapture(stream, &graph));
        allocator::endAllocateToPool(0, pool);
        OK(cudaGraphInstantiate(&executable, graph, 0));
        return executable;
    };
    c10::DataPtr first, second;
    cudaGraphExec_t large = capture(5000, bug ? 5000 : 4999, first);
    void* weak = first.get();
    first.clear();
    cudaGraphExec_t small = capture(100, 99, second);
    TRUE(second.get() == weak);
    OK(cudaGraphLaunch(small, stream));
    OK(cudaGraphLaunch(large, stream));
    store<<<1, 1, 0, stream>>>(weak, 4999);
}

// The quarantine is invisible: statistics fall at once, and what fitted still fits.
SCENARIO(memory_comes_back) {
    auto statistics = [] { return allocator::getDeviceStats(0); };
    allocator::setMemoryFraction(1.0, 0);
    size_t free, total;
    OK(cudaMemGetInfo(&free, &total));
    for (int round = 0; round < 20; round++) tensor(4 << 20);
    EXPECT(0, statistics().allocated_bytes[0].current);
    tensor(free / 10 * 9);
    allocator::emptyCache();
    EXPECT(0, statistics().reserved_bytes[0].current);
    try {
        tensor(2 * total);
        TRUE(false);
    } catch (const c10::Error&) {
    }
}

int main(int argc, char** argv) {
    bug = argc > 2 && std::strcmp(argv[2], "bug") == 0;
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    allocator::init(c10::cuda::device_count());
    run_scenario(argc, argv);
    OK(cudaDeviceSynchronize());
}
