// Programs made of named scenarios. Each asserts only what CUDA documents, or what was measured on a GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define EXPECT(wanted, ...) expect_equal((long long)(__VA_ARGS__), (long long)(wanted), #__VA_ARGS__, __LINE__)
#define OK(...) EXPECT(0, __VA_ARGS__)
#define TRUE(...) EXPECT(1, !!(__VA_ARGS__))

inline void expect_equal(long long got, long long wanted, const char* text, int line) {
    if (got == wanted) return;
    std::fprintf(stderr, "line %d: %s is %lld, not %lld\n", line, text, got, wanted);
    std::_Exit(3);
}

// A driver call by its exported name, so that nothing need link against a driver.
#define QUOTE(name) #name
#define CU(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), QUOTE(name)))

inline std::map<std::string, void (*)()> scenarios;

#define SCENARIO(name)                                         \
    static void name();                                        \
    static const bool name##_listed = scenarios[#name] = name; \
    static void name()

inline int run_scenario(int argc, char** argv) {
    TRUE(argc > 1 && scenarios.count(argv[1]));
    scenarios[argv[1]]();
    return 0;
}

// Holds a stream at a host function until it is opened.
struct Gate {
    std::atomic<bool> is_open{false};

    static void hold(void* gate) {
        while (!static_cast<Gate*>(gate)->is_open) std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    void close(cudaStream_t stream) { OK(cudaLaunchHostFunc(stream, hold, this)); }
    void open() { is_open = true; }
};
