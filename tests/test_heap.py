"""The tagged heap under real programs: the sweep, races, canaries, sharing, and the table that can stand in for it."""

import pytest
from support import TESTS, line_of, places

SOURCE = TESTS / "heap" / "heap.cu"
CASES = f"-I{TESTS / 'cases'}"
PLACES = ["device", "variable", "managed", "device-heap", "pinned", "host", "thread", "graph"]
HEAPS = ["tagged", "table"]
LIBRARY = ["--kernel-name-exclude", "kns=library", "--allow-unchecked"]
MIB = 1 << 20


@pytest.fixture(scope="module")
def program(nvcc):
    return nvcc.build(SOURCE, CASES)


@pytest.fixture(scope="module")
def sweep(nvcc):
    return nvcc.build(TESTS / "heap" / "sweep.cu", CASES, "-O2")


@pytest.fixture(scope="module")
def races(nvcc):
    return nvcc.build(TESTS / "heap" / "races.cu", CASES)


def occurrences(run):
    return sum(finding["count"] for finding in run.findings)


def test_stale_pointers_are_caught_after_thousands_of_wraps(capsan, sweep):
    # Stale pointers hold at least 7 of the 16 ranges, so a sweep frees at most 9. How many it does free varies.
    run = capsan.run(sweep, 20_000, env={"CAPSAN_TEST_RANGES": "16"}, timeout=600)
    assert sorted(run.stdout.split()) == ["device-heap", "disguised"], run
    assert (set(run.kinds), occurrences(run)) == ({"use-after-free"}, len(PLACES) - 1), run
    assert run.report["heaps"][0]["sweeps"] >= 2000
    assert run.caveats["swept-reuse"] > 10_000
    assert "forced-reuse" not in run.caveats


def test_the_scan_of_the_device_and_graphs_finds_their_pointers_alone(capsan, sweep):
    """The CPU device's memory is host memory, so the test above does not show this."""
    run = capsan.run(sweep, 100, "device-heap", env={"CAPSAN_TEST_RANGES": "20", "CAPSAN_TEST_NO_SWEEP": "host"})
    assert sorted(run.stdout.split()) == ["disguised", "host", "pinned", "thread"], run
    assert (set(run.kinds), occurrences(run)) == ({"use-after-free"}, 5), run


def test_without_the_sweep_they_are_missed_and_coverage_says_so(capsan, sweep):
    run = capsan.run(sweep, 100, "device-heap", env={"CAPSAN_TEST_RANGES": "20", "CAPSAN_TEST_NO_SWEEP": "all"})
    assert sorted(run.stdout.split()) == sorted([*PLACES, "disguised"]), run
    # A graph also remembers the generation of each argument.
    assert occurrences(run) <= 1, run
    assert run.caveats["forced-reuse"] > 0


@pytest.mark.parametrize(
    ("heap", "env"), [("tagged", {}), ("table", {}), ("tagged", {"CAPSAN_TEST_RANGES": "500"})], ids=[*HEAPS, "swept"]
)
class TestRaces:
    def test_ordered_frees_raise_no_alarm(self, capsan, races, heap, env):
        run = capsan.run(races, "ordered", options=["--heap", heap], env=env)
        run.assert_clean()
        assert run.stdout == "0\n"
        assert ("swept-reuse" in run.caveats) == bool(env), run

    def test_every_stale_use_is_stopped_and_counted(self, capsan, races, heap, env):
        run = capsan.run(races, "stale", options=["--heap", heap], env=env)
        assert set(run.kinds) == {"use-after-free"}, run
        # The table keeps a freed block for other streams' kernels, so only the uses through an argument are certain.
        assert (120 if heap == "table" else 240) <= int(run.stdout) == occurrences(run) <= 240, run

    def test_an_unordered_use_reads_its_own_data_or_is_reported(self, capsan, races, heap, env):
        run = capsan.run(races, "unordered", options=["--heap", heap], env=env)
        assert set(run.kinds) == {"use-after-free"}, run
        assert 0 < int(run.stdout) <= occurrences(run), run


@pytest.mark.parametrize("size", [1, 1000, 1024, 5000, 200_000, MIB, 2 * MIB, 3 * MIB + 1])
def test_a_loaded_pointer_has_exact_bounds_in_every_class(capsan, program, size):
    run = capsan.run(program, "loaded", size)
    finding = run.assert_found("out-of-bounds", SOURCE, "<- stored")
    assert (finding["object"]["size"], finding["failed"], occurrences(run)) == (size, "exact-bound", 40)


@pytest.mark.parametrize("bias", [1, 4000, 70_000, 4_000_000, 50_000_000])
def test_a_biased_root_is_not_taken_for_a_neighbour(capsan, program, bias):
    capsan.run(program, "biased", bias).assert_clean()


