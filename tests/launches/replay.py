"""Repeat one recorded launch through the driver API, with buffers of the recorded sizes.

A record is a line of JSON: `ptx` (a file beside it), `kernel`, `grid`, `block`, `dynamic_shared`, `params` (the bytes
of each, in hex) and `allocations` (the `base` and `size` of each buffer that they point into).
"""

import argparse
import ctypes
import json
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    if status:
        raise SystemExit(f"{name} returned {status}")


def create(name, *arguments):
    """Call a function whose first parameter receives a handle or address."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result


def relocated(parameter, moves):
    """A parameter's bytes, with each pointer moved to the same place in its new buffer."""
    words = []
    for start in range(0, len(parameter), 8):
        word = parameter[start : start + 8]
        value = int.from_bytes(word, "little")
        value = next((value - old + new for old, size, new in moves if old <= value < old + size), value)
        words.append(value.to_bytes(len(word), "little"))
    return b"".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("index", type=int)
    parser.add_argument("--halve", action="store_true", help="make each buffer half as long")
    parser.add_argument("--repeat", type=int, default=1, help="how many times to launch")
    parser.add_argument("--contents", type=Path, help="a folder whose files, named by size, fill and receive buffers")
    options = parser.parse_args()
    record = json.loads(options.records.read_text().splitlines()[options.index])

    call("cuInit", 0)
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
    module = create("cuModuleLoadData", (options.records.parent / record["ptx"]).read_bytes())
    kernel = create("cuModuleGetFunction", module, record["kernel"].encode())
    call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, record["dynamic_shared"])

    moves, files = [], []
    for allocation in record["allocations"]:
        size = c_size_t(max(allocation["size"] // (2 if options.halve else 1), 1))
        address = create("cuMemAlloc_v2", size)
        call("cuMemsetD8_v2", address, 0, size)
        if options.contents:
            file = options.contents / str(size.value)
            call("cuMemcpyHtoD_v2", address, file.read_bytes(), size)
            files.append((file, address, size))
        moves.append((int(allocation["base"], 16), allocation["size"], address.value))

    values = [ctypes.create_string_buffer(relocated(bytes.fromhex(text), moves)) for text in record["params"]]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    for _ in range(options.repeat):
        shape = [*record["grid"], *record["block"], record["dynamic_shared"]]
        call("cuLaunchKernel", kernel, *shape, None, pointers, None)
        call("cuCtxSynchronize")
    for file, address, size in files:
        contents = ctypes.create_string_buffer(size.value)
        call("cuMemcpyDtoH_v2", contents, address, size)
        file.write_bytes(contents.raw)


if __name__ == "__main__":
    main()
