"""The benchmark: each workload native and checked in turn, on a GPU or on the CPU device."""