@pytest.mark.parametrize(
    ("size", "index", "freed"),
    [(1000, 1000, 1), (1024, 1024, 0), (5000, 5000, 2), (MIB, MIB + 100, 1), (3 * MIB, 3 * MIB, 0)],
)
def test_a_canary_catches_an_unchecked_kernel(capsan, program, size, index, freed):
    finding = capsan.run(program, "unchecked-write", size, index, freed, options=LIBRARY).assert_found("out-of-bounds")
    assert (finding["failed"], finding["object"]["size"]) == ("canary", size)
    assert "library" in finding["launch"]["kernel"]


def test_an_overwritten_header_is_reported_and_repaired(capsan, program):
    run = capsan.run(program, "header", options=LIBRARY)
    assert [finding["failed"] for finding in run.findings] == ["header"], run


@pytest.mark.parametrize("index", [-1, 4 * MIB])
def test_an_unchecked_kernel_faults_beside_a_large_buffer(capsan, program, index):
    run = capsan.run(program, "unchecked-write", 4 * MIB, index, 1, options=LIBRARY)
    assert "library" in run.assert_found("hardware-fault")["launch"]["kernel"]


def test_canaries_raise_no_alarm_and_touch_no_neighbour(capsan, program):
    run = capsan.run(program, "neighbours", options=LIBRARY)
    assert (run.status, run.findings) == (0, []), run


@pytest.mark.parametrize("heap", HEAPS)
def test_a_program_that_fitted_still_fits(capsan, program, heap):
    run = capsan.run(program, "refill", options=["--heap", heap], env={"CAPSAN_CPU_MEMORY": str(128 * MIB)})
    run.assert_clean()


@pytest.mark.parametrize(
    ("options", "env"),
    [
        ([], {}),
        (["--heap", "table"], {}),
        pytest.param([], {"CAPSAN_CPU_NO_HIGH_ADDRESSES": "1"}, marks=pytest.mark.cpu),
    ],
    ids=[*HEAPS, "no-zones"],
)
def test_a_stale_pointer_is_caught_after_churn(capsan, program, options, env):
    run = capsan.run(program, "stale", options=options, env=env)
    run.assert_found("use-after-free", SOURCE)
    assert run.kinds == ["use-after-free"] * 2
    assert (SOURCE.name, line_of(SOURCE, "<- stored")) in places(run.findings[1]["frames"])
    assert ("table-heap" in run.caveats) == bool(options or env)


@pytest.mark.parametrize(("size", "rounds"), [(2 * MIB, 60_000), (5_000_000, 60_000), (MIB, 320_000)])
def test_a_recurring_size_reuses_its_mappings_and_is_still_checked(capsan, program, size, rounds):
    run = capsan.run(program, "recurring", size, rounds)
    assert run.kinds == ["use-after-free", "use-after-free", "out-of-bounds"], run
    assert run.findings[2]["object"]["size"] == size
    assert run.caveats["swept-reuse"] > 5000
    assert "forced-reuse" not in run.caveats


@pytest.mark.parametrize(
    ("rounds", "options"),
    [(20_000, []), (3000, ["--kernel-name-exclude", "kns=stamp", "--allow-unchecked"])],
    ids=["checked", "canaries"],
)
def test_recurring_buffers_keep_their_bytes_on_four_threads(capsan, nvcc, rounds, options):
    run = capsan.run(nvcc.build(TESTS / "heap" / "recurring.cu", CASES), rounds, options=options)
    assert (run.status, run.findings, run.stdout) == (0, [], "0\n"), run
    assert "forced-reuse" not in run.caveats, run


@pytest.mark.parametrize("heap", HEAPS)
def test_another_process_shares_buffers_with_their_bounds(capsan, program, heap):
    capsan.run(program, "share", 0, options=["--heap", heap]).assert_clean()


def test_an_overflow_in_the_other_process_is_caught(capsan, program):
    run = capsan.run(program, "share", 1)
    run.assert_found("out-of-bounds", SOURCE)
    assert occurrences(run) == 4


@pytest.mark.cpu
@pytest.mark.parametrize("heap", HEAPS)
def test_a_peer_follows_stored_pointers(capsan, program, heap):
    how = {"options": ["--heap", heap], "env": {"CAPSAN_CPU_DEVICES": "2"}}
    capsan.run(program, "peer", 0, **how).assert_clean()
    capsan.run(program, "peer", 1, **how).assert_found("out-of-bounds", SOURCE, "<- stored")


def test_a_reset_ends_every_allocation(capsan, program):
    capsan.run(program, "reset", 0).assert_clean()
    capsan.run(program, "reset", 1).assert_found("use-after-free", SOURCE, "<- stored")
