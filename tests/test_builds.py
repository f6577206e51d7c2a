"""The ways that people build: architectures, compression, machine code only, and an older toolkit."""

import os
from pathlib import Path

import pytest
from support import TESTS, Nvcc, line_of, places

MIXED = TESTS / "builds" / "mixed.cu"
REAL = "-gencode=arch=compute_90,code=sm_90"


def assert_checked(capsan, program):
    capsan.run(program, "ok").assert_clean()
    finding = capsan.run(program, "bug").assert_found("out-of-bounds", MIXED)
    assert (MIXED.name, line_of(MIXED, "<- call")) in places(finding["frames"])


@pytest.mark.cpu
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
def test_twins_assemble(capsan, nvcc, tmp_path, arch):
    run = capsan.command("instrument", nvcc.build(MIXED, "-ptx", arch=arch), "-o", tmp_path / "twin.ptx")
    assert run.status == 0, run
    assert f".target {arch}" in (tmp_path / "twin.ptx").read_text()
    assert "mixed" in nvcc.assemble(tmp_path / "twin.ptx", arch)


def test_machine_code_alone_is_not_passed_as_clean(capsan, nvcc):
    run = capsan.run(nvcc.build(MIXED, REAL, arch=None, debug=""), "bug")
    assert run.status == 125, run
    assert "NVCC_APPEND_FLAGS=-lineinfo" in run.stderr, run
    assert run.coverage["unchecked_launches"] == run.coverage["launches"] == 1, run


@pytest.mark.parametrize("flags", [[REAL], [REAL, "-rdc=true"], []], ids=["real", "real-rdc", "default-arch"])
def test_lineinfo_is_enough(capsan, nvcc, flags):
    assert_checked(capsan, nvcc.build(MIXED, *flags, arch=None))


def test_a_debug_build_keeps_its_inlined_frames(capsan, nvcc):
    assert_checked(capsan, nvcc.build(MIXED, debug="-G"))


def test_without_lineinfo_the_report_says_how_to_get_lines(capsan, nvcc):
    run = capsan.run(nvcc.build(MIXED, debug=""), "bug")
    run.assert_found("out-of-bounds")
    assert "mixed" in run.stderr and "-lineinfo" in run.stderr, run


@pytest.mark.skipif("CAPSAN_NVCC_12" not in os.environ, reason="CAPSAN_NVCC_12 names no nvcc of CUDA 12")
@pytest.mark.parametrize(
    ("flag", "debug"), [("-arch=sm_90", "-G"), (REAL, "-lineinfo")], ids=["debug", "real-lineinfo"]
)
def test_cuda_12(capsan, nvcc, flag, debug):
    older = Nvcc(Path(os.environ["CAPSAN_NVCC_12"]), nvcc.cudart)
    assert "release 12." in older.version
    assert_checked(capsan, older.build(MIXED, flag, "-Xfatbin=-compress-all", arch=None, debug=debug))
