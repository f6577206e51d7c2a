// What orders a use and a free besides streams and events, and what a correct program must not notice.
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <mutex>
#include <thread>

#include "../../include/capsan.h"
#include "scenario.h"

using Clock = std::chrono::steady_clock;

__global__ void store(int* data) {
    *data = 1;  // <- store
}

__global__ void store_last(int* end) {
    end[-1] = 1;  // <- store_last
}

__global__ void store_optional(int* data, int* optional, size_t index) {
    *data = 1;
    if (index) optional[index] = 1;  // <- store_optional
}

__global__ void store_then_signal(int* data, int* flag) {
    *data = 1;
    __threadfence_system();
    *flag = 1;
}

__global__ void serve(volatile int* stop) {
    while (!*stop) {}
}

__global__ void through(int* const* table) {
    **table = 1;  // <- through
}

__global__ void with_stack(int* out, int index) {
    int table[8];
    for (int i = 0; i < 8; ++i) table[i] = out[0] + i;
    out[0] = table[index];
}

template <int N>
__global__ void numbered(int* data) { *data = N; }

static int* allocate_in(cudaStream_t stream) {
    int* data;
    CHECK(cudaMallocAsync(&data, sizeof(int), stream));
    return data;
}

static int* pinned_flag() {
    int* flag;
    CHECK(cudaMallocHost(&flag, sizeof(int)));
    *flag = 0;
    return flag;
}

// The host frees in another stream once `raise` has had a flag set.
template <class Raise>
static void free_after_flag(Raise raise) {
    cudaStream_t work = new_stream(), other = new_stream();
    int *flag = pinned_flag(), *data = allocate_in(work);
    raise(work, data, flag);
    while (!*static_cast<volatile int*>(flag)) {}
    CHECK(cudaFreeAsync(data, other));
}

SCENARIO(kernel_raises_a_flag) {
    free_after_flag([](auto stream, int* data, int* flag) { store_then_signal<<<1, 1, 0, stream>>>(data, flag); });
}

SCENARIO(later_kernel_raises_a_flag) {
    free_after_flag([](auto stream, int* data, int* flag) {
        store<<<1, 1, 0, stream>>>(data);
        store<<<1, 1, 0, stream>>>(flag);
    });
}

SCENARIO(copy_raises_a_flag) {
    free_after_flag([](auto stream, int* data, int* flag) {
        store<<<1, 1, 0, stream>>>(data);
        CHECK(cudaMemcpyAsync(flag, data, sizeof(int), cudaMemcpyDeviceToHost, stream));
    });
}

SCENARIO(stream_raises_a_flag) {
    free_after_flag([](auto stream, int* data, int* flag) {
        store<<<1, 1, 0, stream>>>(data);
        DRIVER(cuStreamWriteValue32, stream, reinterpret_cast<CUdeviceptr>(flag), 1, 0);
    });
}

SCENARIO(use_after_the_flag) {
    cudaStream_t work = new_stream(), other = new_stream();
    int *flag = pinned_flag(), *data = allocate_in(work);
    store_then_signal<<<1, 1, 0, work>>>(data, flag);
    store<<<1, 1, 0, work>>>(data);
    while (!*static_cast<volatile int*>(flag)) {}
    CHECK(cudaFreeAsync(data, bug ? other : work));
}

SCENARIO(copy_before_the_allocation) {
    cudaStream_t owner = new_stream(), user = new_stream();
    int* data = allocate_in(owner);
    CHECK(cudaMemsetAsync(data, 0, sizeof(int), bug ? user : owner));  // <- copy_before_the_allocation
}

SCENARIO(block_freed_in_another_stream) {
    cudaStream_t user = new_stream(), other = new_stream();
    int* pool = device_array(1024, 0);
    capsan_pool_create(pool, 4096);
    capsan_block_alloc(pool, 256);
    store<<<1, 1, 0, user>>>(pool);
    capsan_block_free_on(pool, bug ? other : user);
}

SCENARIO(end_of_a_freed_buffer) {
    int *lower, *upper;
    CHECK(cudaMalloc(&lower, 2 << 20));
    CHECK(cudaMalloc(&upper, 2 << 20));
    int* end = lower + (2 << 20) / sizeof(int);
    store_last<<<1, 1>>>(end);
    CHECK(bug ? cudaFree(lower) : cudaDeviceSynchronize());
    store_last<<<1, 1>>>(end);
}

SCENARIO(host_writes_freed_pinned) {
    volatile int *kept = pinned_flag(), *freed = pinned_flag(), *later = pinned_flag();
    CHECK(cudaFreeHost(const_cast<int*>(freed)));
    *kept = *later = 1;
    if (bug) *freed = 1;  // <- host_writes_freed_pinned
    std::puts("went on");
}

// The write is far past the end, in the last byte that is sure to be padding.
SCENARIO(host_overflows_far) {
    char *managed, *pinned;
    CHECK(cudaMallocManaged(&managed, 1 << 20));
    CHECK(cudaMallocHost(&pinned, 5));
    managed[(1 << 20) - 1 + bug * 65536] = pinned[bug ? 4095 : 4] = 1;
    CHECK(cudaFree(managed));  // <- host_overflows_far
    CHECK(cudaFreeHost(pinned));
}

SCENARIO(host_reads_freed_managed) {
    int* data;
    CHECK(cudaMallocManaged(&data, 40));
    CHECK(cudaFree(data));
    if (bug) std::printf("%d\n", data[9]);  // <- host_reads_freed_managed
    // The driver may give the same addresses to anyone.
    CHECK(cudaDeviceReset());
    CHECK(cudaMallocManaged(&data, 40));
    data[9] = 1;
    std::puts("went on");
}

