"""Calls of cuBLAS, cuBLASLt, cuRAND and NCCL, and the host's side of a copy."""

import ctypes.util
import functools
import sys

import pytest
from command_support import missing, package
from runtime_support import check_both
from support import TESTS, line_of, output_of, places

FOLDER = TESTS / "libraries"
CALLS = FOLDER / "calls.py"
BLOCKS = FOLDER / "host_blocks.cu"


def python(capsan, script, *arguments):
    package("torch")
    return capsan.run(sys.executable, "-B", script, *arguments, timeout=300)


def test_results_and_extents_match_a_plain_reference(capsan):
    run = python(capsan, FOLDER / "blas.py")
    assert set(run.kinds) == {"out-of-bounds"} and "Traceback" not in run.stderr, run
    assert sum(finding["count"] for finding in run.findings) == int(run.stdout) > 1000, run
    assert len(run.coverage["library_calls"]) > 120 and not run.caveats, run


@pytest.mark.parametrize(
    ("scenario", "kind", "marker", "operand"),
    [
        ("replayed_after_a_free", "use-after-free", "add", "x"),
        ("freed_in_another_stream", "use-after-free", "add", None),
        ("device_scalar", "wild-pointer", "scalar", "alpha"),
        ("short_workspace", "out-of-bounds", "workspace", "workspace"),
        ("random_numbers", "out-of-bounds", "random", "output"),
        pytest.param("host_pointer", "wild-pointer", "add", "x", marks=pytest.mark.cpu),
    ],
)
def test_a_bad_call_is_found_on_its_line(capsan, scenario, kind, marker, operand):
    run = python(capsan, CALLS, scenario)
    finding = run.assert_found(kind, CALLS, f"<- {marker}")
    assert (finding.get("argument", {}).get("name"), finding["count"], len(run.findings)) == (operand, 1, 1), run
    assert "Traceback" not in run.stderr, run


@pytest.mark.cpu
def test_a_routine_that_the_cpu_device_lacks_is_named(capsan):
    python(capsan, CALLS, "copies").assert_clean()
    run = python(capsan, CALLS, "lacking")
    assert (run.status, run.stdout) == (125, "15\n") and "lacks cublasSgetrfBatched" in run.stderr, run


