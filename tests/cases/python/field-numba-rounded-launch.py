# The launch is rounded up to whole blocks and the kernel never compares its index with the array's length.
# expect: out-of-bounds
import sys

import numpy

numpy.row_stack = numpy.vstack  # some numba-cuda releases still look for this alias
from numba import cuda  # noqa: E402


@cuda.jit(lineinfo=True)
def write_squares(out):
    i = cuda.grid(1)
    out[i] = i * i  # <- fault


def main():
    bug = sys.argv[1:] == ["bug"]
    n = 100 if bug else 128
    out = cuda.to_device(numpy.zeros(n, dtype=numpy.int32))

    write_squares.forall(n, tpb=64)(out)

    correct = numpy.array_equal(out.copy_to_host(), numpy.arange(n) ** 2)
    return 0 if correct or bug else 3


if __name__ == "__main__":
    sys.exit(main())
