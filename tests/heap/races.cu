// Frees race with launches on eight threads. The argument picks the scenario.
#include <atomic>
#include <string>
#include <thread>

#include "case.h"

const int THREADS = 8;
const int ROUNDS = 150;
const int VALUE = 0x01010101;

__global__ void copy(const int* in, int* out) {
    *out = *in;
}

__global__ void copy_stored(const int* const* in, int* out) {
    *out = **in;
}

struct Worker {
    int number;
    cudaStream_t stream;
    int* results = device_array(ROUNDS, -1);
    int** slot = device_array<int*>(1, nullptr);

    explicit Worker(int number) : number(number) { CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)); }

    int* allocate(int round) {
        const size_t sizes[] = {4, 1000, 5000, 300000, 3 << 20};
        const size_t size = sizes[(round + number) % 5];
        int* data;
        CHECK(round & 1 ? cudaMallocAsync(&data, size, stream) : cudaMalloc(&data, size));
        CHECK(cudaMemsetAsync(data, 1, sizeof(int), stream));
        return data;
    }

    void release(int round, int* data) { CHECK(round & 1 ? cudaFreeAsync(data, stream) : cudaFree(data)); }

    void use(int round, int* data) {
        if (round & 2) {
            CHECK(cudaMemcpyAsync(slot, &data, sizeof data, cudaMemcpyHostToDevice, stream));
            copy_stored<<<1, 1, 0, stream>>>(slot, results + round);
        } else {
            copy<<<1, 1, 0, stream>>>(data, results + round);
        }
    }

    // Counts the launches whose load was stopped. Every other one must have read the right value.
    int stopped() {
        int host[ROUNDS], count = 0;
        CHECK(cudaStreamSynchronize(stream));
        CHECK(cudaMemcpy(host, results, sizeof host, cudaMemcpyDeviceToHost));
        for (int result : host) {
            REQUIRE(result == 0 || result == VALUE);
            count += result == 0;
        }
        return count;
    }
};

struct Parcel {
    std::atomic<int*> data{nullptr};
    cudaEvent_t used;
};

Parcel parcels[THREADS][ROUNDS];

int* await(Parcel& parcel) {
    while (parcel.data == nullptr) std::this_thread::yield();
    // A copy left here would keep the sweep from freeing the address.
    return parcel.data.exchange(nullptr);
}

// Each buffer is used by one thread, and freed in order by the next.
void ordered(Worker& worker, int round) {
    Parcel &own = parcels[worker.number][round], &theirs = parcels[(worker.number + 1) % THREADS][round];
    int* data = worker.allocate(round);
    worker.use(round, data);
    CHECK(cudaEventCreate(&own.used));
    CHECK(cudaEventRecord(own.used, worker.stream));
    own.data = data;
    data = await(theirs);
    CHECK(cudaStreamWaitEvent(worker.stream, theirs.used));
    worker.release(round, data);
}

// Every fifth buffer is used after its free, while the other threads reuse its memory.
void stale(Worker& worker, int round) {
    int* data = worker.allocate(round);
    worker.use(round, data);
    worker.release(round, data);
    if (round % 5 == 0) worker.use(round, data);
}

// One thread launches while its partner frees, with nothing to say which comes first.
void unordered(Worker& worker, int round) {
    Parcel &forth = parcels[worker.number & ~1][round], &back = parcels[worker.number | 1][round];
    if (worker.number & 1) {
        int* data = await(forth);
        back.data = data;
        if (round & 4) std::this_thread::yield();
        worker.use(round, data);
    } else {
        int* data = worker.allocate(round);
        worker.use(round, data);
        CHECK(cudaStreamSynchronize(worker.stream));
        forth.data = data;
        worker.release(round, await(back));
    }
}

int main(int, char** argv) {
    const std::string name = argv[1];
    const auto scenario = name == "ordered" ? ordered : name == "stale" ? stale : unordered;
    std::atomic<int> stopped{0};
    std::vector<std::thread> threads;
    for (int number = 0; number < THREADS; ++number) {
        threads.emplace_back([&, number] {
            Worker worker(number);
            for (int round = 0; round < ROUNDS; ++round) scenario(worker, round);
            stopped += worker.stopped();
        });
    }
    for (std::thread& thread : threads) thread.join();
    std::printf("%d\n", stopped.load());
    return 0;
}
