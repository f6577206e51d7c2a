// An adaptor that gives each allocation of an RMM memory resource its own bounds and lifetime under capsan.
//
//     capsan::resource_adaptor checked{rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, 1 << 30}};
//     rmm::mr::set_current_device_resource(checked);
//
// It takes any device resource of libcu++'s <cuda/memory_resource>, which is what RMM's are.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include <cstddef>
#include <cuda/memory_resource>
#include <utility>

#include "capsan.h"

namespace capsan {

template <class Upstream>
class resource_adaptor {
public:
    static constexpr std::size_t default_alignment = 256;

    explicit resource_adaptor(Upstream upstream) : upstream_(std::move(upstream)) {}

    void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = default_alignment) {
        void* block = upstream_.allocate(stream, bytes, alignment);
        capsan_block_alloc_on(block, bytes, stream.get());
        return block;
    }

    void deallocate(cuda::stream_ref stream, void* block, std::size_t bytes,
                    std::size_t alignment = default_alignment) noexcept {
        capsan_block_free_on(block, stream.get());
        upstream_.deallocate(stream, block, bytes, alignment);
    }

    void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) {
        void* block = upstream_.allocate_sync(bytes, alignment);
        capsan_block_alloc(block, bytes);
        return block;
    }

    void deallocate_sync(void* block, std::size_t bytes, std::size_t alignment = default_alignment) noexcept {
        capsan_block_free(block);
        upstream_.deallocate_sync(block, bytes, alignment);
    }

    bool operator==(const resource_adaptor& other) const noexcept { return upstream_ == other.upstream_; }
    bool operator!=(const resource_adaptor& other) const noexcept { return !(*this == other); }

    friend constexpr void get_property(const resource_adaptor&, cuda::mr::device_accessible) noexcept {}

private:
    Upstream upstream_;
};

}  // namespace capsan
