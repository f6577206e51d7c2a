"""Compile Triton kernels with no GPU, and launch their cubins through the driver API.

Usage: triton_ahead_of_time.py KERNEL ok|bug
"""

import ctypes
import struct
import sys
from ctypes import c_size_t, c_uint64, c_void_p

import triton
import triton.language as tl
from replay import MAX_DYNAMIC_SHARED_SIZE_BYTES, call, create
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def twice(source, target, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, mask=index < n, other=0.0)
    tl.store(target + index, 2 * values)  # <- twice


@triton.jit
def load_row(matrix, row, BLOCK: tl.constexpr):
    return tl.load(matrix + row * BLOCK + tl.arange(0, BLOCK))  # <- row_sums


@triton.jit
def row_sums(source, target, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    tl.store(target + row, tl.sum(load_row(source, row, BLOCK), axis=0))


def upload(values):
    size = c_size_t(4 * len(values))
    address = create("cuMemAlloc_v2", size)
    call("cuMemcpyHtoD_v2", address, struct.pack(f"{len(values)}f", *values), size)
    return address


def launch(kernel, blocks, *arguments):
    signature = {"source": "*fp32", "target": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    major, minor = (create("cuDeviceGetAttribute", attribute, 0).value for attribute in (75, 76))
    target = GPUTarget("cuda", 10 * major + minor, 32)
    compiled = triton.compile(ASTSource(kernel, signature, {"BLOCK": 256}), target=target)
    function = create(
        "cuModuleGetFunction", create("cuModuleLoadData", compiled.asm["cubin"]), kernel.__name__.encode()
    )
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    # Triton appends two pointers to scratch memory, which these kernels do not use.
    values = [*arguments, c_uint64(), c_uint64()]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, None, pointers, None)  # <- launch


def main():
    name, bug = sys.argv[1], sys.argv[2] == "bug"
    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    n = 1000 if bug else 1024
    source, target = upload(range(n)), upload([0] * n)
    launch(globals()[name], 4, source, target, ctypes.c_int(n))  # <- main
    first = (ctypes.c_float * 2)()
    call("cuMemcpyDtoH_v2", first, target, c_size_t(8))
    assert list(first) == {"twice": [0, 2], "row_sums": [sum(range(256)), sum(range(256, 512))]}[name]


if __name__ == "__main__":
    main()
