// The frame round every workload: its data, its timing, the check of its results, and its command line.
//
//     PROGRAM                                        list the workloads
//     PROGRAM WORKLOAD small|large STEPS [BUFFER]    run one, and print a line of JSON
//
// Naming a buffer makes it one element too short, which is how the tests plant a bug in each workload.
// Exit status: 0 the results are right, 2 a CUDA call failed, 3 a result is wrong, 4 the device is too old.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <sys/resource.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <vector>

#define CHECK(call) check_status((call), #call)

inline void check_status(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "%s: %s\n", call, cudaGetErrorName(status));
    std::exit(2);
}

inline int blocks_for(size_t items, int per_block) { return int((items + per_block - 1) / per_block); }

// Well-mixed bits, the same on every run.
__host__ __device__ inline uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x45d9f3bu + 0x9e3779b9u;
    x = (x ^ (x >> 15)) * 0x2c1b3c6du;
    return x ^ (x >> 16);
}

template <class Make>
auto generate(size_t n, Make make) {
    std::vector<decltype(make(0u))> values(n);
    for (size_t i = 0; i < n; ++i) values[i] = make(uint32_t(i));
    return values;
}

// Multiples of 1/64 in [-1, 1), which half precision holds exactly.
inline std::vector<float> random_floats(size_t n, uint32_t seed) {
    return generate(n, [=](uint32_t i) { return float(mix(i ^ mix(seed)) % 128) / 64 - 1; });
}

// An element of the product of two square matrices.
inline double product_element(const std::vector<float>& a, const std::vector<float>& b, size_t n, size_t index) {
    double sum = 0;
    for (size_t k = 0; k < n; ++k) sum += a[index / n * n + k] * b[k * n + index % n];
    return sum;
}

template <class T>
struct Buffer {
    T* data;
    size_t count;      // as the workload asked
    size_t allocated;  // one fewer if the buffer was shortened
    const char* name;

    operator T*() const { return data; }

    void fill_bytes(int byte) const { CHECK(cudaMemsetAsync(data, byte, allocated * sizeof(T))); }

    std::vector<T> read() const {
        std::vector<T> values(count);
        CHECK(cudaMemcpy(values.data(), data, allocated * sizeof(T), cudaMemcpyDeviceToHost));
        return values;
    }
};

// One run of one workload at one size.
class Bench {
public:
    // The warm-up loads and compiles the kernels. Its buffers have other sizes, so it proves nothing about later launches.
    enum Size { kWarmUp, kSmall, kLarge };

    Bench(Size size, int steps, const char* shortened) : size_(size), steps_(steps), shortened_(shortened) {}

    ~Bench() {
        for (const Allocation& allocation : allocations_) CHECK(cudaFree(allocation.data));
    }

    int size(int warm_up, int small, int large) const { return size_ == kWarmUp ? warm_up : size_ == kSmall ? small : large; }

    template <class T>
    Buffer<T> output(const char* name, size_t count) {
        Buffer<T> buffer{nullptr, count, count - (std::strcmp(name, shortened_) == 0), name};
        CHECK(cudaMalloc(&buffer.data, buffer.allocated * sizeof(T)));
        allocations_.push_back({name, buffer.data, buffer.allocated * sizeof(T)});
        return buffer;
    }

    template <class T>
    Buffer<T> input(const char* name, const std::vector<T>& values) {
        Buffer<T> buffer = output<T>(name, values.size());
        CHECK(cudaMemcpy(buffer.data, values.data(), buffer.allocated * sizeof(T), cudaMemcpyHostToDevice));
        return buffer;
    }

