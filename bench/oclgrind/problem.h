// The data for a kernel, and the check of its results. `PROGRAM KERNEL N` prints the seconds that one launch took.
#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

struct Problem {
    std::string kernel;
    int n;
    // Small integers, so that every sum is exact.
    std::vector<float> out, a, b;
    std::vector<int> indices{0};

    explicit Problem(char** argv) : kernel(argv[1]), n(std::atoi(argv[2])), out(n * n), a(n * n), b(n * n) {
        std::minstd_rand random;
        if (kernel == "spmv") {
            for (int row = 0; row < n * n; row++) indices.push_back(indices.back() + random() % 32);
            a.resize(indices.back());
            for (size_t i = 0; i < a.size(); i++) indices.push_back(random() % b.size());
        }
        for (float& value : a) value = random() % 8;
        for (float& value : b) value = random() % 8;
    }

    template <class Launch>
    void time(Launch launch) const {
        auto start = std::chrono::steady_clock::now();
        launch();
        std::printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }

    float expected(int i) const {
        int x = i % n, y = i / n;
        float sum = 0;
        if (kernel == "matmul") {
            for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
        } else if (kernel == "stencil") {
            sum = b[i] - 4 * a[i] + (x > 0 ? a[i - 1] : 0) + (x < n - 1 ? a[i + 1] : 0);
            sum += (y > 0 ? a[i - n] : 0) + (y < n - 1 ? a[i + n] : 0);
        } else {
            for (int k = indices[i]; k < indices[i + 1]; k++) sum += a[k] * b[indices[n * n + 1 + k]];
        }
        return sum;
    }

    // The exit status.
    int verify() const {
        for (int i = 0; i < n * n; i++) {
            if (out[i] == expected(i)) continue;
            std::fprintf(stderr, "wrong result at %d\n", i);
            return 3;
        }
        return 0;
    }
};
