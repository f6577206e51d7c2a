"""What twins execute, counted in NVIDIA's machine code at each workload's small size, must not grow."""

import pytest

from bench.machine_code import Follower, cost, is_harmed, of_workload, per_thread
from bench.measure import Machine

pytestmark = pytest.mark.cpu

# Executed instructions over native: by default, and for the twin alone. Lower these when they fall.
COSTS = {
    "attention": (1.00, 1.01),
    "bfs": (2.74, 2.75),
    "constant-functor": (5.72, 5.72),
    "decode": (1.00, 2.07),
    "embedding": (1.59, 1.78),
    "gemm": (1.00, 1.37),
    "gemm-tensor-cores": (1.00, 1.47),
    "gemm-tiled": (1.00, 1.37),
    "gemv": (1.00, 1.71),
    "hash-table": (1.37, 1.74),
    "histogram": (1.72, 3.44),
    "layer-norm": (1.00, 1.95),
    "n-body": (1.00, 1.01),
    "pointer-table": (3.77, 3.40),
    "radix-sort": (1.10, 1.44),
    "reduction": (1.00, 1.20),
    "scan": (1.00, 1.60),
    "softmax": (1.00, 1.57),
    "spmv": (2.08, 2.18),
    "stencil-2d": (1.00, 1.94),
    "stencil-3d": (1.00, 1.22),
    "tiny-launches": (1.00, 2.06),
    "tma-pipeline": (1.00, 1.02),
    "transpose": (1.00, 1.38),
    "tree-walk": (3.22, 3.26),
    "triad": (1.00, 1.60),
}
SPILL_IN_A_LOOP = {"embedding", "gemm-tensor-cores"}
# The limits are rounded, and a change elsewhere may move one of ptxas's choices.
SLACK = 1.03


@pytest.fixture(scope="module")
def workloads(capsan, nvcc):
    return {workload.name: workload for workload in Machine(capsan, nvcc, 1, 1).workloads()}


def test_every_workload_has_a_limit(workloads):
    assert workloads.keys() == COSTS.keys()


@pytest.mark.parametrize("name", COSTS)
def test_the_cost_has_not_grown(capsan, nvcc, workloads, name):
    kernels = Follower(capsan, nvcc).row(of_workload(workloads[name], "small"))["kernels"]
    for way, limit in zip(("default", "twin"), COSTS[name], strict=True):
        assert cost(kernels, way) <= (limit if limit == 1 else limit * SLACK), way
        assert all(per_thread(one, way, "warps") >= per_thread(one, "native", "warps") for one in kernels)
    assert name in SPILL_IN_A_LOOP or not any(map(is_harmed, kernels))
