"""Write through the address of a deleted array, after asking for another of its size. Then empty the pool."""

import cupy

store = cupy.RawKernel('extern "C" __global__ void store(long long at) { *(float*)at = 1; }', "store")
odd = cupy.arange(100, dtype="f4") * 2 + 1
print(odd.get()[-1])
address = odd.data.ptr
del odd  # <- freed
others = [cupy.empty(100, "f4") for _ in range(4)]
store((1,), (1,), (cupy.int64(address),))
others[0].get()
del others

pool = cupy.get_default_memory_pool()
print(pool.used_bytes())
pool.free_all_blocks()
print(pool.total_bytes())