    // Times each call of `step`, which launches the kernels.
    template <class Step>
    void measure(Step step) {
        cudaEvent_t start, stop;
        CHECK(cudaEventCreate(&start));
        CHECK(cudaEventCreate(&stop));
        for (int i = 0; i < steps_; ++i) {
            CHECK(cudaDeviceSynchronize());
            uint64_t before = instructions();
            CHECK(cudaEventRecord(start));
            step();
            CHECK(cudaGetLastError());
            CHECK(cudaEventRecord(stop));
            CHECK(cudaDeviceSynchronize());
            float milliseconds;
            CHECK(cudaEventElapsedTime(&milliseconds, start, stop));
            costs_.push_back({milliseconds, instructions() - before});
        }
        size_t free, total;
        CHECK(cudaMemGetInfo(&free, &total));
        device_bytes_ = total - free;
        CHECK(cudaEventDestroy(start));
        CHECK(cudaEventDestroy(stop));
    }

    // Compares with `expected(index)`: all of a small buffer, and 4,096 scattered elements of a large one.
    template <class T, class Expected>
    void verify(const Buffer<T>& buffer, double tolerance, Expected expected) const {
        const std::vector<T> values = buffer.read();
        const bool sample = size_ == kLarge && values.size() > 4096;
        for (size_t i = 0; i < (sample ? 4096 : values.size()); ++i) {
            size_t index = values.size() - 1 - (sample && i > 0 ? mix(i) % values.size() : i);
            double found = values[index], wanted = expected(index);
            if (std::fabs(found - wanted) <= tolerance * (1 + std::fabs(wanted))) continue;
            std::fprintf(stderr, "wrong result: %s[%zu] is %g, not %g\n", buffer.name, index, found, wanted);
            std::exit(3);
        }
    }

    void print() const {
        rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        std::printf("{\"host_bytes\": %ld, \"device_bytes\": %zu, \"buffers\": {", usage.ru_maxrss * 1024, device_bytes_);
        for (const Allocation& one : allocations_) {
            std::printf("%s\"%s\": %zu", &one == &allocations_[0] ? "" : ", ", one.name, one.bytes);
        }
        std::printf("}, \"steps\": [");
        for (const Cost& cost : costs_) {
            std::printf("%s{\"ms\": %.6f, \"instructions\": %llu}", &cost == &costs_[0] ? "" : ", ", cost.milliseconds, cost.instructions);
        }
        std::printf("]}\n");
    }

private:
    struct Allocation {
        const char* name;
        void* data;
        size_t bytes;
    };
    struct Cost {
        double milliseconds;
        unsigned long long instructions;
    };

    // The warp instructions that the CPU device has executed, or 0 on a GPU.
    static uint64_t instructions() {
        static auto count = reinterpret_cast<uint64_t (*)()>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "capsanCpuDeviceInstructions"));
        return count ? count() : 0;
    }

    Size size_;
    int steps_;
    const char* shortened_;
    size_t device_bytes_ = 0;
    std::vector<Allocation> allocations_;
    std::vector<Cost> costs_;
};

// Whether a workload's addresses, or the branches that lead to them, depend on data that it loads.
enum Addresses { kIndependent, kDataDependent };

struct Workload {
    const char* name;
    Addresses addresses;
    void (*run)(Bench&);
};

inline int run_workloads(int argc, char** argv, std::initializer_list<Workload> workloads) {
    for (const Workload& workload : workloads) {
        if (argc == 1) std::printf("%s %s\n", workload.name, workload.addresses == kIndependent ? "independent" : "data-dependent");
        if (argc < 4 || std::strcmp(argv[1], workload.name) != 0) continue;
        if (argc == 4) {
            Bench warm_up(Bench::kWarmUp, 1, "");
            workload.run(warm_up);
        }
        Bench bench(std::strcmp(argv[2], "large") == 0 ? Bench::kLarge : Bench::kSmall, std::atoi(argv[3]), argc > 4 ? argv[4] : "");
        workload.run(bench);
        bench.print();
        return 0;
    }
    if (argc > 1) std::fprintf(stderr, "usage: %s [WORKLOAD small|large STEPS [BUFFER]]\n", argv[0]);
    return argc > 1 ? 2 : 0;
}
