// Averages each sample of a signal with its two neighbours.
#include <cstdio>
#include <vector>

__global__ void blur(const float* signal, float* smooth, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int left = max(i - 1, 0);
    int right = min(i + 1, n);
    smooth[i] = (signal[left] + signal[i] + signal[right]) / 3;
}

int main() {
    const int n = 1000;
    std::vector<float> samples(n, 1.0f);
    float *signal, *smooth;
    cudaMalloc(&signal, n * sizeof(float));
    cudaMalloc(&smooth, n * sizeof(float));
    cudaMemcpy(signal, samples.data(), n * sizeof(float), cudaMemcpyHostToDevice);

    blur<<<(n + 255) / 256, 256>>>(signal, smooth, n);

    cudaError_t status = cudaMemcpy(samples.data(), smooth, n * sizeof(float), cudaMemcpyDeviceToHost);
    std::printf("%s; the last sample is %.2f\n", cudaGetErrorString(status), samples.back());
    cudaFree(signal);
    cudaFree(smooth);
    return status != cudaSuccess;
}
