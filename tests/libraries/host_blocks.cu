// Copies to and from every kind of the host's memory, under whichever allocator the program is given.
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "../runtime/scenario.h"

char* device;
int overruns;

// The mistake is to copy one byte more.
void copy_all(void* block, size_t size) {
    char* bytes = static_cast<char*>(block);
    CHECK(cudaMemcpy(device, bytes, size + bug, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpy(bytes + size - 1, device, 1 + bug, cudaMemcpyDeviceToHost));
    overruns += 2 * bug;
}

void copy_and_free(void* block, size_t size) {
    copy_all(block, size);
    free(block);
}

template <class Result, class... Arguments>
Result jemalloc(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...);
}

void queue_copy(void* target, void* source, size_t bytes, cudaStream_t stream) {
    size_t first = 0;
    cudaMemcpyAttributes how{cudaMemcpySrcAccessOrderStream};
    CHECK(cudaMemcpyBatchAsync(&target, &source, &bytes, 1, &how, &first, 1, stream));  // <- queued
}

SCENARIO(every_kind_of_block) {
    void* early = malloc(100);
    CHECK(cudaMalloc(&device, 8 << 20));
    copy_and_free(early, 100);
    for (size_t size : {1, 8, 24, 511, 512, 65535, 65536, 1 << 20, 5000001}) {
        // Neighbours have an entry each.
        for (void* block : {malloc(size), malloc(size), malloc(size)}) copy_and_free(block, size);
        copy_and_free(calloc(size, 1), size);
        copy_and_free(realloc(malloc(3 * size), size), size);
        copy_and_free(memalign(4096, size), size);
        copy_and_free(valloc(size), size);
        std::thread([&] { REQUIRE(posix_memalign(&early, 64, size) == 0); }).join();
        copy_and_free(early, size);
        early = malloc(size);
        copy_and_free(early, malloc_usable_size(early));
        copy_all(std::vector<char>(size).data(), size);
        if (dlsym(RTLD_DEFAULT, "mallocx")) {
            copy_all(early = jemalloc<void*>("mallocx", size, 0), jemalloc<size_t>("nallocx", size, 0));
            early = jemalloc<void*>("rallocx", early, size + 99, 0);
            copy_all(early, jemalloc<size_t>("xallocx", early, size + 99, size_t{9999}, 0));
            jemalloc<void>("dallocx", early, 0);
        }
    }
    // jemalloc's `operator new` throws through the function that stands in front of it.
    if (dlsym(RTLD_DEFAULT, "mallocx")) {
        try {
            early = operator new(size_t{1} << 60);
            REQUIRE(!early);
        } catch (const std::bad_alloc&) {
        }
    }
    // Nothing is known of these.
    static char global[64];
    char stack[64] = {}, *mapped = static_cast<char*>(mmap(nullptr, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (char* bytes : {global, stack, mapped}) CHECK(cudaMemcpy(device, bytes, 64, cudaMemcpyHostToDevice));

    // The stream itself orders this free.
    void* source = calloc(64, 1);
    cudaStream_t stream = new_stream();
    queue_copy(device, source, 64, stream);
    CHECK(cudaLaunchHostFunc(stream, free, source));
    CHECK(cudaStreamSynchronize(stream));
    printf("%d\n", overruns);
}

// Frees a block after `copy` has put work in a stream that is held up. The legal way waits first.
template <class Copy>
void free_behind(void* block, Copy copy) {
    static std::atomic<bool> is_open;
    cudaStream_t stream = new_stream();
    CHECK(cudaLaunchHostFunc(stream, [](void*) { while (!is_open) std::this_thread::yield(); }, nullptr));
    copy(stream);
    is_open = !bug;
    if (!bug) CHECK(cudaStreamSynchronize(stream));
    free(block);
    is_open = true;
}

// The operand names a call that changes the block's size in place.
SCENARIO(resized_while_queued) {
    void *target = device_array(60, 'a'), *source = calloc(60, 1);
    free_behind(source, [&](cudaStream_t stream) {
        queue_copy(target, source, 60, stream);
        REQUIRE(operands.at(0) == "realloc" ? realloc(source, 61) == source : malloc_usable_size(source) >= 60);
    });
}

cudaGraphExec_t instantiated(cudaGraph_t graph) {
    cudaGraphExec_t exec;
    CHECK(cudaGraphInstantiate(&exec, graph, 0));
    return exec;
}

// A graph that copies from the host, and then runs `after` if there is one.
cudaGraphExec_t captured_upload(const void* source, size_t bytes, cudaHostFn_t after = nullptr) {
    cudaGraph_t graph;
    cudaStream_t stream = new_stream();
    CHECK(cudaMalloc(&device, bytes));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMemcpyAsync(device, source, bytes, cudaMemcpyHostToDevice, stream));  // <- captured
    if (after) CHECK(cudaLaunchHostFunc(stream, after, const_cast<void*>(source)));
    CHECK(cudaStreamEndCapture(stream, &graph));
    return instantiated(graph);
}

cudaGraphExec_t built_download(void* target, size_t bytes) {
    cudaGraph_t graph;
    cudaGraphNode_t node;
    char* source = device_array(bytes, 'a');
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, target, source, bytes, cudaMemcpyDeviceToHost));  // <- built
    return instantiated(graph);
}

