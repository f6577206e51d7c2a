__device__ __forceinline__ float inner(const float* p, int i) {
    return p[i + 1];
}

__device__ __forceinline__ float outer(const float* p, int i) {
    return inner(p, i) *
           p[3 * i];
}

static __device__ __noinline__ void store(float* p, int i, float value) {
    p[i] = value;
}

extern "C" __global__ void first(float* p, int n) {
    __shared__ float tile[32];
    float local[8];
#pragma unroll 1
    for (int i = 0; i < 8; ++i) local[i] = outer(p, i * n);
    tile[threadIdx.x] = local[n];
    __syncthreads();
    if (threadIdx.x < n) store(p, n, tile[n]);
}

extern "C" __global__ void second(int* p) {
    *p = 2;
}
