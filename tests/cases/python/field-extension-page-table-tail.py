# Every thread of a tile looks up its page before the length test, so a partial last tile reads past the page table.
# expect: out-of-bounds
import ctypes
import inspect
import os
import sys

import torch
from torch.utils.cpp_extension import load_inline

# The directive makes device line numbers refer to this file.
SOURCE = (
    f'#line {inspect.currentframe().f_lineno + 2} "{os.path.basename(__file__)}"'
    + r"""
constexpr int kPage = 16;
constexpr int kTile = 64;

__global__ void gather(const float* cache, const int* pages, float* out, int tokens) {
    __shared__ int slots[kTile];
    const int token = blockIdx.x * kTile + threadIdx.x;
    const int page = pages[token / kPage];  // <- fault
    slots[threadIdx.x] = page * kPage + token % kPage;
    __syncthreads();
    if (token < tokens) out[token] = cache[slots[threadIdx.x]];
}

extern "C" int launch_gather(const float* cache, const int* pages, float* out, int tokens) {
    gather<<<(tokens + kTile - 1) / kTile, kTile>>>(cache, pages, out, tokens);
    const cudaError_t status = cudaGetLastError();
    return status != cudaSuccess ? status : cudaDeviceSynchronize();
}
"""
)


def main():
    bug = sys.argv[1:] == ["bug"]
    page_count = 5 if bug else 8
    tokens = 16 * page_count
    host_cache = torch.arange(tokens, dtype=torch.float32).reshape(page_count, 16)
    cache = host_cache.cuda()
    pages = torch.arange(page_count - 1, -1, -1, dtype=torch.int32).cuda()
    out = torch.empty_like(cache)
    library = load_inline(
        name="page_table_tail",
        cpp_sources="",
        cuda_sources=SOURCE,
        extra_cuda_cflags=["-lineinfo"],
        is_python_module=False,
        no_implicit_headers=True,
    )
    launch_gather = ctypes.CDLL(library).launch_gather
    launch_gather.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int]

    if launch_gather(cache.data_ptr(), pages.data_ptr(), out.data_ptr(), tokens) != 0:
        return 2

    correct = torch.equal(out.cpu(), host_cache.flip(0))
    return 0 if correct or bug else 3


if __name__ == "__main__":
    sys.exit(main())
