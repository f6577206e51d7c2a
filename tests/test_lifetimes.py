"""Lifetime verdicts follow what the program has ordered, and a correct program does not notice how they are reached."""

import pytest
from runtime_support import check_both, losses
from support import TESTS

SOURCE = TESTS / "runtime" / "lifetimes.cu"
SMALL_DEVICE = {"CAPSAN_CPU_MEMORY": str(128 << 20)}
HEAPS = ["tagged", "table"]


@pytest.fixture(scope="module")
def program(nvcc):
    return nvcc.build(SOURCE)


@pytest.mark.parametrize("raiser", ["kernel", "later_kernel", "copy", "stream"])
def test_a_free_that_a_flag_may_order_is_a_caveat(capsan, program, raiser):
    run = capsan.run(program, f"{raiser}_raises_a_flag")
    run.assert_clean()
    assert run.caveats == {"unjudged-free": 1}, run


@pytest.mark.parametrize(
    ("scenario", "marker", "failed"),
    [
        ("use_after_the_flag", "store", "stream-order"),
        ("first_ordered_free_overtakes_a_replay", "store_optional", "stream-order"),
        ("managed_results_are_no_flag", "store_optional", "stream-order"),
        ("block_freed_in_another_stream", "store", "stream-order"),
        ("copy_before_the_allocation", "copy_before_the_allocation", "allocation-order"),
    ],
)
def test_a_use_that_is_out_of_order_is_found(capsan, program, scenario, marker, failed):
    legal, buggy = check_both(capsan, program, SOURCE, scenario, ("use-after-free", marker))
    assert (legal.caveats, buggy.findings[0]["failed"]) == ({}, failed)


@pytest.mark.parametrize("heap", HEAPS)
def test_an_end_pointer_dies_with_its_buffer(capsan, program, heap):
    options = ["--heap", heap]
    capsan.run(program, "end_of_a_freed_buffer", options=options).assert_clean()
    run = capsan.run(program, "end_of_a_freed_buffer", "bug", options=options)
    run.assert_found("use-after-free", SOURCE, "<- store_last")


@pytest.mark.parametrize(
    ("scenario", "title"),
    [("host_writes_freed_pinned", "write by the host in a 4-byte pinned"), ("host_reads_freed_managed", "read by the")],
)
def test_the_host_touching_freed_memory_is_found(capsan, program, scenario, title):
    legal, buggy = check_both(capsan, program, SOURCE, scenario, ("use-after-free", scenario))
    assert legal.caveats == {} and title in buggy.stderr and "went on" in buggy.stdout, buggy
    assert buggy.findings[0]["object"]["freed"]["frames"], buggy


def test_a_host_write_anywhere_in_the_padding_is_found(capsan, program):
    _, buggy = check_both(capsan, program, SOURCE, "host_overflows_far", ("out-of-bounds", "host_overflows_far"))
    written = [
        (int(it["access"]["address"], 16) - int(it["object"]["base"], 16), it["access"]["size"])
        for it in buggy.findings
    ]
    assert written == [((1 << 20) + 65535, 1), (4095, 1)], buggy


@pytest.mark.parametrize("removal", ["default", "eager"])
@pytest.mark.parametrize("scenario", ["null_beside_a_polling_kernel", "null_behind_a_host_function"])
def test_no_launch_waits_for_another_twin(capsan, program, scenario, removal):
    env = {"CAPSAN_TEST_REMOVAL": removal}
    check_both(capsan, program, SOURCE, scenario, ("wild-pointer", "store_optional"), env=env)


def test_a_sweep_wakes_no_thread(capsan, program):
    run = capsan.run(program, "threads_wait_through_sweeps", env={"CAPSAN_TEST_RANGES": "20"})
    run.assert_clean()
    assert run.caveats["swept-reuse"] > 200 and run.caveats["test-switch"] == 1, run
    assert "CAPSAN_TEST_RANGES is set" in run.stderr


@pytest.mark.cpu
@pytest.mark.parametrize("heap", HEAPS)
@pytest.mark.parametrize("size", [512, 4096, 100_000, 1 << 20, 2 << 20])
def test_as_many_buffers_fit(capsan, program, heap, size):
    native = capsan.command("--device", "cpu", "--no-check", program, "fill_the_device", "ok", size, env=SMALL_DEVICE)
    checked = capsan.run(program, "fill_the_device", "ok", size, options=["--heap", heap], env=SMALL_DEVICE)
    assert (checked.status, checked.findings, checked.coverage["unchecked_launches"]) == (0, [], 0), checked
    assert int(native.stdout) <= int(checked.stdout) <= int(native.stdout) * 1.1, checked
    assert any("managed memory" in loss for loss in losses(checked))


@pytest.mark.parametrize("heap", HEAPS)
def test_all_free_memory_can_be_allocated(capsan, program, heap):
    how = {"options": ["--heap", heap], "env": SMALL_DEVICE}
    legal, _ = check_both(capsan, program, SOURCE, "take_all_free_memory", ("out-of-bounds", "store"), **how)
    assert losses(legal) == []


def test_thousands_of_managed_buffers_are_all_known(capsan, program):
    capsan.run(program, "many_managed_buffers", "ok", 3000).assert_clean()
    check_both(capsan, program, SOURCE, "freed_among_many", ("use-after-free", "through"))


@pytest.mark.cpu
def test_a_checked_kernel_takes_few_addresses(capsan, program):
    run = capsan.run(program, "many_kernels", env={"MALLOC_ARENA_MAX": "1"})
    run.assert_clean()
    assert int(run.stdout) < 100 * 256, run


@pytest.mark.parametrize(
    ("scenario", "caveat"), [("block_is_reused", "reused-block"), ("kernel_has_a_stack", "inner-scopes")]
)
def test_a_gap_is_marked_in_the_run_that_meets_it(capsan, program, scenario, caveat):
    assert (capsan.run(program, scenario).caveats, capsan.run(program, scenario, "bug").caveats) == ({}, {caveat: 1})
