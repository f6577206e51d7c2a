"""Copies through tensor maps, where a scenario's verdict alone does not show enough."""

import re
import sys

import pytest
from support import TESTS

SOURCE = TESTS / "scenarios" / "tensor_maps.cu"
NAMES = re.findall(r"SCENARIO\((\w+),", SOURCE.read_text())
REPEATED = ["map_in_global_memory", "map_grows_after_a_proof", "map_chosen_by_an_index", "graph_outlives_its_tensors"]
REPEATED += ["box_larger_than_its_tile", "box_grows_after_a_proof"]


@pytest.fixture(scope="module")
def program(nvcc):
    return nvcc.build(SOURCE)


@pytest.mark.parametrize("name", NAMES)
def test_the_expected_results_are_the_native_ones(capsan, program, name):
    run = capsan.native(program, name, "ok")
    assert run.status == 0, run


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_copy_is_left_out_and_the_program_goes_on(capsan, program, name):
    run = capsan.run(program, name, "bug", timeout=30)
    assert run.report["runs"][0]["ending"] == {"exited": 0}, run


@pytest.mark.parametrize("removal", ["none", "eager", "audit"])
@pytest.mark.parametrize("name", REPEATED)
def test_no_proof_skips_a_bad_copy(capsan, program, name, removal):
    env = {"CAPSAN_TEST_REMOVAL": removal}
    capsan.run(program, name, "ok", env=env).assert_clean()
    run = capsan.run(program, name, "bug", env=env)
    assert (run.status, len(run.findings)) == (1, 1), run


def test_a_map_that_fits_its_buffer_costs_no_check(capsan, program):
    run = capsan.run(program, "map_grows_after_a_proof", "ok", env={"CAPSAN_TEST_REMOVAL": "eager"})
    assert run.coverage["proved_launches"] >= 7, run


@pytest.mark.parametrize("name", ["placeholder_address", "box_over_the_tensors_edge"])
def test_a_copy_through_a_known_map_leaves_nothing_unchecked(capsan, program, name):
    run = capsan.run(program, name, "ok")
    (kernel,) = run.coverage["kernels"]
    assert "unchecked_instructions" not in kernel and "unknown-map" not in run.caveats, run


# The first has the map as an argument, and the second in memory.
@pytest.mark.parametrize("variant", ["ok", "bug"])
def test_a_map_that_has_been_forgotten_is_in_the_summary(capsan, program, variant):
    assert "unknown-map" in capsan.run(program, "many_maps", variant).caveats


@pytest.mark.cpu
def test_im2col_and_four_rows_touch_what_a_plain_list_says(capsan):
    run = capsan.run(sys.executable, TESTS / "instructions" / "tensor_modes.py", 1, 8, env={"CAPSAN_CPU_ARCH": "100"})
    assert set(run.kinds) == {"out-of-bounds"} and "Traceback" not in run.stderr, run
    assert sum(finding["count"] for finding in run.findings) == int(run.stdout) > 300, run
    assert "unknown-map" not in run.caveats, run
    assert not any("unchecked_instructions" in kernel for kernel in run.coverage["kernels"]), run
