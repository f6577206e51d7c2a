"""Random kernels whose every access is known: `kernels` writes them, `plans` launches them, `replay.h` runs a plan."""