void replay(cudaGraphExec_t exec) {
    CHECK(cudaGraphLaunch(exec, 0));
    CHECK(cudaDeviceSynchronize());
}

// glibc has a block in its main arena, in a mapping of its own, or in another thread's arena.
SCENARIO(replayed_after_the_free) {
    for (size_t size : {40, 72, 136, 3000, 40 << 20, 5000}) {
        char* block;
        auto allocate = [&] { block = static_cast<char*>(calloc(size, 1)); };
        size == 5000 ? std::thread(allocate).join() : allocate();
        const size_t bytes = std::min<size_t>(size - 8, 4096);
        const cudaGraphExec_t upload = captured_upload(block + 8, bytes), download = built_download(block, bytes);
        replay(upload);
        if (bug) free(block);  // <- freed
        replay(upload);
        replay(download);
        if (!bug) REQUIRE(block[bytes - 1] == 'a');
    }
}

SCENARIO(freed_during_a_replay) {
    void* block = calloc(60, 1);
    const cudaGraphExec_t upload = captured_upload(block, 60);
    free_behind(block, [&](cudaStream_t stream) { CHECK(cudaGraphLaunch(upload, stream)); });
    // The graph itself orders this free.
    replay(captured_upload(calloc(60, 1), 60, free));
}

SCENARIO(node_longer_than_its_block) {
    replay(built_download(malloc(bug ? 59 : 60), 60));
}

// The program sees that its pointer is the same, and so keeps its graph. The mistake is a shorter block.
SCENARIO(address_is_a_new_block) {
    char* block = static_cast<char*>(calloc(1000, 1));
    const uintptr_t address = reinterpret_cast<uintptr_t>(block);
    const cudaGraphExec_t upload = captured_upload(block, 1000);
    for (char fill : {'x', 'y'}) {
        free(block);
        block = static_cast<char*>(malloc(1000 - bug));
        REQUIRE(reinterpret_cast<uintptr_t>(block) == address);
        memset(block, fill, 999);
        replay(upload);
        REQUIRE(bug || read_back(device) == fill);
    }
}

SCENARIO(address_is_a_new_mapping) {
    char* block = static_cast<char*>(calloc(40 << 20, 1));
    const uintptr_t page = (reinterpret_cast<uintptr_t>(block) + (1 << 20)) & -65536;
    const cudaGraphExec_t upload = captured_upload(reinterpret_cast<void*>(page), 64);
    free(block);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    block = static_cast<char*>(mmap(reinterpret_cast<void*>(page), 64, PROT_READ | PROT_WRITE, flags, -1, 0));
    REQUIRE(reinterpret_cast<uintptr_t>(block) == page);
    *block = 'x';
    replay(upload);
    REQUIRE(read_back(device) == 'x');
}
