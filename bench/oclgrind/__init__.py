"""The same kernels under Oclgrind and on the CPU device."""