def test_collectives_are_checked_by_rank_and_their_kernels_by_call(capsan, nvcc, tmp_path):
    source, library = FOLDER / "collectives.cu", tmp_path / "libnccl.so.2"
    library.symlink_to(nvcc.build(source, "-DLIBRARY", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-soname=libnccl.so.2"))
    program = nvcc.build(source, f"-Xlinker={library.resolve()},-z,now")
    how = {"options": ["--kernel-name-exclude", "closed"], "env": {"LD_LIBRARY_PATH": str(tmp_path)}}
    run = capsan.run(program, **how)
    run.assert_clean()
    assert "static-library" not in run.caveats, run
    assert (run.stdout, run.coverage["launches"], run.coverage["launches_checked_by_call"]) == ("0 0 0\n", 0, 2), run
    run = capsan.run(program, "bug", **how)
    assert run.assert_found("out-of-bounds", source, "<- gather")["argument"]["name"] == "sendbuff"
    assert (run.kinds[1:], run.stdout) == (["wild-pointer"], "4 4 0\n"), run


def test_a_static_library_and_its_kernels_are_in_the_summary(capsan, nvcc):
    program = nvcc.build(FOLDER / "collectives.cu", "-DSTATIC")
    run = capsan.run(program, "bug", options=["--kernel-name-exclude", "closed"])
    assert (run.status, run.coverage["unchecked_launches"], run.coverage["launches"]) == (125, 2, 2), run
    summary = " ".join(run.stderr.split())
    assert "statically linked library (NCCL in collectives, cuBLAS in collectives)" in summary, run
    assert "2 launches of `closed_kernel`" in summary, run


ASKS_FOR_A_VARIABLE = """
import ctypes
cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
ptx = b".version 8.0\\n.target sm_90\\n.address_size 64\\n.visible .global .u32 count;"
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) or cuda.cuCtxSetCurrent(handle))
assert not cuda.cuModuleLoadData(ctypes.byref(handle), ptx)
print(cuda.cuModuleGetGlobal_v2(ctypes.byref(ctypes.c_void_p()), None, handle, b"count"))
"""


@pytest.mark.cpu
@pytest.mark.parametrize("is_shared", [True, False])
def test_symbols_with_no_shared_runtime_are_in_the_summary(capsan, is_shared):
    # The CPU device preloads its runtime after the driver. A GPU has only the driver preloaded.
    start = ("" if is_shared else "LD_PRELOAD=${LD_PRELOAD%%:*} ") + 'exec "$@"'
    run = capsan.run("sh", "-c", start, "sh", sys.executable, "-c", ASKS_FOR_A_VARIABLE)
    assert (run.stdout, "static-runtime" in run.caveats) == ("0\n", not is_shared), run


@pytest.fixture(params=["glibc", "AddressSanitizer", "linked jemalloc", "preloaded jemalloc"])
def under_each_allocator(request, capsan, nvcc):
    """Runs a scenario of host_blocks.cu."""
    flags, env = [], {}
    if request.param == "AddressSanitizer":
        flags, env = ["-Xcompiler=-fsanitize=address"], {"ASAN_OPTIONS": "protect_shadow_gap=0:detect_leaks=0"}
    elif "jemalloc" in request.param:
        name = ctypes.util.find_library("jemalloc") or missing("libjemalloc")
        flags, env = ([f"-l:{name}"], {}) if "linked" in request.param else ([], {"LD_PRELOAD": name})
    return functools.partial(capsan.run, nvcc.build(BLOCKS, *flags), env=env)


def test_a_copy_stays_in_its_block_of_the_heap(under_each_allocator):
    run = under_each_allocator("every_kind_of_block")
    run.assert_clean()
    assert not run.caveats, run
    run = under_each_allocator("every_kind_of_block", "bug")
    assert {finding["object"]["storage"] for finding in run.findings} == {"host"}, run
    assert sum(finding["count"] for finding in run.findings) == int(run.stdout), run


def test_a_replay_needs_its_blocks_of_the_heap(under_each_allocator):
    run = under_each_allocator("replayed_after_the_free")
    run.assert_clean()
    assert not run.caveats, run
    run = under_each_allocator("replayed_after_the_free", "bug")
    assert [(it["kind"], it["count"]) for it in run.findings] == [("use-after-free", 6)] * 2, run
    for finding, marker in zip(run.findings, ["<- captured", "<- built"], strict=True):
        assert (BLOCKS.name, line_of(BLOCKS, marker)) in places(finding["frames"]), run
        assert (BLOCKS.name, line_of(BLOCKS, "<- freed")) in places(finding["object"]["freed"]["frames"]), run
    assert run.report["runs"][0]["ending"] == {"exited": 0}, run


@pytest.mark.parametrize(
    ("scenario", "kind", "marker", "caveats"),
    [
        ("freed_during_a_replay", "use-after-free", "captured", ["unjudged-free"]),
        ("node_longer_than_its_block", "out-of-bounds", "built", []),
        ("address_is_a_new_block", "use-after-free", "captured", ["reused-host-block"]),
    ],
)
def test_a_node_is_judged_by_the_block_that_is_there(capsan, nvcc, scenario, kind, marker, caveats):
    legal, _ = check_both(capsan, nvcc.build(BLOCKS), BLOCKS, scenario, (kind, marker))
    assert list(legal.caveats) == caveats, legal


def test_a_mapping_may_take_a_freed_blocks_place(capsan, nvcc):
    run = capsan.run(nvcc.build(BLOCKS), "address_is_a_new_mapping")
    run.assert_clean()
    assert list(run.caveats) == ["reused-host-block"], run


@pytest.mark.parametrize("first", ["malloc_usable_size", "realloc"])
def test_a_block_stays_watched_when_its_size_changes(capsan, nvcc, first):
    run = capsan.run(nvcc.build(BLOCKS), "resized_while_queued", "bug", first)
    run.assert_found("use-after-free", BLOCKS, "<- queued")


OWN_MALLOC = """
#include <string.h>
static _Alignas(4096) char arena[1 << 30];
static unsigned long used;
void* memalign(size_t to, size_t size) {
    return arena + (__atomic_fetch_add(&used, size + to, __ATOMIC_RELAXED) + to) / to * to;
}
int posix_memalign(void** place, size_t to, size_t size) { return !(*place = memalign(to, size)); }
void* malloc(size_t size) { return memalign(16, size); }
void* calloc(size_t count, size_t size) { return memalign(16, count * size); }
void* realloc(void* old, size_t size) { return old ? memmove(malloc(size), old, size) : malloc(size); }
void free(void* block) {}
"""


def test_an_unknown_allocator_raises_no_alarm_and_is_in_the_summary(capsan, nvcc, tmp_path):
    (tmp_path / "own.c").write_text(OWN_MALLOC)
    output_of(["cc", "-shared", "-fPIC", tmp_path / "own.c", "-o", tmp_path / "own.so"])
    run = capsan.run(
        "sh",
        "-c",
        f'LD_PRELOAD={tmp_path}/own.so:$LD_PRELOAD exec "$@"',
        "sh",
        nvcc.build(BLOCKS),
        "freed_during_a_replay",
    )
    run.assert_clean()
    assert "other-allocator" in run.caveats, run
