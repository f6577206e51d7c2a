// Three kernels in the part that CUDA C++ and OpenCL C have in common, so that both checkers run the same source.
#ifdef __CUDACC__
#define KERNEL __global__
#define GLOBAL
#define SHARED __shared__
#define THREAD threadIdx.x
#define BLOCK blockIdx.x
#define BARRIER() __syncthreads()
#else
#define KERNEL __kernel
#define GLOBAL __global
#define SHARED __local
#define THREAD get_local_id(0)
#define BLOCK get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#endif

// Each takes the same arguments, and writes n * n results with one thread for each, in blocks of 256.
#define ARGUMENTS GLOBAL float *out, GLOBAL const float *a, GLOBAL const float *b, GLOBAL const int *indices, int n

KERNEL void matmul(ARGUMENTS) {
    SHARED float a_tile[16][16];
    SHARED float b_tile[16][16];
    int x = THREAD % 16, y = THREAD / 16;
    int column = BLOCK % (n / 16) * 16 + x, row = BLOCK / (n / 16) * 16 + y;
    float sum = 0;
    for (int start = 0; start < n; start += 16) {
        a_tile[y][x] = a[row * n + start + x];
        b_tile[y][x] = b[(start + y) * n + column];
        BARRIER();
        for (int k = 0; k < 16; k++) sum += a_tile[y][k] * b_tile[k][x];
        BARRIER();
    }
    out[row * n + column] = sum;
}

KERNEL void stencil(ARGUMENTS) {
    int i = BLOCK * 256 + THREAD, x = i % n, y = i / n;
    float sum = b[i] - 4 * a[i];
    if (x > 0) sum += a[i - 1];
    if (x < n - 1) sum += a[i + 1];
    if (y > 0) sum += a[i - n];
    if (y < n - 1) sum += a[i + n];
    out[i] = sum;
}

// `indices` holds the start of each row, and then the column of each value.
KERNEL void spmv(ARGUMENTS) {
    int row = BLOCK * 256 + THREAD;
    float sum = 0;
    for (int i = indices[row]; i < indices[row + 1]; i++) sum += a[i] * b[indices[n * n + 1 + i]];
    out[row] = sum;
}
