# The loop loads an entry before testing its bound, so a last row without a gap reads one entry past the array.
# expect: out-of-bounds
import inspect
import os
import sys

import cupy

# The directive makes device line numbers refer to this file.
SOURCE = (
    f'#line {inspect.currentframe().f_lineno + 2} "{os.path.basename(__file__)}"'
    + r"""
extern "C" __global__ void first_gap(const int* starts, const int* columns, int* gaps) {
    const int begin = starts[threadIdx.x];
    const int length = starts[threadIdx.x + 1] - begin;
    int k = 0;
    while (columns[begin + k] == k && k < length) ++k;  // <- fault
    gaps[threadIdx.x] = k;
}
"""
)


def main():
    bug = sys.argv[1:] == ["bug"]
    last_row = [0, 1, 2] if bug else [0, 1, 5]
    starts = cupy.array([0, 2, 5], dtype=cupy.int32)
    columns = cupy.array([0, 4, *last_row], dtype=cupy.int32)
    gaps = cupy.empty(2, dtype=cupy.int32)
    first_gap = cupy.RawKernel(SOURCE, "first_gap", options=("--generate-line-info",))

    first_gap((1,), (2,), (starts, columns, gaps))

    correct = gaps.get().tolist() == [1, 2]
    return 0 if correct or bug else 3


if __name__ == "__main__":
    sys.exit(main())
