// A failed call leaves wrong results, which `verify` reports.
#include "kernels.h"
#include "problem.h"

template <class T>
T* upload(const std::vector<T>& values) {
    T* buffer = nullptr;
    cudaMalloc(&buffer, values.size() * sizeof(T));
    cudaMemcpy(buffer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    return buffer;
}

int main(int, char** argv) {
    Problem problem(argv);
    float *out = upload(problem.out), *a = upload(problem.a), *b = upload(problem.b);
    int* indices = upload(problem.indices);
    auto kernel = problem.kernel == "matmul" ? matmul : problem.kernel == "stencil" ? stencil : spmv;
    problem.time([&] {
        kernel<<<problem.out.size() / 256, 256>>>(out, a, b, indices, problem.n);
        cudaDeviceSynchronize();
    });
    cudaMemcpy(problem.out.data(), out, problem.out.size() * sizeof(float), cudaMemcpyDeviceToHost);
    return problem.verify();
}
