// An exclusive prefix sum in three kernels.
#pragma once

#include "bench.h"

constexpr int kScanBlock = 256;

// The sum of the values of the block's earlier threads.
__device__ inline unsigned sum_before(unsigned value, unsigned& total) {
    __shared__ unsigned warp_totals[kScanBlock / 32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned inclusive = value;
    for (int distance = 1; distance < 32; distance *= 2) {
        unsigned earlier = __shfl_up_sync(~0u, inclusive, distance);
        if (lane >= distance) inclusive += earlier;
    }
    if (lane == 31) warp_totals[warp] = inclusive;
    __syncthreads();
    unsigned before = inclusive - value;
    total = 0;
    for (int other = 0; other < kScanBlock / 32; ++other) {
        if (other < warp) before += warp_totals[other];
        total += warp_totals[other];
    }
    __syncthreads();
    return before;
}

__global__ void scan_blocks(const unsigned* in, unsigned* out, unsigned* totals, int n) {
    int i = blockIdx.x * kScanBlock + threadIdx.x;
    unsigned total, before = sum_before(i < n ? in[i] : 0, total);
    if (i < n) out[i] = before;
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

__global__ void scan_totals(unsigned* totals, int n) {
    unsigned carry = 0;
    for (int start = 0; start < n; start += kScanBlock) {
        int i = start + threadIdx.x;
        unsigned total, before = sum_before(i < n ? totals[i] : 0, total);
        if (i < n) totals[i] = carry + before;
        carry += total;
    }
}

__global__ void add_totals(unsigned* out, const unsigned* totals, int n) {
    int i = blockIdx.x * kScanBlock + threadIdx.x;
    if (i < n) out[i] += totals[blockIdx.x];
}

// `totals` has one element for each block of `in`.
inline void exclusive_scan(const unsigned* in, unsigned* out, unsigned* totals, int n) {
    int blocks = blocks_for(n, kScanBlock);
    scan_blocks<<<blocks, kScanBlock>>>(in, out, totals, n);
    scan_totals<<<1, kScanBlock>>>(totals, blocks);
    add_totals<<<blocks, kScanBlock>>>(out, totals, n);
}
