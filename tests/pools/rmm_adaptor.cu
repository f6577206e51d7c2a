// The adaptor over RMM's pool. RMM's library has the static runtime inside, which the CPU device cannot run, so there
// the upstream is a bump allocator, and RMM's headers only have to accept the adaptor.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <cstring>

#include "capsan_rmm.hpp"

static_assert(std::is_convertible_v<capsan::resource_adaptor<rmm::mr::pool_memory_resource>&,
                                    rmm::device_async_resource_ref>);

struct Bump {
    char* next;

    void* allocate_sync(size_t bytes, size_t) { return std::exchange(next, next + (bytes + 255) / 256 * 256); }
    void* allocate(cuda::stream_ref, size_t bytes, size_t alignment) { return allocate_sync(bytes, alignment); }
    void deallocate_sync(void*, size_t, size_t) noexcept {}
    void deallocate(cuda::stream_ref, void*, size_t, size_t) noexcept {}
    bool operator==(const Bump& other) const { return next == other.next; }
};

__global__ void store(void* block, int index) { static_cast<char*>(block)[index] = 1; }  // <- store

int main(int, char** argv) {
#ifdef WITH_LIBRMM
    capsan::resource_adaptor adaptor{rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, 1 << 20}};
#else
    Bump bump;
    cudaMalloc(&bump.next, 1 << 20);
    capsan::resource_adaptor adaptor{bump};
#endif
    rmm::device_async_resource_ref resource = adaptor;
    const cuda::stream_ref stream{cudaStreamPerThread};
    void* block = resource.allocate(stream, 100, 256);
    store<<<1, 1, 0, stream.get()>>>(block, std::strcmp(argv[1], "overflow") == 0 ? 100 : 99);
    resource.deallocate(stream, block, 100, 256);
    if (std::strcmp(argv[1], "stale") == 0) store<<<1, 1, 0, stream.get()>>>(block, 0);
    return cudaDeviceSynchronize();
}
