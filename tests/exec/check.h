// What the programs that test the CPU device share. Each scenario compares the device's results with the host's.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#define REQUIRE(condition)                                                            \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition); \
            exit(3);                                                                  \
        }                                                                             \
    } while (0)

inline void finish() {
    REQUIRE(cudaGetLastError() == cudaSuccess);
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
}

template <class T>
T* zeros(size_t count) {
    T* memory;
    REQUIRE(cudaMallocManaged(&memory, count * sizeof(T)) == cudaSuccess);
    memset((void*)memory, 0, count * sizeof(T));
    return memory;
}

__host__ __device__ inline unsigned scramble(unsigned x) {
    x = (x ^ x >> 16) * 0x45d9f3bu + 1;
    x = (x ^ x >> 16) * 0x45d9f3bu;
    return x ^ x >> 16;
}

struct Scenario {
    const char* name;
    void (*run)();
};

inline int run_scenario(const char* name, std::initializer_list<Scenario> scenarios) {
    for (Scenario scenario : scenarios) {
        if (strcmp(scenario.name, name) == 0) {
            scenario.run();
            return 0;
        }
    }
    fprintf(stderr, "no scenario is called %s\n", name);
    return 2;
}

#define SCENARIO(name) \
    Scenario { #name, name }
