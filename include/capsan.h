/* capsan.h: tell capsan about a pool's blocks, and narrow what a pointer may do. For C and CUDA C++.
 *
 * Copy this file into your project. There is nothing to link, and without capsan every call does nothing.
 * Define CAPSAN_DISABLE to compile the calls away.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CAPSAN_H
#define CAPSAN_H

/* Permissions. */
#define CAPSAN_READ 1u
#define CAPSAN_WRITE 2u
#define CAPSAN_ATOMIC 4u
#define CAPSAN_ALL 7u

#ifndef __CUDACC_RTC__

#include <stddef.h>
#include <stdint.h>

#if defined(__linux__) && !defined(CAPSAN_DISABLE)
#include <dlfcn.h>

static inline void capsan_send_(uint32_t request, const volatile void* base, size_t size, uintptr_t value) {
    typedef uint64_t (*entry_point)(uint32_t, const volatile void*, uint64_t, uint64_t);
    static uintptr_t cached; /* 0 before the first call, 1 without capsan */
    uintptr_t found = __atomic_load_n(&cached, __ATOMIC_RELAXED);
    if (found == 0) {
        found = (uintptr_t)dlsym(NULL /* RTLD_DEFAULT */, "capsan_request");
        if (found == 0) {
            dlerror(); /* The program must not find our error. */
            found = 1;
        }
        __atomic_store_n(&cached, found, __ATOMIC_RELAXED);
    }
    if (found != 1) ((entry_point)found)(request, base, size, value);
}
#else
static inline void capsan_send_(uint32_t request, const volatile void* base, size_t size, uintptr_t value) {
    (void)request, (void)base, (void)size, (void)value;
}
#endif

#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
#define CAPSAN_STREAM_(stream) ((stream) ? (uintptr_t)(stream) : 2 /* cudaStreamPerThread */)
#else
#define CAPSAN_STREAM_(stream) ((uintptr_t)(stream))
#endif

/* Pools. Declaring one is optional: it lets you free all its blocks at once. */
static inline void capsan_pool_create(const void* base, size_t size) { capsan_send_(1, base, size, 0); }
static inline void capsan_pool_reset(const void* base) { capsan_send_(2, base, 0, 0); }
static inline void capsan_pool_destroy(const void* base) { capsan_send_(3, base, 0, 0); }

/* Blocks. Give the size that was asked for, not the rounded one. Declare a free before the block can be reused.
 * The `_on` forms are for a pool that works in the order of a cudaStream_t or CUstream. */
static inline void capsan_block_alloc(const void* block, size_t size) { capsan_send_(4, block, size, 0); }
static inline void capsan_block_alloc_on(const void* block, size_t size, const void* stream) {
    capsan_send_(5, block, size, CAPSAN_STREAM_(stream));
}
static inline void capsan_block_resize(const void* block, size_t size) { capsan_send_(6, block, size, 0); }
static inline void capsan_block_permit(const void* block, unsigned permissions) {
    capsan_send_(7, block, 0, permissions);
}
static inline void capsan_block_free(const void* block) { capsan_send_(8, block, 0, 0); }
static inline void capsan_block_free_on(const void* block, const void* stream) {
    capsan_send_(9, block, 0, CAPSAN_STREAM_(stream));
}

/* Until the scope ends, a pointer into this range reaches only this range, and only with these permissions. */
static inline void capsan_scope_begin(const void* base, size_t size, unsigned permissions) {
    capsan_send_(10, base, size, permissions);
}
static inline void capsan_scope_end(const void* base) { capsan_send_(11, base, 0, 0); }

/* Names an allocation, pool, block or scope in reports. The text is copied. */
static inline void capsan_name(const void* base, const char* name) { capsan_send_(12, base, 0, (uintptr_t)name); }

#endif /* __CUDACC_RTC__ */

#ifdef __cplusplus
namespace capsan {

#ifndef __CUDACC_RTC__
/* A scope that lasts as long as this object. */
class scope {
public:
    scope(const void* base, size_t size, unsigned permissions = CAPSAN_ALL) : base_(base) {
        capsan_scope_begin(base, size, permissions);
    }
    ~scope() { capsan_scope_end(base_); }
    scope(const scope&) = delete;
    scope& operator=(const scope&) = delete;

private:
    const void* base_;
};
#endif

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
/* In a kernel: the same address, but good for only `count` elements, until it is stored in memory. */
template <class T>
__device__ __forceinline__ T* narrow(T* pointer, size_t count) {
#ifndef CAPSAN_DISABLE
    asm volatile("{ .reg .b64 __capsan_narrow; mov.b64 __capsan_narrow, %2; mov.b64 %0, %1; }"
                 : "=l"(pointer)
                 : "l"(pointer), "l"(count * sizeof(T)));
#endif
    return pointer;
}

/* In a kernel: the same address, but with only the `Kept` permissions, until it is stored in memory. */
template <unsigned Kept, class T>
__device__ __forceinline__ T* permit(T* pointer) {
#ifndef CAPSAN_DISABLE
    asm volatile("{ .reg .b32 __capsan_permit; mov.b32 __capsan_permit, %2; mov.b64 %0, %1; }"
                 : "=l"(pointer)
                 : "l"(pointer), "n"(Kept));
#endif
    return pointer;
}
#endif

} /* namespace capsan */
#endif /* __cplusplus */

#endif /* CAPSAN_H */