// The first launch with a null pointer is made while `block` has a stream waiting for this thread.
template <class Block>
static void launch_beside(Block block) {
    alarm(25);
    cudaStream_t blocked = new_stream(), worker = new_stream();
    int *data = device_array(2, 0), *stop = pinned_flag();
    store_optional<<<1, 1, 0, worker>>>(data, data, 1);
    CHECK(cudaDeviceSynchronize());
    block(blocked, stop);
    const auto start = Clock::now();
    store_optional<<<1, 1, 0, worker>>>(data, nullptr, bug);
    const auto took = Clock::now() - start;
    *static_cast<volatile int*>(stop) = 1;
    REQUIRE(took < std::chrono::seconds(5));
}

SCENARIO(null_beside_a_polling_kernel) {
    launch_beside([](auto stream, int* stop) { serve<<<1, 1, 0, stream>>>(stop); });
}

SCENARIO(null_behind_a_host_function) {
    launch_beside([](auto stream, int* stop) {
        CHECK(cudaLaunchHostFunc(stream, [](void* stop) { while (!*static_cast<volatile int*>(stop)) usleep(100); }, stop));
    });
}

SCENARIO(threads_wait_through_sweeps) {
    static std::atomic<int> woken;
    static sem_t never;
    sem_init(&never, 0, 0);
    void (*waits[])() = {
        [] { sleep(3600); },
        [] { poll(nullptr, 0, 3600'000); },
        [] { pause(); },
        [] { sem_wait(&never); },
        [] { epoll_event event; epoll_wait(epoll_create(1), &event, 1, 3600'000); },
        [] { sigset_t set; sigemptyset(&set); sigaddset(&set, SIGUSR1); sigwaitinfo(&set, nullptr); },
    };
    for (auto wait : waits) std::thread([=] { wait(); ++woken; }).detach();
    for (int i = 0; i < 300; ++i) CHECK(cudaFree(device_array(1, 0)));
    REQUIRE(woken == 0);
}

// Prints how many buffers of a size fit.
SCENARIO(fill_the_device) {
    long count = 0;
    int *data, *last = nullptr;
    for (; cudaMalloc(&data, std::stoul(operands.at(0))) == cudaSuccess; ++count) last = data;
    REQUIRE(cudaGetLastError() == cudaErrorMemoryAllocation);
    store<<<1, 1>>>(last);
    REQUIRE(read_back(last) == 1);
    std::printf("%ld\n", count);
}

SCENARIO(take_all_free_memory) {
    size_t free, total;
    int* data;
    CHECK(cudaMemGetInfo(&free, &total));
    CHECK(cudaMalloc(&data, free));
    store<<<1, 1>>>(data + free / sizeof(int) - (bug ? 0 : 1));
}

// Each buffer is followed by a launch that needs the table of them all.
SCENARIO(many_managed_buffers) {
    int** table;
    CHECK(cudaMallocManaged(&table, sizeof(int*)));
    for (int i = std::stoi(operands.at(0)); i > 0; --i) {
        CHECK(cudaMallocManaged(table, 64));
        through<<<1, 1>>>(table);
        CHECK(cudaDeviceSynchronize());
        REQUIRE(**table == 1);
    }
}

template <int... N>
static void launch_each(int* data, std::integer_sequence<int, N...>) {
    for (auto kernel : {numbered<N>...}) kernel<<<1, 1>>>(data);
}

// Prints the KiB of addresses that a hundred kernels take.
SCENARIO(many_kernels) {
    int* data = device_array(1, 0);
    const auto kib = [] { long pages; std::ifstream("/proc/self/statm") >> pages; return pages * (getpagesize() >> 10); };
    store<<<1, 1>>>(data);
    const long before = kib();
    launch_each(data, std::make_integer_sequence<int, 100>());
    CHECK(cudaDeviceSynchronize());
    std::printf("%ld\n", kib() - before);
}

SCENARIO(block_is_reused) {
    int* pool = device_array(1024, 0);
    capsan_pool_create(pool, 4096);
    capsan_block_alloc(pool, 256);
    capsan_block_free(pool);
    capsan_block_alloc(pool + (bug ? 0 : 64), 256);
}

SCENARIO(kernel_has_a_stack) {
    int* data = device_array(1, 0);
    bug ? with_stack<<<1, 1>>>(data, 3) : store<<<1, 1>>>(data);
}

// The program has made no stream-ordered call when the graph runs.
SCENARIO(first_ordered_free_overtakes_a_replay) {
    cudaStream_t user = new_stream(), other = new_stream();
    int *data = device_array(1, 0), *optional = device_array(2, 0);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(user, cudaStreamCaptureModeGlobal));
    store_optional<<<1, 1, 0, user>>>(data, optional, bug);
    CHECK(cudaStreamEndCapture(user, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphLaunch(executable, user));
    CHECK(cudaFreeAsync(optional, other));
}

SCENARIO(managed_results_are_no_flag) {
    cudaStream_t user = new_stream(), other = new_stream();
    int *results, *data = allocate_in(user);
    CHECK(cudaMallocManaged(&results, 4096));
    store_optional<<<1, 1, 0, user>>>(results, data - 1, 1);
    CHECK(cudaFreeAsync(data, bug ? other : user));
}

// The table is long, so the latest changes are in a short one in front of it.
SCENARIO(freed_among_many) {
    std::vector<int*> buffers(1000);
    for (int*& buffer : buffers) CHECK(cudaMallocManaged(&buffer, 64));
    int** table = device_array(1, buffers[500]);
    through<<<1, 1>>>(table);
    CHECK(cudaFree(buffers[bug ? 500 : 499]));
    through<<<1, 1>>>(table);
}
